"""Reads and writes through index tensors. Negative indices wrap in all of them."""

from __future__ import annotations

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.indexing import (
    along_axis,
    nonzero_coordinates,
    positions,
    written_through,
)
from qcompile.exporter.onnx.registry import Call, axis_of, moves, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL, I64


@moves("Gather")
def gather(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    axis = axis_of(axis, x.rank)
    return build.gather(x, axis, [build.checked(indices, x.shape[axis], wrap=True)])


@moves("GatherElements")
def gather_elements(call: Call, x: Node, indices: Node, *, axis: int = 0) -> Node:
    return along_axis(x, axis_of(axis, x.rank), indices, wrap=True)


@moves("GatherND")
def gather_by_coordinates(call: Call, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    *picked, depth = indices.shape
    coordinates = [build.iota(picked[axis], axis, len(picked)) for axis in range(batch_dims)]
    for axis in range(batch_dims):
        call.sizes.require_equal(picked[axis], x.shape[axis])
    for at in range(static(depth, "the length of an index")):
        column = build.reshape(build.take_slice(indices, len(picked), at, 1), picked)
        coordinates.append(build.checked(column, x.shape[batch_dims + at], wrap=True))
    return build.gather(x, 0, coordinates)


def _written(x: Node, view: Node, updates: Node, reduction: str) -> Node:
    adds = reduction == "add" and x.dtype != BOOL
    if reduction != "none" and not adds:
        raise UnsupportedError(f"the reduction {reduction!r} is not supported on {x.dtype.name}")
    return written_through(x, view, updates, accumulate=adds)


@translates("ScatterElements")
def scatter_elements(
    call: Call, x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none"
) -> Node:
    return _written(x, gather_elements(call, x, indices, axis=axis), updates, reduction)


@translates("ScatterND")
def scatter_by_coordinates(
    call: Call, x: Node, indices: Node, updates: Node, *, reduction: str = "none"
) -> Node:
    return _written(x, gather_by_coordinates(call, x, indices), updates, reduction)


@translates("NonZero")
def nonzero(call: Call, x: Node) -> Node:
    return build.permute(nonzero_coordinates(call.sizes, x), (1, 0))


@moves("Compress")
def compress(call: Call, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    x = build.flatten(x) if axis is None else x
    return gather(call, x, positions(call.sizes, build.cast(condition, BOOL)), axis=axis or 0)


@translates("Trilu")
def triangle(call: Call, x: Node, diagonal: Node | None = None, *, upper: int = 1) -> Node:
    rows, columns = (build.iota(x.shape[axis], axis, x.rank) for axis in (x.rank - 2, x.rank - 1))
    offsets = build.math("sub", columns, rows)
    limit = build.scalar(0, I64) if diagonal is None else build.reshape(diagonal, ())
    kept = build.math("le", limit, offsets) if upper else build.math("le", offsets, limit)
    return build.where(kept, x, build.scalar(0, x.dtype))


@translates("OneHot")
def one_hot(call: Call, indices: Node, depth: Node, choices: Node, *, axis: int = -1) -> Node:
    axis, (count,) = axis_of(axis, indices.rank + 1), call.sizes.dims(build.cast(depth, I64))
    index = build.reshape(
        build.cast(indices, I64), (*indices.shape[:axis], 1, *indices.shape[axis:])
    )
    index = build.where(build.math("lt", index, 0), build.math("add", index, count), index)
    off, on = (build.reshape(build.take_slice(choices, 0, at, 1), ()) for at in (0, 1))
    return build.where(build.math("eq", index, build.iota(count, axis, index.rank)), on, off)
