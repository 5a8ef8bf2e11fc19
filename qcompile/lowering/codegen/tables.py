"""Looks up vectors of 8-bit codes in a table."""

from __future__ import annotations

import numpy as np

from qcompile.ir import ops
from qcompile.ir.types import I8, I64, U8, U16, Array, DType
from qcompile.lowering.codegen.fixed_point import Line, find_line, results_of
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.kernel_function import KernelFunction
from qcompile.lowering.codegen.values import U32, Operand, Value, joined, shuffle

SIGN = 0x80


def _unsigned_table(op: ops.Lookup, source: DType) -> Array:
    """Flipping the sign bit turns the order of signed codes into that of unsigned ones."""
    table = np.frombuffer(op.table, U8)[np.arange(256) ^ (SIGN if source == I8 else 0)]
    return table ^ np.uint8(SIGN if op.dtype == I8 else 0)


def _shift(table: Array) -> int:
    """The distance from code to result, where the table is steepest."""
    code = int(np.argmax(np.diff(table.astype(int))))
    return int(table[code]) - code


def method(op: ops.Lookup, source: DType, intrinsics: Intrinsics) -> str:
    """How a vector is looked up, best first."""
    table = _unsigned_table(op, source)
    shift = _shift(table)
    if (np.clip(np.arange(256) + shift, table[0], table[-1]) == table).all():
        return "saturating add"
    if find_line(table.tobytes()) is not None:
        return "fixed-point rescale"
    return "byte-shuffle table" if intrinsics.look_up else "table"


def emit_lookup(function: KernelFunction, op: ops.Lookup, codes: Value, source: DType) -> Value:
    intrinsics, codes = function.intrinsics, codes.bits_as(U8)
    is_wide = codes.lanes >= intrinsics.fewest_rescaled_codes
    how = method(op, source, intrinsics) if is_wide else "table"
    width = intrinsics.narrowest_bytes
    if how.endswith("table"):
        memory = function.memory(function.constant(op.table))
        if how == "table" or intrinsics.look_up is None:
            return joined([memory.load(code.to(I64), U8) for code in codes.parts(1)]).bits_as(
                op.dtype
            )
        padded = (
            codes
            if codes.lanes % width == 0
            else shuffle(
                [codes], [at % codes.lanes for at in range(-(-codes.lanes // width) * width)]
            )
        )
        return (
            joined([intrinsics.look_up(memory, part) for part in intrinsics.vectors_of(padded)])
            .part(0, codes.lanes)
            .bits_as(op.dtype)
        )
    table = _unsigned_table(op, source)
    codes = codes ^ SIGN if source == I8 else codes
    if how == "saturating add":
        shift = _shift(table)
        result, unclamped = _offset(codes, shift), np.clip(np.arange(256) + shift, 0, 255)
    else:
        line = find_line(table.tobytes())
        assert line is not None
        result, unclamped = rescaled(intrinsics, line, codes), results_of(line)
    result = result.at_least(int(table[0])) if unclamped[0] < table[0] else result
    result = result.at_most(int(table[-1])) if unclamped[-1] > table[-1] else result
    return (result ^ SIGN if op.dtype == I8 else result).bits_as(op.dtype)


def _offset(x: Value, amount: int) -> Value:
    return x.call("llvm.uadd.sat" if amount > 0 else "llvm.usub.sat", abs(amount)) if amount else x


def rescaled(intrinsics: Intrinsics, line: Line[Operand], codes: Value) -> Value:
    """From unsigned to unsigned codes."""
    if intrinsics.rescale and codes.lanes % intrinsics.narrowest_bytes == 0:
        return joined([intrinsics.rescale(line, part) for part in intrinsics.vectors_of(codes)])
    words = (codes.to(U16) << 8) | line.fraction
    products = words.to(U32) * words.like(line.multiplier).to(U32)
    return finish_line(line, (products >> 16).to(U16)).at_most(255).to(U8)


def finish_line(line: Line[Operand], products: Value) -> Value:
    for intrinsic, amount in (("llvm.uadd.sat", line.raised), ("llvm.usub.sat", line.lowered)):
        if isinstance(amount, Value) or amount:
            products = products.call(intrinsic, amount)
    return products >> line.shift
