"""Runs `torch.export` on a module or a function, and leaves the model as it was."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from qcompile.errors import Error, UnsupportedError
from qcompile.exporter.fx.dynamic_shapes import Request, argument_names
from qcompile.exporter.fx.native.quantization import Quantization
from qcompile.exporter.fx.restated import batched_nms
from qcompile.exporter.fx.restated.observers import Observing
from qcompile.exporter.fx.tracing.bindings import Bindings, Change
from qcompile.exporter.fx.tracing.effects import refusal, reproduce
from qcompile.exporter.fx.tracing.mode import Tracing
from qcompile.torch_private import pytree


class Trace:
    def __init__(
        self,
        source: Any,
        examples: tuple[Any, ...],
        request: Request,
        *,
        records: bool = False,
        calls: int = 1,
    ) -> None:
        """The program is that of the last of `calls` calls."""
        self._source, self._records, self._calls, self.request = source, records, calls, request
        self.names = argument_names(source, len(examples))
        leaves, structure = pytree.tree_flatten(examples)
        self.natives = {
            at: Quantization.of(x)
            for at, x in enumerate(leaves)
            if isinstance(x, torch.Tensor) and x.is_quantized
        }
        owner = getattr(source, "__self__", source)  # a method may use its module's buffers
        self.modules = dict(owner.named_modules()) if isinstance(owner, torch.nn.Module) else {}
        # What the last call changed in Python, where that depends on no input.
        self.caches: list[Change] = []
        stand_ins = [_stand_in(x) for x in leaves]
        try:
            self.program = self._exported(
                pytree.tree_unflatten(stand_ins, structure), request.shapes
            )
        except _NotTracedError as error:
            # Torch fixes sizes below 2, and gives up where a named size fails a guard of its own.
            try:
                if not request.dims:
                    raise
                larger = pytree.tree_unflatten(request.enlarged(stand_ins), structure)
                self.program = self._exported(
                    larger, request.loosened(Dim.DYNAMIC, but_automatic=True)
                )
            except _NotTracedError:
                cause = error.__cause__
                if "transformers.cache_utils" in str(cause):
                    raise UnsupportedError(
                        "the model returns a transformers cache, which is no tensor. Use "
                        "qcompile.compile_decoder, or set model.config.use_cache = False."
                    ) from cause
                raise UnsupportedError(
                    f"PyTorch could not trace the model: {type(cause).__name__}: {cause}"
                ) from cause

    def _exported(self, stand_ins: tuple[Any, ...], shapes: Any) -> ExportedProgram:
        self.observing, run = Observing(), self._run
        self.tracing = Tracing(
            {id(x): name for name, x in self.modules.items()}, records=self._records
        )

        class Harness(torch.nn.Module):
            """Keeps the source out of torch.export's reach, which cannot fake native tensors."""

            def forward(self, inputs: tuple[Any, ...]) -> Any:
                return run(inputs)

        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                program = torch.export.export(
                    Harness(), (stand_ins,), dynamic_shapes=shapes and (shapes,), strict=False
                )
        except (Error, IndexError):
            raise
        except Exception as error:
            raise _NotTracedError from error
        finally:
            self.tracing.overwritten.undo()
        if self.tracing.changed_natives():
            raise UnsupportedError(
                "the model mutates a native quantized buffer; keep its codes in a plain tensor"
            )
        return program

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        tracing, leaves = self.tracing, pytree.tree_leaves(inputs)
        for at, native in self.natives.items():
            tracing.marked(leaves[at], native)
        tracing.note_inputs(leaves)
        arguments = Bindings(dict(zip(self.names, inputs, strict=True)), is_model=False)
        with ExitStack() as stack:
            stack.enter_context(tracing.assumptions.noting(leaves))
            stack.enter_context(batched_nms.restated())
            stack.enter_context(self.observing.installed(self.modules))
            stack.callback(arguments.restore)
            for _ in range(self._calls):
                bindings = Bindings({"": self._source}, with_process=True)
                stack.callback(bindings.restore)
                with tracing:
                    result = _run_source(self._source, inputs)
                    result, self.caches = reproduce(bindings, tracing, result)
            if changes := arguments.changes():
                raise refusal(changes[0].name, "which is part of an input")
        return result


class _NotTracedError(Exception):
    pass


def _run_source(source: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Frames above this one are not the model's."""
    return source(*inputs)


def _stand_in(x: Any) -> Any:
    """A tensor of its own for each input: torch.export would tie together inputs that are one."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        return x
    return (
        torch.empty_strided(x.shape, x.stride(), dtype=torch.float32)
        if x.is_quantized
        else x.detach()
    )
