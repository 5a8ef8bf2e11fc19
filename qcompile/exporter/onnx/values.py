"""Element types, among them those narrower than a byte and the 8-bit floats."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import helper

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.precision import widened
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import DTYPES, F32, I8, I32, U8, Array, DType

_NARROW_INTEGERS = {"int2": I8, "uint2": U8, "int4": I8, "uint4": U8}
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_STORAGE = {**DTYPES, **_NARROW_INTEGERS, **dict.fromkeys([*_FLOAT8, "float4_e2m1fn"], U8)}
_FLOAT32_FRACTION_BITS, _FLOAT32_BIAS = 23, 127


@dataclass(frozen=True)
class Narrow:
    """One element to a byte: an integer as its value, and a float as its bits."""

    node: Node
    dtype: DType


Value = Node | Narrow


def dtype_of(element_type: int) -> DType:
    try:
        dtype: DType = helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise UnsupportedError(f"the element type {element_type} is not known") from None
    storage_of(dtype)
    return dtype


def storage_of(dtype: DType) -> DType:
    if dtype.name not in _STORAGE:
        raise UnsupportedError(f"{dtype.name.replace('object', 'string')} is not supported")
    return _STORAGE[dtype.name]


def width_of(dtype: DType) -> int:
    """In bits."""
    if dtype.name in _NARROW_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).bits)
    return int(ml_dtypes.finfo(dtype).bits) if is_narrow_float(dtype) else 8 * dtype.itemsize


def is_narrow_float(dtype: DType) -> bool:
    return dtype.name.startswith(("float8_", "float6_", "float4_"))


def node_of(value: Value) -> Node:
    return value.node if isinstance(value, Narrow) else value


def typed(node: Node, dtype: DType) -> Value:
    return node if node.dtype == dtype else Narrow(node, dtype)


def moved(value: Value, move: Callable[[Node], Node]) -> Value:
    return typed(move(node_of(value)), value.dtype)


def constant(array: Array) -> Value:
    storage = storage_of(array.dtype)
    stored = (
        array.view(storage) if is_narrow_float(array.dtype) else array.astype(storage, copy=False)
    )
    return typed(build.constant(stored), array.dtype)


def from_low_bits(node: Node, dtype: DType) -> Value:
    """A narrow integer is the low bits of its byte, whatever the others are."""
    if dtype.name in _NARROW_INTEGERS:
        info = ml_dtypes.iinfo(dtype)
        node = build.math("and", build.cast(node, storage_of(dtype)), (1 << info.bits) - 1)
        if sign := -int(info.min):
            node = build.math("sub", build.math("xor", node, sign), sign)
    return typed(node, dtype)


def as_bytes(value: Value) -> Node:
    """As `ml_dtypes` stores it."""
    if value.dtype.name in _NARROW_INTEGERS:
        return build.math("and", node_of(value), (1 << ml_dtypes.iinfo(value.dtype).bits) - 1)
    return node_of(value)


def numbers(value: Value) -> Node:
    """In a dtype that the IR computes with."""
    if not is_narrow_float(value.dtype):
        return node_of(value)
    info, bits = ml_dtypes.finfo(value.dtype), build.cast(node_of(value), I32)
    sign = 1 << info.bits - 1
    fields = build.math("and", bits, sign - 1)
    aligned = build.math("shift_left", fields, _FLOAT32_FRACTION_BITS - info.nmant)
    size = build.math("mul", ops.Bitcast(F32)(aligned), 2.0 ** (_FLOAT32_BIAS + info.minexp - 1))
    is_negative = build.math("ne", build.math("and", bits, sign), 0)
    real = build.where(is_negative, build.math("neg", size), size)
    table = np.arange(2 * sign, dtype=U8).view(value.dtype).astype(F32)
    for code in np.flatnonzero(~np.isfinite(table)).tolist():
        real = build.where(build.math("eq", bits, code), build.scalar(table[code], F32), real)
    return real


def narrow_float(x: Node, dtype: DType, *, saturate: bool) -> Narrow:
    """Rounds to nearest, ties to even."""

    def code(number: float) -> int:
        return int(np.array(number, F32).astype(dtype).view(U8))

    info, real = ml_dtypes.finfo(dtype), build.cast(widened(x), F32)
    dropped, largest = _FLOAT32_FRACTION_BITS - info.nmant, code(float(info.max))
    size = build.math("min", build.math("abs", real), 4 * float(info.max))
    bits = ops.Bitcast(I32)(size)
    is_odd = build.math("and", build.math("shift_right", bits, dropped), 1)
    rounded = build.math("add", build.math("add", bits, is_odd), (1 << dropped - 1) - 1)
    rebias = _FLOAT32_BIAS + info.minexp - 1 << info.nmant
    normal = build.math("sub", build.math("shift_right", rounded, dropped), rebias)
    steps = build.math("round", build.math("mul", size, 2.0 ** (info.nmant - info.minexp)))
    fields = build.where(build.math("lt", size, 2.0**info.minexp), build.cast(steps, I32), normal)
    overflow = build.scalar(largest if saturate else code(np.inf), I32)
    fields = build.where(build.math("le", fields, largest), fields, overflow)
    is_negative = build.math("lt", ops.Bitcast(I32)(real), 0)
    if not code(-0.0):  # that pattern is the format's NaN
        is_negative = build.math("and", is_negative, build.math("ne", fields, 0))
    signed = build.where(is_negative, build.math("or", fields, 1 << info.bits - 1), fields)
    result = build.where(build.math("eq", real, real), signed, build.scalar(code(np.nan), I32))
    return Narrow(build.cast(result, U8), dtype)
