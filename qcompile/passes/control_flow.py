"""Rules for ops with regions."""

from __future__ import annotations

from dataclasses import replace

from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.regions import closed, on_operands
from qcompile.passes.driver import rewrite


def _goes_inside(node: Node) -> bool:
    """Whether a region does better to compute the node itself, so that its folds can see it."""
    while isinstance(node.op, ops.Move | ops.Cast):
        node = node.inputs[0]
    if isinstance(node.op, ops.Math):  # it may be a dequantize that is written as arithmetic
        return not node.depends_on_input
    return isinstance(node.op, ops.Constant | ops.Dequantize | ops.DecodeWeights | ops.Unpack)


class _StaysOutside:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and not _goes_inside(node)


def pull_into_regions(node: Node) -> Node | None:
    """Weights become constants of each region, and dequantized operands go in as codes."""
    if not isinstance(node.op, ops.Control):
        return None
    operands = node.inputs[node.op.fixed_operands]
    pulled = topological(operands, _StaysOutside())
    if not pulled:
        return None
    outside, bodies = {*operands, *(x for each in pulled for x in each.inputs)} - {*pulled}, []
    for region in node.op.regions:
        own = region.inputs[: -len(operands)]
        bodies.append(replace(region, inputs=own, outputs=on_operands(region, (*own, *operands))))
    fixed, regions = closed(bodies, outside)
    nested = (rewrite(region, [pull_into_regions]) for region in regions)
    return node.op.with_regions(*nested)(*node.inputs[: -len(operands)], *fixed)
