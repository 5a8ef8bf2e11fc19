"""Cheaper orders for reductions, and for the scaling that follows one."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from qcompile.ir import build, ops, parameters
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Graph, Node, Origin
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.ranges import value_range
from qcompile.ir.types import F32, is_float

_SHORTEST_ROW, _LONGEST_ROW = 256, 4096
_SMALL_TENSOR = 1 << 14


def _is_whole_extreme(node: Node) -> bool:
    return isinstance(node.op, ops.Reduce) and node.op.function != "add" and node.type.size == 1


def _unordered(x: Node) -> Node:
    while isinstance(x.op, ops.Reshape | ops.Permute):
        x = x.inputs[0]
    return x


def wanting_both_extremes(graph: Graph) -> set[Origin]:
    """The ops that take one extreme of a tensor whose other extreme is taken too."""
    extremes = [
        (node, _unordered(node.inputs[0])) for node in graph.all_nodes() if _is_whole_extreme(node)
    ]
    taken = {(x, node.op.function) for node, x in extremes if isinstance(node.op, ops.Reduce)}
    return {node.origin for node, x in extremes if {(x, "min"), (x, "max")} <= taken}


def _as_rows(x: Node) -> Node:
    size = x.type.size
    if isinstance(size, int):
        length: Dim = next(
            (n for n in range(_LONGEST_ROW, _SHORTEST_ROW, -32) if size % n == 0), size
        )
        return build.reshape(x, (floor_divide(size, length), length))
    lengths = ((axis, product(x.shape[axis:])) for axis in reversed(range(x.rank)))
    first = next(axis for axis, n in lengths if not isinstance(n, int) or n >= _SHORTEST_ROW)
    return build.reshape(x, (product(x.shape[:first]), product(x.shape[first:])))


def extreme_by_rows(node: Node, both: Container[Origin]) -> Node | None:
    """The extreme of a whole tensor needs no order, so threads can share its rows.

    The least value is minus the largest of the negated values. So one kernel finds both, and reads
    each row from memory once.
    """
    if not _is_whole_extreme(node):
        return None
    assert isinstance(node.op, ops.Reduce)
    x, function = _unordered(node.inputs[0]), node.op.function
    if isinstance(x.op, ops.Reduce) or (
        isinstance(x.type.size, int) and x.type.size < _SMALL_TENSOR
    ):
        return None
    rows = _as_rows(x)
    if node.origin in both and is_float(x.dtype):
        signs = build.constant(np.array([[-1], [1]], x.dtype))
        signed = build.math("mul", build.reshape(rows, (rows.shape[0], 1, rows.shape[1])), signs)
        pair = build.reduce("max", build.reduce("max", signed, [2]), [0])
        found = build.reshape(build.take_slice(pair, 1, int(function == "max"), 1), node.shape)
        return found if function == "max" else build.math("neg", found)
    if rows.shape[0] == 1:
        return None
    return build.reshape(build.reduce(function, build.reduce(function, rows, [1]), [0]), node.shape)


def largest_size(node: Node) -> Node | None:
    """A symmetric range is `max(-min(least, 0), max(greatest, 0))`. One pass can find that."""
    if node.op != ops.Math("max") or node.dtype != F32:
        return None
    negated, above = node.inputs
    if negated.op != ops.Math("neg") or above.op != ops.Math("max"):
        return None
    below, (greatest, zero) = negated.inputs[0], above.inputs
    if not isinstance(op := greatest.op, ops.Reduce) or op.function != "max":
        return None
    if below.op != ops.Math("min") or below.inputs[1] is not zero or value_range(zero) != (0, 0):
        return None
    least = below.inputs[0]
    if least.op != ops.Reduce("min", op.axes) or least.inputs != greatest.inputs:
        return None
    return build.math("max", op(build.math("abs", greatest.inputs[0])), zero)


def normalise_after_product(node: Node) -> Node | None:
    """Softmax's division waits until after the product, so that each power is computed once."""
    if not isinstance(node.op, ops.MatMul) or node.dtype != F32:
        return None
    data, weights = node.inputs
    shares = data.inputs[0] if isinstance(data.op, ops.Reshape) else data
    if shares.op != ops.Math("mul") or shares.shape[-1:] != data.shape[-1:]:
        return None
    powers, factor = shares.inputs
    if not _is_at_most_one(powers) or powers.shape != shares.shape or factor.shape[-1:] != (1,):
        return None
    factor = factor if shares is data else parameters.after(data, factor)
    return build.math("mul", node.op(build.reshape(powers, data.shape), weights), factor)


def _is_at_most_one(powers: Node) -> bool:
    """As `exp(x - max(x))` is, so that summing before scaling cannot overflow sooner by much."""
    if powers.op != ops.Math("exp") or powers.inputs[0].op != ops.Math("sub"):
        return False
    x, top = powers.inputs[0].inputs
    top = top.inputs[-1] if isinstance(top.op, ops.Where) else top
    return isinstance(top.op, ops.Reduce) and top.op.function == "max" and top.inputs == (x,)
