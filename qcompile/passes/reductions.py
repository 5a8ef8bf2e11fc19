"""Cheaper orders for reductions, and for the scaling that follows one."""

from __future__ import annotations

from qcompile.ir import build, ops, parameters
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import F32

_SHORTEST_SHARED_ROW = 256
_SMALL_TENSOR = 1 << 14


def extreme_by_rows(node: Node) -> Node | None:
    """The extreme of a whole tensor needs no order, and threads can share its rows."""
    if not isinstance(node.op, ops.Reduce) or node.op.function == "add" or node.type.size != 1:
        return None
    views = [node.inputs[0]]
    while isinstance(views[-1].op, ops.Reshape | ops.Permute):
        views.append(views[-1].inputs[0])
    x, function = views[-1], node.op.function
    if isinstance(x.op, ops.Reduce) or (
        isinstance(x.type.size, int) and x.type.size < _SMALL_TENSOR
    ):
        return None
    lengths = ((axis, product(x.shape[axis:])) for axis in reversed(range(1, x.rank)))
    first = next(
        (axis for axis, n in lengths if not isinstance(n, int) or n >= _SHORTEST_SHARED_ROW), 0
    )
    if first and product(x.shape[:first]) != 1:
        x = build.reduce(function, x, range(first, x.rank))
    elif len(views) == 1:
        return None
    return build.reshape(build.reduce(function, x, range(x.rank)), node.shape)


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
