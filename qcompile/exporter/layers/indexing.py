"""Reads and writes through masks and index tensors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.precision import widened
from qcompile.exporter.sizes import SizeRecord
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import BOOL, I64

_MOST_REPEATS = 2**40


def positions(sizes: SizeRecord, weights: Node) -> Node:
    """Each position of a mask or of a vector of counts, as often as it says."""
    known = build.value_of(weights)
    if known is not None and known.dtype == BOOL:
        return build.constant(np.flatnonzero(known).astype(I64))
    weights = build.flatten(weights)
    if weights.dtype != BOOL:
        weights = build.checked(weights, _MOST_REPEATS, wrap=False)
    return ops.Positions(sizes.measure(build.count(weights)))(weights)


def nonzero_coordinates(sizes: SizeRecord, x: Node) -> Node:
    """A row for each element."""
    flat = positions(sizes, build.cast(x, BOOL))
    columns = [build.full((flat.shape[0], 0), 0, I64)]
    for axis, size in enumerate(x.shape):
        outer = build.math("floor_div", flat, product(x.shape[axis + 1 :]))
        columns.append(build.along(build.math("mod", outer, size), 0, 2))
    return build.concat(columns, 1)


def along_axis(x: Node, axis: int, picks: Node, *, wrap: bool) -> Node:
    """Each element keeps its other coordinates."""
    for other in range(x.rank):
        if other != axis:
            x = build.take_slice(x, other, 0, picks.shape[other])
    indices = [build.iota(size, other, x.rank) for other, size in enumerate(picks.shape)]
    indices[axis] = build.checked(picks, x.shape[axis], wrap=wrap)
    return build.gather(x, 0, indices)


def moves_between(base: Node, view: Node) -> Iterator[Node]:
    """The moves that lead from `base` to `view`, last first."""
    while view is not base:
        if not isinstance(view.op, ops.Move):
            raise UnsupportedError(f"{view.op.name} is not a plain move")
        yield view
        view = view.inputs[0]


def written_through(base: Node, view: Node, values: Node, *, accumulate: bool = False) -> Node:
    """`base` after assigning to the elements that the moves from it to `view` select."""
    values = build.broadcast(values, view.shape)
    for move in moves_between(base, view):
        op, (data, *indices) = move.op, move.inputs
        if isinstance(op, ops.Reshape):
            values = build.reshape(values, data.shape)
        elif isinstance(op, ops.Permute):
            values = op.inverse(values)
        elif isinstance(op, ops.Gather):
            operands = (widened(x) if accumulate else x for x in (data, values))
            values = build.cast(ops.Scatter(op.axis, accumulate)(*operands, *indices), data.dtype)
        elif isinstance(op, ops.Slice) and op.step == 1:
            stop = op.start + op.count
            head = build.take_slice(data, op.axis, 0, op.start)
            tail = build.take_slice(data, op.axis, stop, data.shape[op.axis] - stop)
            values = build.reshape(build.concat([head, values, tail], op.axis), data.shape)
        elif isinstance(op, ops.Slice):
            positions = op(build.iota(data.shape[op.axis], op.axis, data.rank))
            values = ops.Scatter(op.axis)(data, values, build.flatten(positions))
        else:
            raise UnsupportedError("it writes to a view whose elements share memory")
    return values
