"""Looks up vectors of 8-bit codes in a table."""

from __future__ import annotations

from functools import reduce

import numpy as np

from qcompile.ir import ops
from qcompile.ir.types import I8, I16, I64, U8, U16, Array, DType
from qcompile.lowering.fixed_point import Line, find_line
from qcompile.lowering.routine import Routine
from qcompile.lowering.tir import U32, Memory, Value, joined, shuffle
from qcompile.targets import Target

_SIGN = 0x80


def _unsigned_table(op: ops.Lookup, source: DType) -> Array:
    """Flipping the sign bit turns the order of signed codes into that of unsigned ones."""
    table = np.frombuffer(op.table, U8)[np.arange(256) ^ (_SIGN if source == I8 else 0)]
    return table ^ np.uint8(_SIGN if op.dtype == I8 else 0)


def _shift(table: Array) -> int:
    """The distance from code to result, where the table is steepest."""
    code = int(np.argmax(np.diff(table.astype(int))))
    return int(table[code]) - code


def method(op: ops.Lookup, source: DType, target: Target) -> str:
    """How a vector is looked up, best first."""
    table = _unsigned_table(op, source)
    shift = _shift(table)
    if (np.clip(np.arange(256) + shift, table[0], table[-1]) == table).all():
        return "saturating add"
    if find_line(table.tobytes()) is not None:
        return "fixed-point rescale"
    return (
        "byte-shuffle table"
        if (target.has_avx2 or target.is_arm) and not target.is_cuda
        else "table"
    )


def emit_lookup(routine: Routine, op: ops.Lookup, codes: Value, source: DType) -> Value:
    target, codes = routine.target, codes.bits_as(U8)
    how = method(op, source, target) if codes.lanes >= 4 or target.is_cuda else "table"
    if how.endswith("table"):
        memory = routine.memory(routine.constant(op.table))
        if how == "table":
            return joined([memory.load(code.to(I64), U8) for code in codes.parts(1)]).bits_as(
                op.dtype
            )
        width = target.vector_bytes
        padded = (
            codes
            if codes.lanes % width == 0
            else shuffle(
                [codes], [at % codes.lanes for at in range(-(-codes.lanes // width) * width)]
            )
        )
        look_up = _by_neon_table if target.is_arm else _by_avx2_shuffles
        return (
            joined([look_up(memory, part) for part in padded.parts(width)])
            .part(0, codes.lanes)
            .bits_as(op.dtype)
        )
    table = _unsigned_table(op, source)
    codes = codes ^ _SIGN if source == I8 else codes
    if how == "saturating add":
        shift = _shift(table)
        result, unclamped = _offset(codes, shift), np.clip(np.arange(256) + shift, 0, 255)
    else:
        line = find_line(table.tobytes())
        assert line is not None
        whole = target.has_avx2 and codes.lanes % 32 == 0
        result = (
            joined([_line_avx2(line, part) for part in codes.parts(32)])
            if whole
            else _line(line, codes)
        )
        unclamped = line.unclamped()
    result = result.at_least(int(table[0])) if unclamped[0] < table[0] else result
    result = result.at_most(int(table[-1])) if unclamped[-1] > table[-1] else result
    return (result ^ _SIGN if op.dtype == I8 else result).bits_as(op.dtype)


def _offset(x: Value, amount: int) -> Value:
    return x.call("llvm.uadd.sat" if amount > 0 else "llvm.usub.sat", abs(amount)) if amount else x


def _along_line(line: Line, words: Value) -> Value:
    products = ((words.to(U32) * line.multiplier) >> 16).to(U16)
    return _offset(products, line.offset) >> line.shift


def _line(line: Line, codes: Value) -> Value:
    return _along_line(line, (codes.to(U16) << 8) | line.fraction).at_most(255).to(U8)


def _line_avx2(line: Line, codes: Value) -> Value:
    """Nine instructions. Unpacking and packing both keep to 16-byte lanes, so neither crosses
    one.
    """
    fractions = codes.like(line.fraction).spread(32)
    halves = []
    for start in (0, 8):
        picks = [at for lane in (0, 16) for code in range(8) for at in (32, lane + start + code)]
        halves.append(
            _along_line(line, shuffle([codes, fractions], picks).bits_as(U16)).bits_as(I16)
        )
    return halves[0].call("llvm.x86.avx2.packuswb", halves[1], dtype=U8, lanes=32)


def _by_avx2_shuffles(table: Memory, codes: Value) -> Value:
    """A shuffle looks up the low four bits, and gives zero where the top bit is set."""

    def row(number: int, picks: Value) -> Value:
        entries = table.load(16 * number, U8, 16)
        return joined([entries, entries]).call("llvm.x86.avx2.pshuf.b", picks)

    flipped = codes ^ _SIGN
    rows = [row(number, codes) | row(number + 8, flipped) for number in range(8)]
    for bit in (4, 5, 6):
        is_set = (codes.bits_as(U16) << 7 - bit).bits_as(I8) < 0
        rows = [is_set.select(odd, even) for even, odd in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


def _by_neon_table(table: Memory, codes: Value) -> Value:
    """Each instruction looks up 64 entries, and gives zero for a code past them."""

    def quarter(start: int) -> Value:
        first, *rest = (table.load(start + at, U8, 16) for at in range(0, 64, 16))
        return first.call("llvm.aarch64.neon.tbl4", *rest, codes - start)

    return reduce(Value.__or__, map(quarter, range(0, 256, 64)))
