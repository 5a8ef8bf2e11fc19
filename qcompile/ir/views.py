"""Where the elements of a view come from."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Shape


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
