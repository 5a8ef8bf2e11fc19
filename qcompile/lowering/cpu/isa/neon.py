"""NEON, which every 64-bit Arm processor has."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from qcompile.ir.types import F32, U8
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.llvm import BASELINES
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.isa.generic import GENERIC_X86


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


NEON = replace(
    GENERIC_X86,
    processor=BASELINES["aarch64"],
    intrinsics=Intrinsics(look_up=_look_up),
    pick_floats=_pick_floats,
    registers=32,
    floats=replace(GENERIC_X86.floats, rows=6, vectors=4),
)
