"""AVX-512 with VNNI. Its costs were measured on Zen 4."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from qcompile.ir.types import F32, I8, I16, I32, U8, U16
from qcompile.lowering.codegen.llvm import Processor
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value, joined
from qcompile.lowering.cpu.isa.avx_vnni import AVX_VNNI, vpdpbusd, vpdpwssd
from qcompile.lowering.cpu.isa.record import Microkernel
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


AVX512_VNNI = replace(
    AVX_VNNI,
    name="x86-avx512vnni",
    processor=Processor("x86_64", "x86-64-v4", ("+avx512vnni",)),
    intrinsics=replace(
        AVX_VNNI.intrinsics,
        vector_bytes=64,
        epilogue_lanes=32,
        look_up=_look_up,
        round_to_bytes=partial(round_to_bytes, 16),
    ),
    floats=replace(AVX_VNNI.floats, n=16, rows=8),
    wide=Microkernel("avx-512 16-bit", I16, I16, 1, 16, 2, vpdpwssd, rows=8, vectors=2, cost=0.3),
    bytes=(Microkernel("avx-512 vnni", U8, I8, 1, 16, 4, vpdpbusd, rows=8, vectors=2, cost=0.15),),
    pick_floats=_pick_floats,
    registers=32,
    second_level_bytes=1 << 20,
)
