"""Runs a PyTorch model in eager: whole, and one of its calls at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from qcompile import torch_private
from qcompile.exporter.captured import Captured, SourceCall
from qcompile.exporter.fx import capture as fx
from qcompile.exporter.fx.narrow_floats import FLOAT8
from qcompile.exporter.fx.native.quantization import native_name, split_native
from qcompile.exporter.fx.native.value import Native
from qcompile.exporter.fx.tensors import contents_of, tensor_of
from qcompile.exporter.fx.tracing.recording import Operand
from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.types import Array
from qcompile.torch_private import pytree
from qcompile.validation.blame import REFERENCE, blaming, first_line
from qcompile.validation.references.interface import Answer, Whole
from qcompile.validation.references.saturation import Watch
from qcompile.validation.references.settling import Settling
from qcompile.validation.trial import Trial

# Eager refuses these moves of native tensors, but does them on their codes.
_MOVES_OF_CODES = {"gather", "take", "take_along_dim", "roll", "masked_select", "pad"}
_RESHAPES = {"reshape", "reshape_as", "view", "view_as", "flatten", "unflatten"}


class _Limits(TorchFunctionMode):
    """Notes where eager refuses what qcompile takes, and where its result means nothing."""

    refusal: Exception | None = None
    is_undefined = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.is_undefined |= "embedding" in (native_name(func) or "")  # read with another width
        try:
            result = func(*args, **kwargs or {})
            _refuse_stale_axis(func, args, result)
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or _natives((args, kwargs)):
                self.refusal = error
            raise
        self.is_undefined |= "empty" in getattr(func, "__name__", "") and bool(_natives(result))
        return result


def _refuse_stale_axis(func: Callable[..., Any], args: Any, result: Any) -> None:
    """Eager reshapes a per-channel tensor without moving its axis."""
    if getattr(func, "__name__", "").partition(".")[0] in _RESHAPES and _natives([result]):
        end = 0 if "tensor" in str(result.qscheme()) else result.q_per_channel_axis() + 1
        if args and result.shape[:end] != args[0].shape[:end]:
            raise RuntimeError("its reshape would keep a stale channel axis")


class Eager:
    name = "eager"

    def __init__(self, model: Callable[..., Any], trial: Trial) -> None:
        self._model, self._trial = model, trial
        self._limits, self.notes = _Limits(), list[str]()
        self._refusal: Exception | None = None

    @property
    def refusal(self) -> str:
        return first_line(self._refusal)[:80] if self._refusal else ""

    def whole(self, state: Mapping[str, Any]) -> Whole | None:
        """None where eager refuses the model. `state` is what the compiled model writes to."""
        modules = self._model.named_modules() if isinstance(self._model, torch.nn.Module) else ()
        watch = Watch({id(module): name for name, module in modules})

        def watched(*inputs: Any) -> Any:
            with watch, Settling(), self._limits:
                return self._model(*inputs)

        with blaming(REFERENCE):
            try:
                outcome = self._trial.run(watched, self._trial.beside_buffers(state))
            except RuntimeError as error:
                if error is self._limits.refusal:
                    self._refusal = error
                    return None
                raise
        self.notes += watch.notes
        return Whole(self.name, outcome, watch.excuse)

    @property
    def has_undefined_elements(self) -> bool:
        """Whether its faults may move the result any distance. The others move it by a step."""
        return self._limits.is_undefined

    def ops(self, graph: Captured) -> tuple[Captured, Sequence[SourceCall]]:
        recorded = fx.capture(self._model, self._trial.inputs, records=True)
        return recorded, recorded.calls

    def is_group(self, call: SourceCall) -> bool:
        return False

    def buffers(self, value: Any) -> list[Node]:
        if isinstance(value, Native):
            return [value.codes, *(() if _is_irregular(value) else value.vectors())]
        return [value]

    def answers(self, call: SourceCall, operands: list[list[Array]]) -> Iterator[Answer]:
        if any(map(_is_irregular, (*call.operands, *call.results))):
            return
        watch, given = Watch({}), iter(zip(call.operands, operands, strict=True))
        try:
            args, kwargs = pytree.tree_map_only(
                Operand, lambda x: _tensor(x, *next(given)), call.op.arguments
            )
            with torch.no_grad(), warnings.catch_warnings(), watch, Settling():
                warnings.simplefilter("ignore")
                result = _repeated(call.op.name, call.op.function, args, kwargs)
        except (RuntimeError, IndexError, ValueError):  # qcompile takes more than eager does
            return
        made = pytree.tree_leaves(args[0] if call.op.name == "__setitem__" else result)
        tensors = [x for x in made if isinstance(x, torch.Tensor)]
        tensors = [x.float() if x.dtype in FLOAT8 else x for x in tensors]  # as a graph holds them
        if tensors and not watch.excuse:
            parts = (part for x in tensors for part in (split_native(x) if x.is_quantized else [x]))
            yield Answer(self.name, [contents_of(part) for part in parts])


def _natives(values: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_quantized]


def _repeated(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        if name not in _MOVES_OF_CODES or len(natives := _natives(args[:1])) != 1:
            raise
    (x,) = natives
    moved = function(x.int_repr(), *args[1:], **kwargs)
    return torch_private.native_from_codes(moved, x.q_scale(), x.q_zero_point())


def _is_irregular(value: Any) -> bool:
    """Eager is no reference for per-channel tensors that were moved."""
    return (
        isinstance(value, Native)
        and value.axis is not None
        and isinstance(value.codes.op, ops.Move)
    )


def _tensor(operand: Operand, value: Any, arrays: list[Array]) -> torch.Tensor:
    """A copy, laid out as the model's own tensor was."""
    stored, *parameters = (
        tensor_of(np.array(x, order="C")) for x in (arrays[0].transpose(operand.order), *arrays[1:])
    )
    codes = stored.permute(ops.Permute(operand.order).inverse.order)
    if not isinstance(value, Native):
        return codes
    scale, zero = parameters
    if value.axis is None:
        return torch_private.native_from_codes(codes, scale.item(), zero.item())
    return torch_private.channels_from_codes(codes, scale, zero, value.axis)
