"""Grouped-query attention: heads that share their keys become more rows of one product."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node
from qcompile.ir.views import repeats

_LARGEST_GROUP = 64


def sharing(*batches: Node) -> int:
    """How many neighbours along the first axis are equal, in all of these."""
    sizes = range(_LARGEST_GROUP, 1, -1) if batches[0].shape[0] not in (0, 1) else ()
    return next((size for size in sizes if all(repeats(x, 0, size) for x in batches)), 1)


def every(node: Node, step: int) -> Node:
    """Along the first axis."""
    if step == 1 or not node.rank or node.shape[0] == 1:
        return node
    if isinstance(node.op, ops.Elementwise):
        return node.with_inputs(*(every(operand, step) for operand in node.inputs))
    return build.take_slice(node, 0, 0, floor_divide(node.shape[0], step), step)


def share_repeated_weights(node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul) or node.rank != 3:
        return None
    data, weights = node.inputs
    if (size := sharing(weights)) == 1:
        return None
    weights = every(weights, size)
    rows = build.reshape(data, (weights.shape[0], size * data.shape[1], data.shape[2]))
    return build.reshape(node.op(rows, weights), node.shape)
