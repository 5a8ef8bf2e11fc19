"""Weights whose codes pick from a table of levels."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Shape, product
from qcompile.ir.types import I64


def looked_up(levels: Node, codes: Node) -> Node:
    """The table has an entry for every code that there can be."""
    return ops.Gather(0)(levels, build.cast(codes, I64))


def nibbles(packed: Node, shape: Shape, *, high_first: bool = True) -> Node:
    column = build.reshape(packed, (packed.type.size, 1))
    pair = [build.math("shift_right", column, 4), build.math("and", column, 15)]
    return _leading(build.concat(pair if high_first else pair[::-1], 1), shape)


def blockwise(scales: Node, size: int, shape: Shape) -> Node:
    """Each scale serves a run of this many elements, in the order of memory."""
    return _leading(ops.Repeat(0, size)(build.flatten(scales)), shape)


def _leading(x: Node, shape: Shape) -> Node:
    return build.reshape(build.take_slice(build.flatten(x), 0, 0, product(shape)), shape)
