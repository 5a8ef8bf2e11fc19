"""Grouped-query attention: heads that share their keys become more rows of one product."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import Loop
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Shape, exact_quotient, symbols_of
from qcompile.ir.views import every_place, origin_of

_LARGEST_GROUP = 64
_MOST_STEPS = 8


def _varies(node: Node, at: Shape, loop: Loop, steps: int = _MOST_STEPS) -> bool:
    """False only where `at` is proved to give the same element at every step of the loop."""
    source, place = origin_of(node, at)
    if loop not in symbols_of(place):
        return False
    if source is not node or not isinstance(node.op, ops.Elementwise) or not steps:
        return True
    return any(_varies(operand, at, loop, steps - 1) for operand in node.inputs)


def _every(node: Node, step: int, count: Dim) -> Node:
    if not node.rank or node.shape[0] == 1:
        return node
    if isinstance(node.op, ops.Elementwise):
        return node.with_inputs(*(_every(operand, step, count) for operand in node.inputs))
    return build.take_slice(node, 0, 0, count, step)


def share_repeated_weights(node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul) or node.rank != 3 or node.shape[0] in (0, 1):
        return None
    data, weights = node.inputs
    for size in range(_LARGEST_GROUP, 1, -1):
        if (groups := exact_quotient(node.shape[0], size)) is None:
            continue
        member, group = Loop("@member", size), every_place((groups, *weights.shape[1:]))
        if not _varies(weights, (group[0] * size + member.value, *group[1:]), member):
            rows = build.reshape(data, (groups, size * data.shape[1], data.shape[2]))
            return build.reshape(node.op(rows, _every(weights, size, groups)), node.shape)
    return None
