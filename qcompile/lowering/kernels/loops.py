"""Kernels that are loop nests, which the back end schedules."""

from __future__ import annotations

from operator import add

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index, named, running_totals
from qcompile.ir.graph import Node, Op
from qcompile.ir.polynomial import Dim, Shape, symbols_of
from qcompile.ir.types import replaced
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.loops.expand import Expander
from qcompile.lowering.loops.nests import Nest, stride
from qcompile.lowering.planning.fusion import MOST_SYMBOLIC_BRANCHES, symbolic_branches

_MOST_FUSED_PARTS = 256


def lower_loops(builder: KernelBuilder, node: Node) -> None:
    loops, at = builder.expander.loops(node.shape, fuse_checks=True)
    if node.type.size != 0:
        nest = Nest(loops, flat_index(at, node.shape), builder.expander.compute(node, at))
        builder.backend.write_nest(builder, nest)


def in_turn_if_wide(node: Node) -> Node:
    """The index map of a concatenation has a branch for each part, with a sum of lengths in it."""
    if type(node.op) is not ops.Concat:
        return node
    is_wide = (
        len(node.inputs) > _MOST_FUSED_PARTS or symbolic_branches(node) >= MOST_SYMBOLIC_BRANCHES
    )
    return ops.ConcatInTurn(node.op.axis)(*node.inputs) if is_wide else node


def lower_concat(builder: KernelBuilder, node: Node) -> None:
    """A symbolic start is an argument, so equal parts share their code."""
    assert isinstance(node.op, ops.Concat)
    axis = node.op.axis
    shape = replaced(node.shape, axis, named(node.shape[axis]))
    starts = running_totals(part.shape[axis] for part in node.inputs)
    for part, start in zip(node.inputs, starts, strict=False):
        if part.type.size != 0:
            corner = replaced((0,) * node.rank, axis, named(start))
            builder.backend.write_nest(builder, part_nest(builder.expander, part, corner, shape))


def part_nest(expander: Expander, part: Node, corner: Shape, shape: Shape) -> Nest:
    """Writes the part into a tensor of this shape."""
    loops, at = expander.loops(part.shape)
    return Nest(loops, flat_index(tuple(map(add, at, corner)), shape), expander.read(part, at))


def lower_scatter(builder: KernelBuilder, node: Node) -> None:
    assert isinstance(node.op, ops.Scatter | ops.Write)
    if start_scatter(builder, node):
        nest = writes_of(builder.expander, node)
        builder.backend.write_nest(builder, nest, accumulate=node.op.accumulate)


def start_scatter(builder: KernelBuilder, node: Node) -> bool:
    """Copies the data, unless it is written in place. Tells whether any writes may follow."""
    data, values = node.inputs[:2]
    if data.type.size != 0 and isinstance(node.op, ops.Scatter):
        loops, at = builder.expander.loops(data.shape)
        copy = Nest(loops, flat_index(at, data.shape), builder.expander.read(data, at))
        builder.backend.write_nest(builder, copy)
    return data.type.size != 0 and values.type.size != 0


def first_axis(op: Op) -> int:
    """That a scatter or a write indexes."""
    return op.axis if isinstance(op, ops.Scatter) else 0


def writes_of(expander: Expander, node: Node) -> Nest:
    data, values, *indices = node.inputs
    loops, at = expander.loops(values.shape)
    place = expander.indexed(data, first_axis(node.op), indices, at)
    ordered = ordered_loops(loops, place)
    return Nest(loops, flat_index(place, data.shape), expander.read(values, at), ordered)


def ordered_loops(loops: tuple[Loop, ...], place: Shape) -> frozenset[Loop]:
    return frozenset(x for x in loops if not any(_follows(each, x, loops) for each in place))


def _follows(coordinate: Dim, loop: Loop, loops: tuple[Loop, ...]) -> bool:
    """Whether this loop alone moves the coordinate, so that it never meets an element twice."""
    step = stride(coordinate, loop)
    return isinstance(step, int) and step != 0 and symbols_of(coordinate) & set(loops) == {loop}
