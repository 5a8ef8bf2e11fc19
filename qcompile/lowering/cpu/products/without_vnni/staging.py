"""Makes rows of codes fit for long sums in 16 bits, within the limits from `clipping`.

The codes are centred, so that they are small. A code is an outlier if it does not fit a signed
byte, if it could saturate its step, or if its unit has too much energy. Outliers are clipped and
listed. Where there are too many, every code is split into two digits instead, which always fit.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np

from qcompile.ir.types import I8, I16, I32, I64, U8, U16
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import U32, Value, shuffle
from qcompile.lowering.cpu.isa.record import BytePairs
from qcompile.lowering.cpu.products.without_vnni.clipping import (
    CHUNK,
    LARGEST_PAIR,
    LEVELS,
    SPAN,
    UNIT_BYTES,
    WEIGHT_OFFSET,
)
from qcompile.lowering.products.instruction import WORD

# Scratch memory holds planes of all the rows' size. The first has the clipped codes, or the first
# two the digits. Then come the codes as they were, and three lists.
RAW, _STARTS, _WILD, _OUTLIERS, SCRATCH_PLANES = 2, 3, 4, 5, 6
DIGIT_BITS, DIGIT_LEVEL = 4, 1  # 16 terms of at most 15 by 128 fit 16 bits
_CHUNKS = range(0, SPAN, CHUNK)
_UNITS = SPAN // UNIT_BYTES
_WILD_BYTES, _OUTLIER_BYTES = 2 * CHUNK, 2 * WORD

Combine = Callable[[Value, Value], Value]


def _saturated(a: Value, b: Value) -> Value:
    return a.call("llvm.uadd.sat", b)


def _excess(a: Value, b: Value | int) -> Value:
    return a.call("llvm.usub.sat", b)


def _size(x: Value) -> Value:
    """Unsigned, so that the lowest integer has one too."""
    return (x < 0).select(0 - x, x).bits_as(U8 if x.dtype == I8 else U16)


def _by_units(combine: Combine, chunks: list[Value]) -> Value:
    """From the 16-bit lanes of each step of a span, to those of each unit."""

    def picked(vectors: list[Value], picks: list[int]) -> Value:
        return shuffle([x.bits_as(I32) for x in vectors], picks).bits_as(U16)

    even, odd = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    while len(chunks) > 1:
        pairs = (chunks[at : at + 2] for at in range(0, len(chunks), 2))
        chunks = [combine(picked(pair, even), picked(pair, odd)) for pair in pairs]
    return picked(chunks, [0, 4, 1, 5, 2, 6, 3, 7])


def _other_half(units: Value, level: int) -> Value:
    """For each unit, its twin in the other half of its run."""
    twins = [unit ^ 1 << level - 1 for unit in range(_UNITS)]
    return shuffle([units.bits_as(I32)], twins).bits_as(U16)


class Staging:
    """Places are offsets in the first plane."""

    def __init__(
        self, code: Code, pairs: BytePairs, memory: Memory, plane: Value, size: Value, centre: Value
    ) -> None:
        """The rows fill `size` bytes of each plane."""
        self._code, self._pairs, self._memory, self._plane = code, pairs, memory, plane
        self._spans, self._centre = (size + (SPAN - 1)) >> SPAN.bit_length() - 1, centre.to(U8)

    def _raw(self, place: Value, count: int = CHUNK) -> Value:
        return self._memory.load(self._plane * RAW + place, U8, count)

    def _pair_sums(self, codes: Value) -> Value:
        return self._pairs.multiply(self._code.constant(1, U8).spread(CHUNK), codes)

    def _any(self, flags: Value) -> Value:
        is_clear = flags.bits_as(U8).equals(0).select(self._code.constant(255, U8), 0)
        return ~self._pairs.sign_bits(is_clear).equals(0xFFFFFFFF)

    def centre_rows(self, limits: Memory, period: Value) -> tuple[Value, Value]:
        """Lists the wild spans: those with outliers. Gives their count, and the highest level."""
        code, memory, centre = self._code, self._memory, self._centre
        lowest, highest = _excess(centre, 128), _saturated(centre, centre.like(127))
        count, phase = Variable(code, code.constant(0)), Variable(code, code.constant(0))
        overs = [Variable(code, code.constant(0, U16).spread(2 * _UNITS)) for _ in range(1, LEVELS)]
        with code.loop(self._spans, step=SPAN) as span:
            raws = [self._raw(span + at) for at in _CHUNKS]
            chunks = [(raw - centre).bits_as(I8) for raw in raws]
            for at, chunk in zip(_CHUNKS, chunks, strict=True):
                memory.store(span + at, chunk)
            # The multiply takes 128 by 128 as negative, which only overstates it as unsigned.
            squares = [self._pairs.multiply(x, x.bits_as(I8)) for x in map(_size, chunks)]
            energies, first = _by_units(_saturated, squares), phase.get()
            own = [limits.load(first + level * CHUNK, U16, 2 * _UNITS) for level in range(LEVELS)]
            is_over = _excess(energies, own[0])
            for level, over in enumerate(overs, 1):
                energies = _saturated(energies, _other_half(energies, level))
                over.set(over.get() | _excess(energies, own[level]))
            following = first + LEVELS * CHUNK
            phase.set(following.equals(period).select(0, following))
            pair = reduce(Value.at_least, (_size(self._pair_sums(x)) for x in chunks))
            is_far = _excess(reduce(Value.at_least, raws), highest)
            is_far |= _excess(lowest, reduce(Value.at_most, raws))
            entry = self._plane * _WILD + count.get() * _WILD_BYTES
            memory.store(entry, is_over)
            memory.store(entry + CHUNK, span)
            is_wild = self._any(is_over | _excess(pair, LARGEST_PAIR) | is_far.bits_as(U16))
            count.set(count.get() + is_wild.to(I64))
        highest_level = code.constant(0)
        for level, over in enumerate(overs, 1):
            highest_level = self._any(over.get()).select(highest_level, level)
        return count.get(), highest_level

    def clip(self, wild_spans: Value, bound: Value) -> tuple[Value, Value]:
        """Lists the chunks that have outliers. Gives the number of those, and of outliers."""
        code, memory, centre = self._code, self._memory, self._centre
        chunks, count = Variable(code, code.constant(0)), Variable(code, code.constant(0))
        evens = code.vector(np.array([-1, 0] * (CHUNK // 2), I8))
        with code.loop(wild_spans, self._plane * _WILD, _WILD_BYTES) as wild:
            span = memory.load(wild + CHUNK, I64)
            with code.loop(code.opaque(len(_CHUNKS))) as number:
                place = span + number * CHUNK
                raw, overs = self._raw(place), memory.load(wild + number * (2 * WORD), I32, 2)
                wrapped = (raw - centre).bits_as(I8)
                is_far = (raw < centre) ^ (wrapped < 0)
                kept = is_far.select(wrapped.like(0), wrapped)
                is_loud = _size(self._pair_sums(kept)) > LARGEST_PAIR
                kept = is_loud.select((kept & evens).bits_as(I16), kept.bits_as(I16))
                low = kept.bits_as(I8).at_least(0 - bound.to(I8)).at_most(bound.to(I8))
                is_within = shuffle([overs], [0] * 4 + [1] * 4).bits_as(I16).equals(0)
                kept = is_within.select(kept, low.bits_as(I16)).bits_as(I8)
                memory.store(place, kept)
                is_changed = is_far | ~kept.equals(wrapped)
                mask = self._pairs.sign_bits(is_changed.select(code.constant(255, U8), 0))
                entry = self._plane * _OUTLIERS + chunks.get() * _OUTLIER_BYTES
                memory.store(entry, mask)
                memory.store(entry + WORD, place.to(I32))
                chunks.set(chunks.get() + (mask > 0).to(I64))
                count.set(count.get() + mask.call("llvm.ctpop").to(I64))
        return chunks.get(), count.get()

    def split(self) -> None:
        """Into a plane of high digits and one of low digits, each less the centre's."""
        centre, low = self._centre, (1 << DIGIT_BITS) - 1
        with self._code.loop(self._spans * len(_CHUNKS), step=CHUNK) as place:
            raw = self._raw(place)
            self._memory.store(place, (raw >> DIGIT_BITS) - (centre >> DIGIT_BITS))
            self._memory.store(place + self._plane, (raw & low) - (centre & low))

    def write_starts(self, planes: Value, level: Value) -> None:
        """A run's sums start from what cancels the weights' offset. They wrap around till then."""
        code, memory = self._code, self._memory
        joins = [(level >= at).select(code.constant(0xFFFF, U16), 0) for at in range(1, LEVELS)]
        with code.loop(planes) as plane, code.loop(self._spans, plane * self._plane, SPAN) as span:
            chunks = (memory.load(span + at, I8, CHUNK) for at in _CHUNKS)
            sums = _by_units(add, [self._pair_sums(chunk) for chunk in chunks])
            for at, mask in enumerate(joins, 1):
                sums += _other_half(sums, at) & mask
            memory.store(self.start_of(span), 0 - sums * WEIGHT_OFFSET)

    def start_of(self, place: Value) -> Value:
        """Where the start lies of the run at this place."""
        return self._plane * _STARTS + (place >> 2)

    def for_outliers(self, chunks: Value, body: Callable[[Value, Value], None]) -> None:
        """`body` takes the place of each, and what was clipped off it."""
        code, memory = self._code, self._memory
        with code.loop(chunks, self._plane * _OUTLIERS, _OUTLIER_BYTES) as entry:
            mask = Variable(code, memory.load(entry, U32).to(I64))
            first = memory.load(entry + WORD, I32).to(I64)
            with code.loop(mask.get().call("llvm.ctpop")):
                bits = mask.get()
                mask.set(bits & bits - 1)
                place = first + ((bits ^ bits - 1) >> 1).call("llvm.ctpop")
                whole = self._raw(place, 1).to(I64) - self._centre.to(I64)
                body(place, whole - memory.load(place, I8).to(I64))
