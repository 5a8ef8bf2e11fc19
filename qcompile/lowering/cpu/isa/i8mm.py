"""Arm's int8 matrix multiply: 2 x 8 bytes by 8 x 2."""

from __future__ import annotations

from dataclasses import replace

from qcompile.ir.types import I8
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.isa.dotprod import DOTPROD
from qcompile.lowering.cpu.isa.record import Microkernel


def _smmla(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call("llvm.aarch64.neon.smmla", data, weights, lanes=4)


_SMMLA = Microkernel("arm i8mm", I8, I8, 2, 2, 8, _smmla, rows=6, vectors=6, cost=0.16)

I8MM = replace(
    DOTPROD,
    name="arm-i8mm",
    processor=replace(DOTPROD.processor, features=(*DOTPROD.processor.features, "+i8mm")),
    bytes=(_SMMLA, *DOTPROD.bytes),
)
