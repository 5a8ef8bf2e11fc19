"""Checks a deep model op by op.

In such a model one-step differences compound, so its outputs alone say little. The probe is the
same graph compiled with every quantized tensor as a further output. Each of those is compared
with the graph as written, evaluated from the probe's own earlier tensors.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from qcompile import api
from qcompile.exporter.captured import Captured
from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.ops.elementwise import APPROXIMATE
from qcompile.ir.types import F32, F64, is_float
from qcompile.passes.pipeline import optimize
from qcompile.runtime.program import Runner, Sizes
from qcompile.runtime.tensors import NumpyTensors
from qcompile.targets import Target
from qcompile.validation.compare import array_difference
from qcompile.validation.reference import Evaluation


def _is_inexact(node: Node) -> bool:
    steps = [op for op, _ in node.op.steps] if isinstance(node.op, ops.Rescale) else [node.op]
    if any(isinstance(op, ops.Math) and op.function in APPROXIMATE for op in steps):
        return True
    sums = isinstance(node.op, ops.Reduce) and node.op.function == "add" and is_float(node.dtype)
    return sums or isinstance(node.op, ops.Contraction)


def is_exact(captured: Captured) -> bool:
    """Whether equal bits are promised end to end. They are for a function that became a table."""
    if any(isinstance(node.op, ops.Contraction) for node in captured.graph.nodes):
        return False
    return not any(map(_is_inexact, optimize(captured.graph, captured.functions)[0].nodes))


class Probe:
    """Call it like the model. `differences` then lists the ops that broke their promise."""

    def __init__(self, captured: Captured, target: Target) -> None:
        graph = captured.graph
        computed = set(graph.inputs)
        for node in graph.nodes:
            computed.update([node] if computed.intersection(node.inputs) else ())
        # Run-time scales and zero points too: one step in those would shift every code.
        cuts = {
            x
            for node in graph.nodes
            if isinstance(node.op, ops.Quantize)
            for x in (node, *node.inputs[1:])
        }
        cuts = (cuts & computed) - set(graph.inputs) | set(graph.outputs)
        self._captured, self._nodes = captured, [node for node in graph.nodes if node in cuts]
        program, _ = api.build(
            replace(captured, graph=replace(graph, outputs=tuple(self._nodes), updates=())), target
        )
        self._runner = Runner(program)
        self.differences: list[str] = []
        self.checked = len(self._nodes)

    def __call__(self, *inputs: Any) -> Any:
        evaluation = Evaluation(self._captured, inputs)
        arguments, values = evaluation.arguments, list[Any]()

        def allocate(sizes: Sizes) -> list[int]:
            values.extend(
                map(NumpyTensors.empty, (x.dtype.name for x in self._nodes), sizes.output_shapes)
            )
            return list(map(NumpyTensors.address, values))

        addresses = list(map(arguments.tensors.address, arguments.buffers))
        self._runner.run(self._runner.sizes(arguments.given_sizes), addresses, allocate)
        for node, value in zip(self._nodes, values, strict=True):
            steps = topological([node], evaluation.known)
            exact = not any(map(_is_inexact, steps))
            pair = [value, *evaluation.values([node])]
            if not exact and node.dtype == F64 and any(step.dtype == F32 for step in steps):
                pair = [each.astype(F32) for each in pair]  # no more precise than its operands
            if found := array_difference(*pair, exact=exact):
                self.differences.append(f"{node.origin}: {found}")
            evaluation.known[node] = value
        return evaluation.result(evaluation.values(self._captured.graph.outputs))
