"""AVX-512 without VNNI, as Skylake has it: AVX2's byte multiply at twice the width."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from qcompile.ir.types import F32, I16, I32, U8, U16
from qcompile.lowering.codegen.llvm import Processor
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value, joined
from qcompile.lowering.cpu.isa.avx2 import AVX2, BYTE_PAIRS
from qcompile.lowering.cpu.isa.x86_codes import round_to_bytes


def _look_up(table: Memory, codes: Value) -> Value:
    """The table is read as 128 pairs of entries, for the even codes and then for the odd ones."""
    quarters = [table.load(at, I16, 32) for at in range(0, 256, 64)]

    def entries(words: Value) -> Value:
        """For the code in each word's low byte, and with any high byte."""
        low, high = (
            a.call("llvm.x86.avx512.vpermi2var.hi.512", (words >> 1).bits_as(I16), b)
            for a, b in (quarters[:2], quarters[2:])
        )
        return ((words << 8).bits_as(I16) < 0).select(high, low).bits_as(U16) >> (words << 3 & 8)

    words = joined([codes] * (64 // codes.lanes)).bits_as(U16)
    return (entries(words) & 255 | entries(words >> 8) << 8).bits_as(U8).part(0, codes.lanes)


def _pick_floats(table: Memory, words: Value) -> Value:
    return table.load(0, F32, 16).call("llvm.x86.avx512.permvar.sf.512", words.bits_as(I32))


AVX512 = replace(
    AVX2,
    name="x86-avx512",
    processor=Processor("x86_64", "x86-64-v4"),
    intrinsics=replace(
        AVX2.intrinsics,
        vector_bytes=64,
        epilogue_lanes=32,
        look_up=_look_up,
        round_to_bytes=partial(round_to_bytes, 16),
    ),
    floats=replace(AVX2.floats, n=16, rows=8),
    wide=replace(AVX2.wide, name="avx-512 16-bit", n=16, rows=8),
    byte_pairs=replace(
        BYTE_PAIRS, kernel=replace(BYTE_PAIRS.kernel, name="avx-512", n=16, rows=6), processor=None
    ),
    pick_floats=_pick_floats,
    registers=32,
    second_level_bytes=1 << 20,
)
