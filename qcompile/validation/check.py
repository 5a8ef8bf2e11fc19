"""Runs a compiled model beside its reference."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from qcompile import api
from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.capture import load_program
from qcompile.exporter.fx.tensors import tensor_of
from qcompile.report import printable
from qcompile.targets import find_target
from qcompile.validation.compare import differences, signal_to_noise
from qcompile.validation.probe import Probe, is_exact
from qcompile.validation.reference import run_as_written


@dataclass(frozen=True)
class Validation:
    """`ok` tells whether the accuracy contract holds. Printing it tells what differs, and where."""

    differences: tuple[str, ...]
    method: str

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            f"{'ok' if self.ok else 'MISMATCH'}: {self.method}",
            *(f"  {x}" for x in self.differences),
        ]
        return "\n".join(map(printable, lines))


def validate(compiled: Callable[..., Any], reference: Any, inputs: Sequence[Any]) -> Validation:
    """Compares results, and any inputs and buffers that the model writes to, with the reference's.

    `reference` is anything that `compile` takes. The caller's tensors stay as they were.
    """
    if not isinstance(inputs, tuple | list):
        raise InputError(
            f"inputs must be a tuple, not {type(inputs).__name__}; write (x,) for one input"
        )
    if api.is_onnx(reference):
        graph = api.capture(reference, inputs)
        return validate_captured(compiled, None, lambda: graph, inputs)
    if isinstance(reference, str | os.PathLike):
        reference = load_program(reference)
    inputs = pytree.tree_map_only(np.ndarray, tensor_of, tuple(inputs))
    eager = reference.module() if isinstance(reference, torch.export.ExportedProgram) else reference
    return validate_captured(compiled, eager, lambda: api.capture(reference, inputs), inputs)


def validate_captured(
    compiled: Callable[..., Any],
    eager: Callable[..., Any] | None,
    capture: Callable[[], Captured],
    inputs: Sequence[Any],
) -> Validation:
    @cache
    def captured() -> Captured | None:
        try:
            return capture()
        except (UnsupportedError, IndexError):
            return None

    buffers = list(eager.buffers()) if isinstance(eager, torch.nn.Module) else []
    state = list(getattr(compiled, "_state", ()))
    actual = _outcome(compiled, inputs, state, buffers)
    name, expected = "the ONNX graph as written, evaluated in NumPy", None
    try:
        if eager is not None:
            name, expected = "eager", _outcome(eager, inputs, state, buffers)
            if not _compare(actual, expected):
                return Validation((), "equal to eager, bit for bit")
    except (RuntimeError, NotImplementedError) as error:
        if captured() is None:
            raise
        name = f"the same ops on the codes, as eager refuses it ({str(error).splitlines()[0][:80]})"

    graph = captured()
    if graph is not None and expected is not None and graph.eager_faults:
        name, expected = f"the same ops on the codes, as {graph.eager_faults[0]}", None
    if expected is None:
        assert graph is not None
        expected = _outcome(lambda *given: run_as_written(graph, given), inputs, state, buffers)
    if graph is None or is_exact(graph):
        return Validation(_compare(actual, expected), f"compared bit for bit with {name}")
    found = [*_compare(actual, expected, structure_only=True)]
    program = getattr(compiled, "_program", None)
    probe = Probe(graph, find_target(program.target.name if program else "cpu"))
    probed = _outcome(probe, inputs, state, buffers)
    found += probe.differences
    found += (f"not what compiling this reference gives: {x}" for x in _compare(actual, probed))
    agreement = signal_to_noise(actual["output"], expected["output"])
    method = f"checked {probe.checked} results op by op, on equal inputs"
    method += f"; end to end, {agreement:.1f} dB from {name}"
    return Validation(tuple(found), method)


def _compare(
    actual: dict[str, Any], expected: dict[str, Any], *, structure_only: bool = False
) -> tuple[str, ...]:
    return tuple(
        x
        for name in actual
        for x in differences(name, actual[name], expected[name], structure_only)
    )


def _outcome(
    model: Callable[..., Any],
    inputs: Sequence[Any],
    state: list[torch.Tensor],
    buffers: list[torch.Tensor],
) -> dict[str, Any]:
    given = pytree.tree_map(_copy, tuple(inputs))
    with torch.no_grad(), _restored([*state, *buffers]):
        result = pytree.tree_map_only(torch.Tensor, _snapshot, model(*given))
        return {"output": result, "after the call, input": given, "buffer": list(map(_copy, state))}


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A result may be a view of a buffer that is about to be restored."""
    return tensor if tensor.is_quantized else tensor.clone()


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def _restored(tensors: list[torch.Tensor]) -> Iterator[None]:
    tensors = [x if isinstance(x, torch.Tensor) else tensor_of(x) for x in tensors]
    saved = [(tensor, tensor.clone()) for tensor in tensors if not tensor.is_quantized]
    try:
        yield
    finally:
        for tensor, before in saved:
            if not torch.equal(tensor, before):
                tensor.copy_(before)
