"""The reference where eager has none: the captured graph, unoptimised, evaluated in NumPy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.tensors import TORCH_DTYPES, array_of, tensor_of
from qcompile.ir import build, ops
from qcompile.ir.evaluate import Interceptor, evaluate_nodes, sizes_of_call
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Substitution
from qcompile.ir.regions import on_operands
from qcompile.ir.types import Array, DType
from qcompile.runtime.arguments import Arguments
from qcompile.runtime.state import growing


def _copy(buffer: Any) -> Any:
    return buffer.to("cpu", copy=True) if isinstance(buffer, torch.Tensor) else buffer.copy()


def _as_array(buffer: Any, dtype: DType) -> Array:
    """The IR holds ONNX's narrow types as bytes."""
    if isinstance(buffer, torch.Tensor):
        buffer = array_of(buffer.view(TORCH_DTYPES[dtype]))
    return buffer.view(dtype)


class Evaluation:
    """One call of a captured graph, with its inputs as arrays."""

    def __init__(self, captured: Captured, inputs: Sequence[Any]) -> None:
        self._captured, graph = captured, captured.graph
        with growing(captured.state, captured.unsized):
            self.arguments = Arguments(captured.signature, inputs, {}, captured.state)
        buffers = zip(graph.inputs, self.arguments.buffers, strict=True)
        # Copies, since the call goes on to write to some of them.
        self.known = {node: _as_array(_copy(buffer), node.dtype) for node, buffer in buffers}
        self.sizes = sizes_of_call(
            graph, self.known, self.arguments.given_sizes, captured.functions
        )

    def values(self, nodes: Sequence[Node], intercept: Interceptor | None = None) -> list[Array]:
        return evaluate_nodes(nodes, self.known, self.sizes, self._captured.functions, intercept)

    def knowing(self, known: dict[Node, Array]) -> Evaluation:
        """The same call, from these values alone."""
        other = copy(self)
        other.known = known
        return other

    def in_turn(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """For a caller that replaces their values. Sizes that depend on data follow those."""
        graph, wanted = self._captured.graph, set(nodes)
        for node in graph.nodes:
            if node in wanted:
                yield node
            for symbol in (symbol for symbol, count in graph.measured_sizes if count is node):
                self.sizes[symbol] = int(self.values([node])[0])

    def result(self, outputs: Sequence[Array]) -> Any:
        """What the call returns, given the values of the graph's outputs."""
        library, buffers = self.arguments.tensors, self._captured.signature.output_buffers
        tensors = []
        for (dtype, _), array in zip(buffers, outputs, strict=True):
            tensors.append(tensor := library.empty(dtype, array.shape))
            if isinstance(tensor, torch.Tensor):
                tensor.view(TORCH_DTYPES[array.dtype]).copy_(tensor_of(np.array(array)))
            else:
                tensor.view(array.dtype)[...] = array
        sizes = map(Substitution(self.sizes).integer, self._captured.graph.size_outputs)
        return self.arguments.finish(tensors, list(sizes))


def run_as_written(captured: Captured, inputs: Sequence[Any]) -> Any:
    evaluation = Evaluation(captured, inputs)
    return evaluation.result(evaluation.values(captured.graph.outputs))


def along_taken_branches(captured: Captured, evaluation: Evaluation) -> Captured:
    """The graph as this call runs it, so that the ops in a branch are checked one by one too."""
    graph = captured.graph
    while branching := next((x for x in graph.nodes if isinstance(x.op, ops.If)), None):
        choice, *operands = branching.inputs
        results = on_operands(branching.op.regions[not evaluation.values([choice])[0]], operands)
        inlined = {
            x: build.reshape(results[x.op.index], x.shape)
            for x in graph.users[branching]
            if isinstance(x.op, ops.Result)
        }
        graph = graph.map_nodes(inlined.get)
    return captured if graph is captured.graph else replace(captured, graph=graph)
