"""Reads and writes through index tensors. A write is the matching read, run backwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import ml_dtypes
import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten.shapes import selected, sliced
from qcompile.exporter.fx.native.value import Native, Value, codes_of, moved
from qcompile.exporter.fx.registry import Call, axis_of, moves, translates
from qcompile.exporter.layers.indexing import (
    along_axis,
    combined_at,
    nonzero_coordinates,
    positions,
    written_through,
)
from qcompile.exporter.layers.precision import operand_as, widened
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import BOOL, F32, F64, I32, I64, U8, is_float, limits

Operand = Value | build.Number


def _is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


@moves("index.Tensor _unsafe_index.Tensor")
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    picks: dict[int, Node] = {}
    for axis, given in enumerate(indices):
        if given is not None and _is_mask(given):
            stop = axis + given.rank
            for have, want in zip(given.shape, x.shape[axis:stop], strict=True):
                call.sizes.require(minimum(have - want, want - have), f"{have} == {want}")
            x = build.reshape(x, (*x.shape[:axis], product(x.shape[axis:stop]), *x.shape[stop:]))
            picks[axis] = positions(call.sizes, build.cast(given, BOOL))
        elif given is not None:
            picks[axis] = build.checked(given, x.shape[axis], wrap=True)
    first = min(picks)
    if max(picks) - first >= len(picks):  # separated indices put their result in front
        x = build.permute(x, [*picks, *(axis for axis in range(x.rank) if axis not in picks)])
        first = 0
    return build.gather(x, first, list(picks.values()))


@moves("index_select.default")
def index_select(call: Call, x: Node, dim: int, index: Node, *, wrap: bool = False) -> Node:
    data, axis = x if x.rank else build.flatten(x), axis_of(dim, x.rank)
    picked = build.checked(build.flatten(index), data.shape[axis], wrap=wrap)
    result = build.gather(data, axis, [picked])
    return result if x.rank or index.type.size != 1 else build.reshape(result, ())


@moves("embedding", ignores="padding_idx scale_grad_by_freq sparse")
def embedding(call: Call, weight: Node, indices: Node, *_: Any) -> Node:
    return build.gather(weight, 0, [build.checked(indices, weight.shape[0], wrap=False)])


@moves("take")
def take(call: Call, x: Node, index: Node) -> Node:
    return build.gather(build.flatten(x), 0, [build.checked(index, x.type.size, wrap=True)])


@moves("gather.default", ignores="sparse_grad")
def gather(call: Call, x: Node, dim: int, index: Node, **_: Any) -> Node:
    x, picks = (node if node.rank else build.flatten(node) for node in (x, index))
    axis = axis_of(dim, x.rank)
    if picks.type.size == 0:  # torch lets an empty index have any shape
        return build.gather(build.flatten(x), 0, [build.cast(index, I64)])
    return build.reshape(along_axis(x, axis, picks, wrap=False), index.shape)


@moves("masked_select")
def masked_select(call: Call, x: Node, mask: Node) -> Node:
    shape, count = build.common_shape([x, mask]), call.result.shape[0]
    if product(shape) != x.type.size and isinstance(count, torch.SymInt):
        call.sizes.misjudged |= count.node.expr.free_symbols  # it is bounded by the size of x
    picked = positions(call.sizes, build.broadcast(mask, shape))
    return build.gather(build.flatten(build.broadcast(x, shape)), 0, [picked])


@translates("nonzero")
def nonzero(call: Call, x: Node) -> Node:
    return nonzero_coordinates(call.sizes, x)


@translates("nonzero_static.default")
def first_nonzero(call: Call, x: Node, *, size: Dim, fill_value: int = -1) -> Node:
    found, filler = nonzero(call, x), build.scalar(fill_value, I64)
    kept = build.take_slice(found, 0, 0, minimum(size, found.shape[0]))
    return build.pad_with(kept, 0, 0, size - kept.shape[0], filler)


@translates("repeat_interleave.Tensor", ignores="output_size")
def repeated_positions(call: Call, repeats: Node, **_: Any) -> Node:
    return build.cast(positions(call.sizes, repeats), call.dtype)


@moves("repeat_interleave.self_Tensor", ignores="output_size")
def repeat_by_tensor(call: Call, x: Node, repeats: Node, dim: int | None = None, **_: Any) -> Node:
    x = build.flatten(x) if dim is None or not x.rank else x
    axis = axis_of(dim or 0, x.rank)
    return build.gather(
        x, axis, [positions(call.sizes, build.broadcast(repeats, (x.shape[axis],)))]
    )


def as_element_of(target: Value, value: Operand, *, fused: bool = False) -> Node:
    """What to store in `target`, or in its codes, to give it this value."""
    if isinstance(target, Native):
        if isinstance(value, Native):
            return target.recode(value)
        real = value if isinstance(value, Node) else build.scalar(value, F32)
        return target.encode(real, fused=fused)
    if isinstance(value, Native):
        raise UnsupportedError("a quantized value cannot be stored in a plain tensor")
    if isinstance(value, Node):
        return build.cast(value, target.dtype)
    return build.scalar(value, target.dtype)


def like(model: Value, codes: Node) -> Value:
    return model.with_codes(codes) if isinstance(model, Native) else codes


def _assigned(
    x: Value, read: Callable[[Node], Node], values: Operand, *, accumulate: bool = False
) -> Value:
    if accumulate and isinstance(x, Native):
        raise UnsupportedError("this tensor's dtype cannot accumulate")
    if accumulate and isinstance(x, Node) and x.dtype == BOOL:
        return combined_at(x, read, as_element_of(x, values), "add")
    view = moved(x, read)
    stored = as_element_of(view, values)
    return like(x, written_through(codes_of(x), codes_of(view), stored, accumulate=accumulate))


def _fitting(value: Operand, x: Value) -> Operand:
    """Where eager reads a tensor as a number, a call fails unless that fits the dtype of `x`."""
    if not isinstance(value, Node) or not isinstance(x, Node) or x.dtype in (BOOL, value.dtype):
        return value
    real = build.cast(value, F64)
    if is_float(x.dtype):
        size, largest = build.math("abs", real), float(ml_dtypes.finfo(x.dtype).max)
        if (float(ml_dtypes.finfo(value.dtype).max) if is_float(value.dtype) else 2**63) <= largest:
            return value
        is_outside = build.math("and", build.math("lt", largest, size), build.math("lt", size, inf))
    else:
        low, high = limits(x.dtype)
        low = low if low or is_float(value.dtype) else -high  # eager lets those wrap
        is_inside = build.math("and", build.math("le", low, real), build.math("le", real, high))
        is_outside = build.math("not", is_inside)
    problem = f"the value to fill with is outside the range of {x.dtype.name}"
    zero = ops.CheckValue(1, False, problem)(build.cast(is_outside, U8))
    return build.gather(build.flatten(value), 0, [zero])


@translates("masked_fill", native=True)
def masked_fill(call: Call, x: Value, mask: Node, value: Operand) -> Value:
    value = _fitting(value, x)
    return like(x, build.where(build.cast(mask, BOOL), as_element_of(x, value), codes_of(x)))


@translates("index_put _unsafe_index_put _index_put_impl", native=True, ignores="unsafe")
def index_put(
    call: Call,
    x: Value,
    indices: Sequence[Node | None],
    values: Value,
    accumulate: bool = False,
    *_: Any,
) -> Value:
    given = [(axis, at) for axis, at in enumerate(indices) if at is not None]
    axis, mask = given[0]
    if len(given) == 1 and _is_mask(mask) and codes_of(values).type.size == 1 and not accumulate:
        trailing = codes_of(x).rank - axis - mask.rank
        value = moved(values, lambda codes: build.reshape(codes, ()))
        return masked_fill(call, x, build.reshape(mask, mask.shape + (1,) * trailing), value)
    if codes_of(x).dtype == I32 and isinstance(x, Native):
        call.eager_faults.append("eager indexes qint32 tensors through float32")
    return _assigned(x, lambda codes: index(call, codes, indices), values, accumulate=accumulate)


def used_part(index: Node, source: Node) -> Node:
    for axis, size in enumerate(index.shape[: source.rank]):
        source = build.take_slice(source, axis, 0, size)
    return build.reshape(source, index.shape)


@translates("scatter.src scatter.value scatter_add.default", native=True)
def scatter(call: Call, x: Value, dim: int, index: Node, values: Operand) -> Value:
    if index.type.size == 0:
        return x
    if isinstance(values, Node | Native):
        values = moved(values, partial(used_part, index))
    adds = call.name == "scatter_add"
    return _assigned(x, lambda codes: gather(call, codes, dim, index), values, accumulate=adds)


@translates(
    "index_copy.default index_fill.int_Scalar index_fill.int_Tensor index_add.default", native=True
)
def index_copy(
    call: Call, x: Value, dim: int, index: Node, values: Operand, *, alpha: float = 1
) -> Value:
    if alpha != 1 and isinstance(values, Node):
        terms = build.math("mul", widened(values), operand_as(alpha, values.dtype))
        values = build.cast(terms, values.dtype)
    wrap, adds = call.name == "index_fill", call.name == "index_add"
    values = _fitting(values, x) if wrap else values
    return _assigned(
        x, lambda codes: index_select(call, codes, dim, index, wrap=wrap), values, accumulate=adds
    )


@translates("masked_scatter", native=True)
def masked_scatter(call: Call, x: Value, mask: Node, source: Value) -> Value:
    picked = positions(call.sizes, build.broadcast(mask, call.shape))
    values = moved(
        source, lambda codes: build.take_slice(build.flatten(codes), 0, 0, picked.shape[0])
    )
    x = moved(x, lambda codes: build.broadcast(codes, call.shape))
    return _assigned(x, lambda codes: build.gather(build.flatten(codes), 0, [picked]), values)


@translates("slice_scatter", native=True)
def slice_scatter(
    call: Call,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Value:
    view = sliced(call, codes_of(x), call.examples[1], dim, start, end, step)
    return like(x, written_through(codes_of(x), view, codes_of(source)))


@translates("select_scatter", native=True)
def select_scatter(call: Call, x: Value, source: Value, dim: int, index: Dim) -> Value:
    view = selected(codes_of(x), dim, index)
    return like(x, written_through(codes_of(x), view, codes_of(source)))


@translates("fill", native=True)
def fill(call: Call, x: Value, value: Operand) -> Value:
    return like(x, build.broadcast(as_element_of(x, value, fused=True), codes_of(x).shape))


@translates("copy.default", native=True)
def copy(call: Call, x: Value, source: Value, non_blocking: bool = False) -> Value:
    if isinstance(x, Native) and isinstance(source, Native):  # the parameters are copied too
        if source.codes.dtype != x.codes.dtype:
            raise UnsupportedError("a copy between quantized tensors needs equal dtypes")
        return source.moved(lambda codes: build.broadcast(codes, x.codes.shape))
    return fill(call, x, source)
