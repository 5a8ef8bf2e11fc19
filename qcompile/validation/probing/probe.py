"""Checks a model op by op.

In a deep model one-step differences compound, so its outputs alone say little. The probe is the
same graph, compiled with its layers' results as further outputs. Each of those is compared with
the reference as written, evaluated from the probe's own earlier results.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from qcompile import api
from qcompile.exporter.captured import Captured
from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.types import Array, is_float
from qcompile.runtime.calls.runner import CallSizes
from qcompile.runtime.calls.tensors import NumpyTensors
from qcompile.runtime.cuda.runner import runner_for
from qcompile.targets import Target
from qcompile.validation.compare import TOLERANCES, array_difference
from qcompile.validation.judging import judged
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import Results, has_exact_sums, has_inexact_sizes, is_inexact


@dataclass(frozen=True)
class Divergence:
    text: str
    node: Node  # of the compiled model's graph
    expected: Array


class Probe:
    """Call it like the model. `values` then holds its cuts, as compiled code computed them."""

    def __init__(self, captured: Captured, target: Target, skipped: Container[Node] = ()) -> None:
        self.captured, self.results, self.target = captured, Results(captured.graph), target
        self._cuts = [x for x in self.results.cuts if x not in skipped]
        graph = replace(captured.graph, outputs=tuple(self._cuts), updates=())
        # The cuts are plain buffers, which the model's own outputs do not describe.
        signature = replace(captured.signature, outputs=(), updates=())
        probed = replace(captured, graph=graph, signature=signature)
        self._runner = runner_for(api.build(probed, target)[0])

    def __call__(self, *inputs: Any) -> Any:
        self.evaluation = evaluation = Evaluation(self.captured, inputs)
        arguments, nodes, values = evaluation.arguments, self._cuts, list[Array]()

        def allocate(sizes: CallSizes) -> list[Array]:
            values.extend(
                map(NumpyTensors.empty, (x.dtype.name for x in nodes), sizes.output_shapes)
            )
            return values

        buffers = [evaluation.known[node] for node in self.captured.graph.inputs]
        self._runner.execute(
            self._runner.sizes(arguments.given_sizes), buffers, allocate, NumpyTensors
        )
        self.values = dict(zip(nodes, values, strict=True))
        for node in evaluation.in_turn(nodes):
            evaluation.known[node] = self.values[node]
        return evaluation.result(evaluation.values(self.captured.graph.outputs))

    def twin_of(self, node: Node, reference: Results) -> Node | None:
        """The node of the compiled model's graph that answers to one of the reference's."""
        return (
            node
            if reference.graph is self.captured.graph
            else self.results.nodes.get(reference.keys.get(node, ("", "", -1)))
        )

    def divergences(self, reference: Results, evaluation: Evaluation) -> list[Divergence]:
        """In the order of the ops. `evaluation` is the reference's, and is used up."""
        found, inputs = [], set(evaluation.known)
        own = self.captured.graph
        results = own.outputs[: min((at for at, _ in own.updates), default=None)]
        outputs = dict(zip(reference.graph.outputs, results, strict=False))
        for node in evaluation.in_turn(reference.cuts):
            twin = outputs.get(node) or self.twin_of(node, reference)
            if twin not in self.values or node in inputs:
                continue
            actual, (expected,) = self.values[twin], evaluation.values([node])
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                # Not its twin after all. Outputs are compared elsewhere, if their sizes are sure.
                if node in outputs and has_inexact_sizes(reference.graph):
                    text = array_difference(actual, expected, exact=True)
                    found.append(Divergence(f"{node.origin}: {text}", twin, expected))
                continue
            if _difference(node, actual, expected, reference, evaluation):
                found.append(self._located(node, twin, reference, evaluation))
            evaluation.known[node] = actual
        return found

    def _located(
        self, cut: Node, twin: Node, reference: Results, evaluation: Evaluation
    ) -> Divergence:
        """If the two graphs differ, an op before the cut may be the first to show it."""
        for node in topological([cut], evaluation.known):
            other = twin if node is cut else self.twin_of(node, reference)
            if other is not None and node in (cut, *reference.keys):
                (actual,), (expected,) = self.evaluation.values([other]), evaluation.values([node])
                if actual.shape == expected.shape and (
                    text := _difference(node, actual, expected, reference, evaluation)
                ):
                    user = (
                        ""
                        if node.origin.module or not cut.origin.module
                        else f", on the way to {cut.origin.module}"
                    )
                    return Divergence(f"{node.origin}{user}: {text}", other, expected)
        raise AssertionError("the cut itself differs")


def _difference(
    node: Node, actual: Array, expected: Array, results: Results, evaluation: Evaluation
) -> str | None:
    steps = topological([node], evaluation.known)
    # A quantize may be fused with the layer before it, and then rounds that layer's own sums.
    layers = {x for step in steps for x in step.inputs if is_float(x.dtype)} & set(results.layers)
    rounds = any(isinstance(step.op, ops.Quantize) for step in steps)
    is_fused = rounds and bool(layers)
    step = partial(_step, node, results, evaluation)
    exact = has_exact_sums(steps) and not is_fused
    text = judged(node, actual, expected, evaluation, exact=exact, step=step)
    if text or not is_fused or any(map(is_inexact, steps)):
        return text
    tolerance = max(TOLERANCES[x.dtype][0] for x in layers)
    near = _beside_ties(node, actual, expected, evaluation, tolerance)
    return array_difference(actual, near, exact=True, step=step())


def _beside_ties(
    node: Node, actual: Array, expected: Array, evaluation: Evaluation, tolerance: float
) -> Array:
    """`expected`, but for those of `actual`'s elements that the layer's last bits can explain."""
    if np.array_equal(actual, expected):
        return actual

    def shifted(sign: int, step: Node, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if not isinstance(step.op, ops.Quantize):
            return compute(*operands)
        real, *parameters = operands
        sizes = np.where(np.isfinite(real), np.abs(real), 0)
        return compute(real + sign * tolerance * (sizes + sizes.max(initial=0)), *parameters)

    ends = [evaluation.values([node], partial(shifted, sign))[0] for sign in (1, -1)]
    low, high = np.minimum.reduce([expected, *ends]), np.maximum.reduce([expected, *ends])
    return np.where((low <= actual) & (actual <= high), actual, expected)


def _step(node: Node, results: Results, evaluation: Evaluation) -> float | None:
    """What one code is worth, at or soon after this node."""
    if not is_float(node.dtype):
        return 1 if node.dtype.itemsize < 8 else None
    rounding = node if isinstance(node.op, ops.Dequantize) else results.next_quantize(node)
    return (
        None
        if rounding is None
        else float(np.abs(evaluation.values([rounding.inputs[1]])[0]).max(initial=0)) or None
    )
