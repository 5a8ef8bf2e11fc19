"""Arm's dot product, from Armv8.2."""

from __future__ import annotations

from dataclasses import replace

from qcompile.ir.types import I8
from qcompile.lowering.codegen.llvm import Processor
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.isa.neon import NEON
from qcompile.lowering.cpu.isa.record import ByteDot, Microkernel


def _sdot(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call("llvm.aarch64.neon.sdot", weights, data, lanes=4)


def _dot(largest: int) -> ByteDot:
    """The instruction takes a weight's top bit for -128, so that bit has a step of its own."""

    def step(sums: Value, weights: Value, data: Value) -> Value:
        if largest > 127:
            sums -= _sdot(sums.like(0).spread(4), data, (weights & 128).bits_as(I8))
        return _sdot(sums, data, (weights & 127 if largest > 127 else weights).bits_as(I8))

    return ByteDot(step)


DOTPROD = replace(
    NEON,
    name="arm-dotprod",
    processor=Processor("aarch64", "generic", ("+v8.2a", "+neon", "+dotprod")),
    dot=_dot,
    bytes=(Microkernel("arm dot product", I8, I8, 1, 4, 4, _sdot, rows=6, vectors=4, cost=0.25),),
)
