"""Tensors made from sizes, and sizes read from tensors."""

from __future__ import annotations

from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.native.value import Native, Value
from qcompile.exporter.fx.registry import Call, translates
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F64, I64, is_float, is_integer


@translates("zeros zeros_like new_zeros zero", ignores="self size dtype")
def zeros(call: Call, *_: Any, **__: Any) -> Node:
    return build.full(call.shape, 0, call.dtype)


@translates("ones ones_like new_ones", ignores="self size dtype")
def ones(call: Call, *_: Any, **__: Any) -> Node:
    return build.full(call.shape, 1, call.dtype)


@translates("full full_like new_full scalar_tensor", ignores="dtype")
def full(call: Call, *args: Any, **_: Any) -> Node:
    return build.full(call.shape, args[-1], call.dtype)


@translates(
    "empty empty_like new_empty empty_strided new_empty_strided empty_permuted",
    native=True,
    ignores="size stride dtype physical_layout",
)
def empty(call: Call, model: Any = None, *_: Any, **__: Any) -> Value:
    """Zeros, so that no result ever shows stale memory."""
    call.eager_faults.append(f"eager leaves the elements of {call.name} undefined")
    if not isinstance(model, Native):
        return zeros(call)
    codes = build.full(call.shape, 0, model.codes.dtype)
    if model.axis is None or codes.shape == model.codes.shape:
        return model.with_codes(codes)
    channels = model.codes.shape[model.axis]
    if codes.shape[model.axis : model.axis + 1] != (channels,):
        raise UnsupportedError(f"axis {model.axis} must keep its {channels} channels")
    scale, zero = (build.along(p, model.axis, codes.rank) for p in model.vectors())
    return Native(codes, scale, zero, model.axis)


@translates("arange", ignores="dtype")
def arange(call: Call, *bounds: build.Number, **_: Any) -> Node:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    wide = F64 if is_float(call.dtype) else I64
    values = build.cast(build.iota(call.shape[0]), wide)
    values = values if step == 1 else build.math("mul", values, step)
    return build.cast(values if start == 0 else build.math("add", values, start), call.dtype)


@translates("item _local_scalar_dense")
def item(call: Call, x: Node) -> Dim:
    if not is_integer(x.dtype):
        raise UnsupportedError(
            "only an integer can be read into Python; keep other values as tensors"
        )
    return call.sizes.measure(build.cast(build.reshape(x, ()), I64), signed=True)


@translates(
    "_assert_tensor_metadata sym_constrain_range_for_size",
    native=True,
    ignores="a size stride dtype min max",
)
def ignored(call: Call, *_: Any, **__: Any) -> None:
    """These hold by construction."""


@translates("_assert_scalar", ignores="self assert_msg")
def assert_scalar(call: Call, *_: Any) -> None:
    call.sizes.require_true(call.examples[0])
