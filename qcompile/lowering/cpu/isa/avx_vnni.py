"""AVX-VNNI: AVX2 with an exact byte multiply."""

from __future__ import annotations

from dataclasses import replace

from qcompile.ir.types import I8, U8
from qcompile.lowering.codegen.llvm import Processor
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.isa.avx2 import AVX2
from qcompile.lowering.cpu.isa.record import ByteDot, Microkernel


def vpdpbusd(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call(f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}", data, weights, lanes=sums.lanes)


def vpdpwssd(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call(f"llvm.x86.avx512.vpdpwssd.{32 * sums.lanes}", data, weights, lanes=sums.lanes)


AVX_VNNI = replace(
    AVX2,
    name="x86-avxvnni",
    processor=Processor("x86_64", "x86-64-v3", ("+avxvnni",)),
    bytes=(Microkernel("avx-vnni", U8, I8, 1, 8, 4, vpdpbusd, rows=6, vectors=2, cost=0.25),),
    wide=replace(AVX2.wide, name="avx-vnni 16-bit", step=vpdpwssd, cost=0.5),
    dot=lambda _: ByteDot(vpdpbusd),
    byte_pairs=None,
)
