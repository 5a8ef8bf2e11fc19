"""AVX-512 with VNNI and with byte permutes, from Ice Lake and Zen 4."""

from __future__ import annotations

from dataclasses import replace

from qcompile.ir.types import I8, U8
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value, joined
from qcompile.lowering.cpu.isa.avx512_vnni import AVX512_VNNI


def _look_up(table: Memory, codes: Value) -> Value:
    """Each instruction looks up the low seven bits."""
    quarters = [table.load(at, U8, 64) for at in range(0, 256, 64)]
    picks = joined([codes] * (64 // codes.lanes))
    low, high = (
        a.call("llvm.x86.avx512.vpermi2var.qi.512", picks, b)
        for a, b in (quarters[:2], quarters[2:])
    )
    return (picks.bits_as(I8) < 0).select(high, low).part(0, codes.lanes)


AVX512_VBMI = replace(
    AVX512_VNNI,
    name="x86-avx512vbmi",
    processor=replace(AVX512_VNNI.processor, features=("+avx512vnni", "+avx512vbmi")),
    intrinsics=replace(AVX512_VNNI.intrinsics, look_up=_look_up),
)
