"""The reference where eager has none: the captured graph, unoptimised, evaluated in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.tensors import TORCH_DTYPES, array_of
from qcompile.ir.evaluate import evaluate_nodes, sizes_of_call
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import Array
from qcompile.runtime.calls import Arguments


class Evaluation:
    """One call of a captured graph, with its inputs as arrays."""

    def __init__(self, captured: Captured, inputs: Sequence[Any]) -> None:
        self._captured, graph = captured, captured.graph
        self.arguments = Arguments(captured.signature, inputs, {}, captured.state)
        arrays = (array_of(x) if isinstance(x, torch.Tensor) else x for x in self.arguments.buffers)
        self.known = dict(zip(graph.inputs, arrays, strict=True))
        self.sizes = sizes_of_call(
            graph, self.known, self.arguments.given_sizes, captured.functions
        )

    def values(self, nodes: Sequence[Node]) -> list[Array]:
        return evaluate_nodes(nodes, self.known, self.sizes, self._captured.functions)

    def result(self, outputs: Sequence[Array]) -> Any:
        """What the call returns, given the values of the graph's outputs."""
        tensors = [torch.empty(x.shape, dtype=TORCH_DTYPES[x.dtype]) for x in outputs]
        for tensor, array in zip(tensors, outputs, strict=True):
            array_of(tensor)[...] = array
        sizes = map(Substitution(self.sizes).integer, self._captured.graph.size_outputs)
        return self.arguments.finish(tensors, list(sizes))


def run_as_written(captured: Captured, inputs: Sequence[Any]) -> Any:
    evaluation = Evaluation(captured, inputs)
    return evaluation.result(evaluation.values(captured.graph.outputs))
