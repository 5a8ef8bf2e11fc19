"""Reductions, softmax and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.registry import Call, axis_of, translates
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.layers.precision import operand_as, widened
from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.layers.statistics import (
    inverse_root,
    log_softmax_of,
    mean_of,
    moments,
    position_along,
    product_of,
)
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import Reducer
from qcompile.ir.types import BOOL, F32, I64, U8, is_float

Axes = int | Sequence[int] | None


def _axes(x: Node, dim: Axes) -> list[int]:
    chosen = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis_of(axis, x.rank) for axis in chosen if x.rank]


def results(call: Call, *values: Node) -> Any:
    """In the shapes and dtypes that torch gives them."""
    several = isinstance(call.result, list | tuple)
    made = [
        build.cast(
            build.reshape(value, tuple(map(call.sizes.dim, example.shape))), dtype_of(example.dtype)
        )
        for value, example in zip(values, call.result if several else [call.result], strict=False)
    ]
    return made if several else made[0]


@translates("sum.default sum.dim_IntList", ignores="dtype")
def sum_(call: Call, x: Node, dim: Axes = None, *_: Any, **__: Any) -> Node:
    return results(call, build.reduce("add", operand_as(x, call.dtype), _axes(x, dim)))


@translates("mean.default mean.dim", native="through float", ignores="dtype")
def mean(call: Call, x: Node, dim: Axes = None, *_: Any, **__: Any) -> Node:
    return results(call, mean_of(operand_as(x, call.dtype), _axes(x, dim)))


def extreme(call: Call, function: Reducer, x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        call.sizes.require(x.shape[axis] - 1, f"{x.shape[axis]} >= 1")
    return build.reduce(function, widened(x), axes)


@translates("amax.default amin.default max.default min.default")
def amax(call: Call, x: Node, dim: Axes = None, *_: Any) -> Node:
    return results(call, extreme(call, "max" if "max" in call.name else "min", x, _axes(x, dim)))


@translates("qcompile::extreme")
def extreme_of_all(call: Call, x: Node, function: Reducer) -> Node:
    return results(call, build.reduce(function, widened(x), range(x.rank)))


@translates("aminmax.default")
def aminmax(call: Call, x: Node, *, dim: Axes = None, keepdim: bool = False) -> list[Node]:
    return results(
        call, extreme(call, "min", x, _axes(x, dim)), extreme(call, "max", x, _axes(x, dim))
    )


@translates("max.dim min.dim argmax.default argmin.default")
def argmax(call: Call, x: Node, dim: int | None = None, *_: Any) -> Any:
    x = build.flatten(x) if dim is None or not x.rank else x
    axis = axis_of(dim or 0, x.rank)
    best = extreme(call, "max" if "max" in call.name else "min", x, [axis])
    position = position_along(x, best, axis)
    return results(call, position) if "arg" in call.name else results(call, best, position)


@translates("any.default any.dim any.dims all.default all.dim all.dims")
def any_(call: Call, x: Node, dim: Axes = None, *_: Any) -> Node:
    bits = build.cast(build.cast(x, BOOL), U8)
    return results(
        call,
        build.cast(build.reduce("max" if call.name == "any" else "min", bits, _axes(x, dim)), BOOL),
    )


@translates("prod.default prod.dim_int", ignores="dtype")
def prod(call: Call, x: Node, dim: Axes = None, *_: Any, **__: Any) -> Node:
    return results(call, product_of(operand_as(x, call.dtype), _axes(x, dim)))


@translates("cumsum.default cumprod.default", ignores="dtype")
def running(call: Call, x: Node, dim: int, **_: Any) -> Node:
    x = operand_as(x if x.rank else build.flatten(x), call.dtype)
    op = ops.Running("add" if call.name == "cumsum" else "mul", axis_of(dim, x.rank))
    return results(call, op(x))


@translates("cummax.default cummin.default")
def running_extreme(call: Call, x: Node, dim: int) -> list[Node]:
    """Of equal elements, and of NaNs, the position is that of the latest."""
    x = widened(x if x.rank else build.flatten(x))
    axis = axis_of(dim, x.rank)
    best = ops.Running("max" if call.name == "cummax" else "min", axis)(x)
    leads = build.math("or", build.math("eq", x, best), build.math("ne", x, x))
    places = build.where(leads, build.iota(x.shape[axis], axis, x.rank), build.scalar(0, I64))
    return results(call, best, ops.Running("max", axis)(places))


@translates("var.correction var_mean.correction std.correction")
def var(
    call: Call, x: Node, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    centre, _, variance = moments(
        widened(x), _axes(x, dim), 1 if correction is None else correction
    )
    return results(call, build.math("sqrt", variance) if call.name == "std" else variance, centre)


@translates(
    "softmax.int _softmax.default _safe_softmax log_softmax.int _log_softmax.default",
    ignores="dtype half_to_float",
)
def softmax(call: Call, x: Node, dim: int, *_: Any) -> Node:
    x = operand_as(x if x.rank else build.flatten(x), call.dtype)
    if "log" in call.name:
        return results(call, log_softmax_of(x, axis_of(dim, x.rank)))
    return results(call, build.softmax(x, axis_of(dim, x.rank), safe="safe" in call.name)[0])


@translates("scaled_dot_product_attention", ignores="enable_gqa")
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout:
        raise UnsupportedError("dropout is random in training mode; call model.eval() first")
    if not is_float(query.dtype) or query.dtype.itemsize > 4:
        raise UnsupportedError(f"attention in {query.dtype.name} is not supported")
    query, key, value = map(widened, (query, key, value))
    if (
        query.rank > 2
        and key.rank > 2
        and key.shape[-3] not in (1, query.shape[-3])
        and query.shape[-3] != 1
    ):
        key, value = (
            ops.Repeat(x.rank - 3, floor_divide(query.shape[-3], x.shape[-3]))(x)
            for x in (key, value)
        )
    scores = matmul_of(
        query, build.permute(key, [*range(key.rank - 2), key.rank - 1, key.rank - 2])
    )
    factor = inverse_root(build.scalar(query.shape[-1], F32), 0) if scale is None else scale
    scores = build.math("mul", scores, factor)
    masks = [] if mask is None else [mask]
    if is_causal:
        masks.append(
            build.math("le", build.iota(scores.shape[-1], 1, 2), build.iota(scores.shape[-2], 0, 2))
        )
    for each in masks:
        hidden = build.scalar(-math.inf, F32)
        scores = (
            build.where(each, scores, hidden)
            if each.dtype == BOOL
            else build.math("add", scores, widened(each))
        )
    weights, log_sum = build.softmax(scores, scores.rank - 1, safe=True)
    return results(call, matmul_of(weights, value), log_sum)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> Any:
    return attention(call, query, key, value, attn_mask, dropout, is_causal, scale=scale)


@translates(
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    ignores="compute_log_sumexp return_debug_mask",
)
def gpu_attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    bias: Node | None,
    keeps_sums: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> list[Node | None]:
    """Its other results serve only the backward pass."""
    result = attention(
        replace(call, result=call.result[0]),
        query,
        key,
        value,
        bias,
        dropout,
        is_causal,
        scale=scale,
    )
    return [result, *[None] * (len(call.result) - 1)]


@translates("_scaled_dot_product_flash_attention.default", ignores="return_debug_mask")
def gpu_flash_attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    dropout: float = 0.0,
    is_causal: bool = False,
    *_: Any,
    scale: float | None = None,
) -> list[Node | None]:
    """Alone among the attention ops, this one ends its causal mask at the last key."""
    rows, columns = query.shape[-2], key.shape[-2]
    last_seen = build.math("add", build.iota(rows, 0, 2), columns - rows)
    mask = build.math("le", build.iota(columns, 1, 2), last_seen) if is_causal else None
    return gpu_attention(call, query, key, value, mask, False, dropout, scale=scale)
