"""What every processor has. LLVM chooses the instructions."""

from __future__ import annotations

from qcompile.ir.types import F32, I16, I32, U16
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.llvm import BASELINES
from qcompile.lowering.codegen.values import Value, shuffle
from qcompile.lowering.cpu.isa.record import ByteDot, InstructionSet, Microkernel


def _float_step(sums: Value, data: Value, weights: Value) -> Value:
    return data.call("llvm.fmuladd", weights, sums)


def _wide_step(sums: Value, data: Value, weights: Value) -> Value:
    products = data.to(I32) * weights.to(I32)
    even, odd = (shuffle([products], range(first, products.lanes, 2)) for first in (0, 1))
    return sums + (even + odd)


def _dot(sums: Value, weights: Value, data: Value) -> Value:
    """The even bytes and then the odd ones, each widened where it lies."""
    unsigned, even = weights.bits_as(U16), (data.bits_as(U16) << 8).bits_as(I16) >> 8
    sums = _wide_step(sums, even, (unsigned & 255).bits_as(I16))
    return _wide_step(sums, data.bits_as(I16) >> 8, (unsigned >> 8).bits_as(I16))


def _widen_halves(bits: Value) -> Value:
    """Without an instruction for it, LLVM would call a function for each lane."""
    size = (bits & 0x7FFF).to(I32)
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), size.like(112 << 23))
    real = (size < 0x400).select((size.to(F32) * 2.0**-24).bits_as(I32), normal)
    return (real | (bits & 0x8000).to(I32) << 16).bits_as(F32)


GENERIC_X86 = InstructionSet(
    "generic",
    BASELINES["x86_64"],
    Intrinsics(),
    floats=Microkernel("float", F32, F32, 1, 4, 1, _float_step, rows=4, vectors=2),
    wide=Microkernel("portable 16-bit", I16, I16, 1, 4, 2, _wide_step, rows=4, vectors=2),
    dot=lambda _: ByteDot(_dot),
    widen_halves=_widen_halves,
)
