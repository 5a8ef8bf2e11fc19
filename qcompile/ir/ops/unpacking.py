"""Numbers that lie in bit fields, as a checkpoint's codes and scales do."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qcompile.ir.graph import Op
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import I64, U8, Array, DType, TensorType, expect

_NUMBERS_TOGETHER = 1 << 18  # so that the arrays between stay in cache


class Bits(NamedTuple):
    """`width` bits of some neighbouring numbers of a block. They never cross a byte."""

    start: int  # in the block, in bits
    width: int
    steps: tuple[tuple[int, int], ...] = ()  # counts and strides in bits, outermost first
    low: int = 0  # the lowest bit that they give of each number
    first: int = 0  # the first number that they serve

    @property
    def places(self) -> Array:
        places = np.array([self.start], I64)
        for count, stride in self.steps:
            places = (places[:, None] + np.arange(count) * stride).ravel()
        return places


class Pick(NamedTuple):
    """The nth number of a row gets the bits `(row[places[n]] >> shifts[n] & masks[n]) << low`."""

    places: Array
    shifts: Array
    masks: Array
    low: int


@dataclass(frozen=True)
class Unpack(Op):
    """The first `count` numbers of each row of bytes. A row is a run of equal blocks.

    `origin` is added to a number's bits, which are then read as `dtype`.
    """

    block_bytes: int
    fields: tuple[Bits, ...]
    count: int
    dtype: DType = U8
    origin: int = 0

    @property
    def bits(self) -> int:
        return max(x.low + x.width for x in self.fields)

    @property
    def word(self) -> DType:
        """The unsigned type in which the bits are put together."""
        return np.dtype(f"u{self.dtype.itemsize}")

    @cached_property
    def picks(self) -> list[Pick]:
        each = max(x.first + len(x.places) for x in self.fields)
        block, within = divmod(np.arange(self.count), each)
        found = []
        for field in self.fields:
            places, masks = np.zeros(each, I64), np.zeros(each, U8)
            served = slice(field.first, field.first + len(field.places))
            places[served], masks[served] = field.places, (1 << field.width) - 1
            places = places[within] + 8 * self.block_bytes * block
            found.append(Pick(places >> 3, (places & 7).astype(U8), masks[within], field.low))
        return found

    @cached_property
    def row_bytes(self) -> int:
        """The fewest that hold every number."""
        return 1 + max(int(x.places.max(initial=-1)) for x in self.picks)

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        size = x.shape[-1] if x.rank else None
        fits = x.dtype == U8 and isinstance(size, int) and size >= self.row_bytes
        expect(fits, f"{x} does not hold {self.count} numbers in each row")
        return TensorType(self.dtype, (*x.shape[:-1], self.count))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return self.numbers(*operands)

    def numbers(self, stored: Array) -> Array:
        rows = stored.reshape(-1, stored.shape[-1])
        numbers = np.zeros((len(rows), self.count), self.word)
        together = max(_NUMBERS_TOGETHER // max(self.count, 1), 1)
        for first in range(0, len(rows), together):
            given, made = rows[first : first + together], numbers[first : first + together]
            for pick in self.picks:
                bits = given.take(pick.places, 1) >> pick.shifts & pick.masks
                made |= bits * self.word.type(1 << pick.low) if pick.low else bits
            if self.origin:
                made += np.array(self.origin).astype(self.word)
        return numbers.view(self.dtype).reshape(*stored.shape[:-1], self.count)
