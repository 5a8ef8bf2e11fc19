"""Compares a compiled model with the float model that it was quantized from."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from qcompile import api
from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.ir.graph import Node
from qcompile.ir.types import F64, Array, is_float
from qcompile.report import printable
from qcompile.signature import Parameters
from qcompile.torch_private import pytree
from qcompile.validation.against_float.ruin import Ruin, of_result, ruins
from qcompile.validation.against_float.twins import closeness
from qcompile.validation.blame import FLOAT_MODEL, blaming
from qcompile.validation.compare import leaves, signal_to_noise
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.references.onnx_runtime import OnnxRuntimes
from qcompile.validation.references.settling import Settling
from qcompile.validation.results import Results
from qcompile.validation.sources import Source
from qcompile.validation.trial import Trial, signature_of


@dataclass(frozen=True)
class Closeness:
    """Ratios of signal to noise, in decibels."""

    layers: Mapping[Node, float]
    ruins: list[Ruin]


class FloatModel:
    def __init__(self, source: Source, inputs: tuple[Any, ...]) -> None:
        """Runs it at once, so that a wrong one is refused before any long work."""
        self._source, self._trial = source, Trial(source.taking(inputs), source.eager)
        with blaming(FLOAT_MODEL):
            self._output = _dequantized(self._run())

    def _run(self) -> Any:
        if self._source.eager:
            with Settling():
                return self._trial.run(self._source.eager, {}).output
        assert self._graph is not None
        self._trial.evaluation(self._graph)  # which checks the inputs
        whole = OnnxRuntimes(self._source.model).whole(self._graph, self._trial.inputs)
        return (whole.outcome if whole else self._trial.as_written(self._graph)).output

    @cached_property
    def _graph(self) -> Captured | None:
        """None if only eager can run it."""
        try:
            return api.capture(self._source.model, self._trial.inputs)
        except UnsupportedError:
            if self._source.eager:
                return None
            raise

    def outputs(
        self, compiled: Callable[..., Any], output: Any, is_sized: bool
    ) -> dict[str, float]:
        """How close each of the compiled model's real results is.

        `is_sized` says that data decides sizes, so that those may differ and are then left out.
        """
        actual = _dequantized(output)
        _require_alike(actual, self._output, sizes_vary=is_sized)
        signature = signature_of(compiled)
        meanings = {x.tensor: x for x in signature.parameters} if signature else {}
        specs = [x.name for x in signature.outputs] if signature else []
        pairs = zip(leaves("output", actual), leaves("output", self._output), strict=True)
        found = {}
        for at, ((name, ours), (_, theirs)) in enumerate(pairs):
            if isinstance(theirs, np.ndarray) and theirs.size and np.shape(ours) == theirs.shape:
                meaning = meanings.get(specs[at]) if at < len(specs) else None
                if (
                    is_float(theirs.dtype)
                    and (real := _real(np.asarray(ours), meaning)) is not None
                ):
                    found[name] = signal_to_noise(real, theirs)
        return found

    def compared(
        self, outputs: Mapping[str, float], ours: tuple[Results, Evaluation] | None
    ) -> Closeness:
        """Layer by layer, if there is a graph of the quantized model. Its evaluation is used up."""
        result = min(outputs.values(), default=math.inf)
        if ours is None:
            return Closeness({}, of_result(result))
        layers = {}
        with blaming(FLOAT_MODEL):
            graph = self._graph and self._trial.as_taken(self._graph)
        if graph:
            layers = closeness(*ours, Results(graph.graph), self._trial.evaluation(graph))
        return Closeness(layers, ruins(*ours, layers, result))


def _require_alike(actual: Any, expected: Any, *, sizes_vary: bool) -> None:
    ours, theirs = (
        {name: list(np.shape(x)) for name, x in leaves("output", each)}
        for each in (actual, expected)
    )
    if list(ours) != list(theirs):
        a, b = (textwrap.shorten(", ".join(x), 200) or "nothing" for x in (theirs, ours))
        cause = f"it gives {a}, and the compiled model gives {b}"
    elif ours != theirs and not sizes_vary:
        name = next(x for x in ours if ours[x] != theirs[x])
        cause = f"its {name} is {theirs[name]}, and the compiled model's is {ours[name]}"
    else:
        return
    raise InputError(printable(f"{FLOAT_MODEL} does not fit the compiled model: {cause}"))


def _dequantized(output: Any) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.dequantize() if x.is_quantized else x, output
    )


def _real(values: Array, meaning: Parameters | None) -> Array | None:
    if is_float(values.dtype) or meaning is None:
        return values if is_float(values.dtype) else None
    shape = [-1 if axis == meaning.axis else 1 for axis in range(values.ndim)]
    scales, zeros = (np.reshape(x, shape) for x in (meaning.scales, meaning.zero_points))
    return np.asarray((values.astype(F64) - zeros) * scales)
