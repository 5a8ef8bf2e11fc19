"""Where the elements of a view come from."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index, split_index
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Shape, exact_quotient, symbols_of
from qcompile.ir.types import is_float, replaced

_MOST_STEPS = 8


def every_place(shape: Shape) -> Shape:
    """Coordinates that run over the shape."""
    return tuple(0 if dim == 1 else Loop(f"@{axis}", dim).value for axis, dim in enumerate(shape))


def origin_of(node: Node, at: Shape) -> tuple[Node, Dim]:
    """The first node that is no view, and the flat position in it. Axes of size one broadcast."""
    at = tuple(0 if dim == 1 else place for place, dim in zip(at, node.shape, strict=False))
    while isinstance(node.op, ops.Reindex):
        at = node.op.source(at, node.inputs[0].shape)
        node = node.inputs[0]
    return node, flat_index(at, node.shape)


def is_same_view(a: Node, b: Node) -> bool:
    at = every_place(a.shape)
    return a is b or (a.type == b.type and origin_of(a, at) == origin_of(b, at))


def without_reshapes(node: Node) -> Node:
    """The node that has the same bytes."""
    while isinstance(node.op, ops.Reshape):
        node = node.inputs[0]
    return node


def unrounded(node: Node) -> Node:
    """Without any rounding to 16 bits, which sums do better without."""
    while (
        isinstance(node.op, ops.Cast) and is_float(node.inputs[0].dtype) and node.inputs[0].inputs
    ):
        node = node.inputs[0]
    return node


def varies_with(node: Node, at: Shape, loop: Loop, steps: int = _MOST_STEPS) -> bool:
    """False only where `at` is proved to give the same element at every step of the loop."""
    source, place = origin_of(node, at)
    if loop not in symbols_of(place):
        return False
    if not isinstance(source.op, ops.Elementwise) or not steps:
        return True
    at = at if source is node else split_index(place, source.shape)
    return any(varies_with(operand, at, loop, steps - 1) for operand in source.inputs)


def repeats(node: Node, axis: int, times: int) -> bool:
    """Whether each run of this many elements along the axis is proved to hold one value."""
    if not node.rank or node.shape[axis] == 1:
        return True
    if (runs := exact_quotient(node.shape[axis], times)) is None:
        return False
    member, at = Loop("@member", times), every_place(replaced(node.shape, axis, runs))
    return not varies_with(node, replaced(at, axis, at[axis] * times + member.value), member)


def unbroadcast(node: Node) -> Node:
    """With size one along each axis where it is proved not to vary."""
    for axis, size in enumerate(node.shape):
        loop = Loop("@along", size)
        at = replaced(every_place(node.shape), axis, loop.value)
        if size not in (0, 1) and isinstance(size, int) and not varies_with(node, at, loop):
            node = ops.Slice(axis, 0, 1, 1)(node)
    return node
