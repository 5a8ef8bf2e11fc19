"""Kernels that are loop nests, which the back end schedules."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, symbols_of
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.loops.nests import Nest, stride


def lower_loops(builder: KernelBuilder, node: Node) -> None:
    loops, at = builder.expander.loops(node.shape, fuse_checks=True)
    if node.type.size != 0:
        nest = Nest(loops, flat_index(at, node.shape), builder.expander.compute(node, at))
        builder.backend.write_nest(builder, nest)


def lower_scatter(builder: KernelBuilder, node: Node) -> None:
    op, expander, (data, values, *indices) = node.op, builder.expander, node.inputs
    assert isinstance(op, ops.Scatter | ops.Write)
    if data.type.size == 0:
        return
    if isinstance(op, ops.Scatter):
        loops, at = expander.loops(data.shape)
        copy = Nest(loops, flat_index(at, data.shape), expander.read(data, at))
        builder.backend.write_nest(builder, copy)
    if values.type.size != 0:
        loops, at = expander.loops(values.shape)
        place = expander.indexed(data, op.axis if isinstance(op, ops.Scatter) else 0, indices, at)
        ordered = frozenset(x for x in loops if not any(_follows(each, x, loops) for each in place))
        nest = Nest(loops, flat_index(place, data.shape), expander.read(values, at), ordered)
        builder.backend.write_nest(builder, nest, accumulate=op.accumulate)


def _follows(coordinate: Dim, loop: Loop, loops: tuple[Loop, ...]) -> bool:
    """Whether this loop alone moves the coordinate, so that it never meets an element twice."""
    step = stride(coordinate, loop)
    return isinstance(step, int) and step != 0 and symbols_of(coordinate) & set(loops) == {loop}
