"""Arm's dot product, from Armv8.2."""

from __future__ import annotations

from dataclasses import replace

from qcompile.ir.types import I8
from qcompile.lowering.codegen.llvm import Processor
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.isa.neon import NEON
from qcompile.lowering.cpu.isa.record import Microkernel


def _sdot(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call("llvm.aarch64.neon.sdot", data, weights, lanes=4)


DOTPROD = replace(
    NEON,
    name="arm-dotprod",
    processor=Processor("aarch64", "generic", ("+v8.2a", "+neon", "+dotprod")),
    bytes=(Microkernel("arm dot product", I8, I8, 1, 4, 4, _sdot, rows=6, vectors=4, cost=0.25),),
)
