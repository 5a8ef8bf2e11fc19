"""AVX2. Its costs were measured on Zen 3."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from qcompile.ir.types import F32, I8, I16, I32, I64, U8, U16
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.llvm import Processor
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import U32, Operand, Value, joined
from qcompile.lowering.cpu.isa.generic import GENERIC_X86
from qcompile.lowering.cpu.isa.record import ByteDot, BytePairs, InstructionSet, Microkernel
from qcompile.lowering.cpu.isa.x86_codes import rescale, round_to_bytes


def _pmaddwd(sums: Value, data: Value, weights: Value) -> Value:
    """This one and the next also take the vectors of AVX-512."""
    name = "avx2.pmadd.wd" if sums.lanes == 8 else "avx512.pmaddw.d.512"
    return sums + data.call(f"llvm.x86.{name}", weights, dtype=I32, lanes=sums.lanes)


def _pmaddubsw(data: Value, weights: Value) -> Value:
    name = "avx2.pmadd.ub.sw" if data.lanes == 32 else "avx512.pmaddubs.w.512"
    return data.call(f"llvm.x86.{name}", weights, dtype=I16, lanes=data.lanes // 2)


def _widen(sums: Value, pairs: Value, factors: Operand) -> Value:
    return _pmaddwd(sums, pairs, pairs.like(factors).spread(pairs.lanes))


def _byte_step(sums: Value, data: Value, weights: Value) -> Value:
    return _widen(sums, _pmaddubsw(data, weights), 1)


def _dot(largest: int) -> ByteDot:
    """As many steps as cannot overflow are added in 16 bits. A top bit takes a step of its own."""
    if largest > 127:
        return ByteDot(lambda sums, w, x: _byte_step(_byte_step(sums, w & 127, x), w & 128, x))
    return ByteDot(
        lambda pairs, w, x: (pairs.bits_as(I16) + _pmaddubsw(w, x)).bits_as(I32),
        128 // largest,
        lambda sums, pairs: _widen(sums, pairs.bits_as(I16), 1),
    )


def _pick_floats(table: Memory, words: Value) -> Value:
    places = words.bits_as(I32)
    low, high = (table.load(at, F32, 8).call("llvm.x86.avx2.permps", places) for at in (0, 32))
    return ((words << 28).bits_as(I32) < 0).select(high, low)


def _pick_bytes(table: Memory, codes: Value) -> Value:
    """It also takes the vectors of AVX-512."""
    name = "avx2.pshuf.b" if codes.lanes == 32 else "avx512.pshuf.b.512"
    return joined([table.load(0, U8, 16)] * (codes.lanes // 16)).call(f"llvm.x86.{name}", codes)


def _byte_sums(x: Value) -> Value:
    return x.call("llvm.x86.avx2.psad.bw", x.like(0).spread(32), dtype=I64, lanes=4)


def _sign_bits(x: Value) -> Value:
    return x.bits_as(I8).call("llvm.x86.avx2.pmovmskb", dtype=I32, lanes=1).bits_as(U32)


def _look_up(table: Memory, codes: Value) -> Value:
    """A shuffle looks up the low four bits, and gives zero where the top bit is set."""

    def row(number: int, picks: Value) -> Value:
        entries = table.load(16 * number, U8, 16)
        return joined([entries, entries]).call("llvm.x86.avx2.pshuf.b", picks)

    flipped = codes ^ 0x80
    rows = [row(number, codes) | row(number + 8, flipped) for number in range(8)]
    for bit in (4, 5, 6):
        is_set = (codes.bits_as(U16) << 7 - bit).bits_as(I8) < 0
        rows = [is_set.select(odd, even) for even, odd in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


BYTE_PAIRS = BytePairs(
    Microkernel("avx2", U8, I8, 1, 8, 4, _byte_step, rows=3, vectors=2),
    _pmaddubsw,
    _widen,
    _byte_sums,
    _sign_bits,
    paired_cost=0.66,
    unit_cost=26,
    finding_cost=60,
    adding_cost=14,
    # For Zen, LLVM puts the multiplies in pairs, which gains 5% there. Of the instructions that
    # Intel's processors lack, it would choose only those of SSE4a unasked.
    processor=Processor("x86_64", "znver3", ("-sse4a",)),
)
AVX2 = InstructionSet(
    "x86-avx2",
    Processor("x86_64", "x86-64-v3"),
    Intrinsics(
        32,
        32,
        has_fma=True,
        look_up=_look_up,
        rescale=rescale,
        round_to_bytes=partial(round_to_bytes, 8),
    ),
    floats=replace(GENERIC_X86.floats, n=8, rows=6),
    wide=Microkernel("avx2 16-bit", I16, I16, 1, 8, 2, _pmaddwd, rows=6, vectors=2),
    dot=_dot,
    pick_floats=_pick_floats,
    pick_bytes=_pick_bytes,
    byte_pairs=BYTE_PAIRS,
)
