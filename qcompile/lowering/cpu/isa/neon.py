"""NEON, which every 64-bit Arm processor has."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from qcompile.ir import ops
from qcompile.ir.types import F32, I16, I32, U8
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.llvm import BASELINES
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value, joined, shuffle
from qcompile.lowering.cpu.isa.generic import GENERIC_X86
from qcompile.lowering.cpu.isa.record import widen_by_instruction


def _look_up(table: Memory, codes: Value) -> Value:
    """Each instruction looks up 64 entries, and gives zero for a code past them."""

    def quarter(start: int) -> Value:
        first, *rest = (table.load(start + at, U8, 16) for at in range(0, 64, 16))
        return first.call("llvm.aarch64.neon.tbl4", *rest, codes - start)

    return reduce(Value.__or__, map(quarter, range(0, 256, 64)))


def _pick_floats(table: Memory, words: Value) -> Value:
    first, *rest = (table.load(at, U8, 16) for at in range(0, 64, 16))
    places = ((words & 15) * 0x04040404 + 0x03020100).bits_as(U8)
    return first.call("llvm.aarch64.neon.tbl4", *rest, places).bits_as(F32)


def _pick_bytes(table: Memory, codes: Value) -> Value:
    return table.load(0, U8, 16).call("llvm.aarch64.neon.tbl1", codes)


def _broadcast(word: Value, lanes: int) -> Value:
    """Multiplies can name a lane. The fence keeps LLVM from loading with a broadcast instead,
    which takes a turn of the vector unit."""
    real = word.bits_as(F32)
    held = joined([real, *[real.like(0.0)] * (lanes - 1)]).unfused()
    return shuffle([held.bits_as(word.dtype)], [0] * lanes)


def _wide_step(sums: Value, data: Value, weights: Value) -> Value:
    for first in (0, 1):
        a, b = (shuffle([x], range(first, x.lanes, 2)) for x in (weights, data))
        sums += a.call("llvm.aarch64.neon.smull", b, dtype=I32, lanes=4)
    return sums


def _round_to_bytes(op: ops.Quantize, steps: Value, zero: int, never_nan: bool) -> Value:
    """The conversion rounds to even, and it and both narrowings saturate."""
    if not never_nan:
        steps = steps.equals(steps).select(steps, float(op.nan_code - zero))
    narrow = "sqxtun" if op.dtype == U8 else "sqxtn"
    words = [x.call("llvm.aarch64.neon.fcvtns", dtype=I32) for x in steps.parts(4)]
    halves = joined([x.call("llvm.aarch64.neon.sqxtn", dtype=I16) for x in words])
    halves = joined([halves, halves.part(0, 4)]) if halves.lanes % 8 else halves
    halves = halves.call("llvm.sadd.sat", zero) if zero else halves
    parts = [x.call(f"llvm.aarch64.neon.{narrow}", dtype=op.dtype) for x in halves.parts(8)]
    return joined(parts).part(0, steps.lanes).at_least(op.low).at_most(op.high)


NEON = replace(
    GENERIC_X86,
    processor=BASELINES["aarch64"],
    intrinsics=Intrinsics(has_fma=True, look_up=_look_up, round_to_bytes=_round_to_bytes),
    wide=replace(GENERIC_X86.wide, name="neon 16-bit", step=_wide_step, vectors=4, cost=0.6),
    broadcast=_broadcast,
    pick_floats=_pick_floats,
    pick_bytes=_pick_bytes,
    widen_halves=widen_by_instruction,
    registers=32,
    floats=replace(GENERIC_X86.floats, rows=6, vectors=4),
)
