"""The multiply-accumulate instruction of each target, and the tile of registers that suits it.

Every one multiplies a 32-bit word of data, broadcast, by a vector of 32-bit words of weights.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from qcompile.ir.types import F32, I8, I16, I32, U8, DType
from qcompile.lowering.tir import Operand, Value, shuffle
from qcompile.targets import Target

WORD = 4


@dataclass(frozen=True)
class Microkernel:
    name: str
    data: DType
    weights: DType
    lanes: int
    rows: int
    vectors: int
    step: Callable[[Value, Value, Value], Value]  # sums, data, weights
    group: int = 0  # for clipped data: how many steps are added in 16 bits
    word: int = WORD  # the bytes of data that one step takes from each row

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def depth(self) -> int:
        """How many terms one step adds to each sum."""
        return self.word // self.data.itemsize

    @property
    def sums(self) -> DType:
        return F32 if self.data == F32 else I32


def _float_step(sums: Value, data: Value, weights: Value) -> Value:
    return data.call("llvm.fmuladd", weights, sums)


def _portable_step(sums: Value, data: Value, weights: Value) -> Value:
    products = data.to(I32) * weights.to(I32)
    even, odd = (shuffle([products], range(first, products.lanes, 2)) for first in (0, 1))
    return sums + (even + odd)


def _pmaddwd_step(sums: Value, data: Value, weights: Value) -> Value:
    return sums + data.call("llvm.x86.avx2.pmadd.wd", weights, dtype=I32, lanes=8)


def byte_pairs(data: Value, weights: Value) -> Value:
    """Saturates at 16 bits, so it is exact only for weights that are prepared for it."""
    return data.call("llvm.x86.avx2.pmadd.ub.sw", weights, dtype=I16, lanes=16)


def add_pairs(sums: Value, pairs: Value, factors: Operand = 1) -> Value:
    return _pmaddwd_step(sums, pairs, pairs.like(factors).spread(16))


def _pmaddubsw_step(sums: Value, data: Value, weights: Value) -> Value:
    return add_pairs(sums, byte_pairs(data, weights))


def _vnni_step(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call(f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}", data, weights, lanes=sums.lanes)


def _sdot_step(sums: Value, data: Value, weights: Value) -> Value:
    return sums.call("llvm.aarch64.neon.sdot", data, weights, lanes=4)


PAIRED = Microkernel("avx2 paired bytes", U8, I8, 8, 3, 2, _pmaddubsw_step)
BYTE_KERNELS = {
    "x86-avx2": PAIRED,
    "x86-avxvnni": Microkernel("avx-vnni", U8, I8, 8, 6, 2, _vnni_step),
    "x86-avx512vnni": Microkernel("avx-512 vnni", U8, I8, 16, 8, 2, _vnni_step),
    "arm-dotprod": Microkernel("arm dot product", I8, I8, 4, 6, 4, _sdot_step),
}


def clipped_kernel(group: int) -> Microkernel:
    return replace(PAIRED, name=f"avx2 clipped bytes in groups of {group}", group=group)


def wide_kernel(target: Target) -> Microkernel:
    """Exact for any 8-bit operands and zero points."""
    if target.has_avx2:
        return Microkernel("avx2 16-bit", I16, I16, 8, 6, 2, _pmaddwd_step)
    return Microkernel("portable 16-bit", I16, I16, 4, 4, 2, _portable_step)


def float_kernel(target: Target) -> Microkernel:
    vectors = 4 if target.is_arm else 2
    rows = 6 if target.has_avx2 or target.is_arm else 4
    return Microkernel("float", F32, F32, target.vector_bytes // WORD, rows, vectors, _float_step)
