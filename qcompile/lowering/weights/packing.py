"""Packs narrow weights at their own width, with their scales."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I32, U8, Array, DType, is_integer
from qcompile.lowering.weights.narrow import NarrowWeights

QUAD = 4  # the terms whose codes lie at the same place in the four bytes of a word
LARGEST_GROUP = 256
MOST_TERMS = 1 << 16  # past this, the sums of the pieces of a row could drift
_SMALLEST_GROUP = 8


@dataclass(frozen=True)
class Format:
    """A panel of columns is a run of groups: any scales, any zero points, and then the codes.

    Unsigned codes lie in planes of 8, 4, 2 or 1 bits, with a word for each column. Other numbers
    lie term by term.
    """

    bits: int
    group: int
    zero: float | None  # None where zero points differ, and so are stored
    number: DType = U8
    levels: tuple[float, ...] = ()  # what the codes pick, if they do not count
    is_scaled: bool = True

    def __str__(self) -> str:
        kind = f"{self.bits}-bit" if is_integer(self.number) else self.number.name
        return f"{kind} weights" + " from a table" * bool(self.levels)

    @property
    def planes(self) -> list[int]:
        """Their widths, from the lowest bits up."""
        return [n for n in (8, 4, 2, 1) if self.bits & n] if self.number == U8 else []

    @property
    def unit(self) -> int:
        """The fewest terms that fill whole words."""
        return max(32 // min(self.planes, default=8), _SMALLEST_GROUP)

    @property
    def header_words(self) -> int:
        """For each column."""
        return self.is_scaled + (self.zero is None)

    @property
    def group_words(self) -> int:
        return self.header_words + self.group * self.bits // 32

    def fields(self, quad: int) -> Iterator[tuple[int, int, int]]:
        """For each plane of a unit's quad: its word, its shift in each byte, and its width."""
        first = 0
        for width in self.planes:
            word, place = divmod(quad, 8 // width)
            yield first + word, place * width, width
            first += self.unit * width // 32


@dataclass(frozen=True)
class Packed:
    form: Format
    words: Array  # [panel, group, word, column]
    source: Array  # the codes as they were given
    shift: int  # what was taken off each of those

    @property
    def zeros(self) -> Array:
        if self.form.zero is None:
            return self.words[:, :, int(self.form.is_scaled)].view(F32)
        return np.array(self.form.zero, F32)

    def unpacked(self, words: Node) -> Node:
        """The source's codes, read from a node that holds the words."""
        form, (panels, groups, _, columns) = self.form, self.words.shape
        body = build.take_slice(words, 2, form.header_words, form.group_words - form.header_words)
        by_units = build.reshape(
            body,
            (panels, -(-groups * form.group // form.unit), form.unit * form.bits // 32, columns),
        )
        if form.planes:
            codes = build.math("add", _from_planes(form, by_units), self.shift)
        else:
            size = form.number.itemsize
            flat = build.reshape(body, (panels, groups * form.group * columns * size // 4, 1))
            codes = build.math(
                "shift_right", flat, build.constant(np.arange(0, 32, 8 * size, dtype=I32))
            )
            codes = build.math("add", codes, self.shift)
        bits = build.cast(codes, np.dtype(f"u{self.source.itemsize}"))
        by_terms = build.permute(
            build.reshape(bits, (panels, groups * form.group, columns)), (1, 0, 2)
        )
        matrix = build.reshape(by_terms, (groups * form.group, panels * columns))
        for axis, count in enumerate(self.source.shape):
            matrix = build.take_slice(matrix, axis, 0, count)
        return ops.Bitcast(self.source.dtype)(matrix)


def _from_planes(form: Format, words: Node) -> Node:
    """From [panel, unit, word, column] to [panel, unit, term, column]."""
    places = np.array([list(form.fields(term // QUAD)) for term in range(form.unit)])
    in_word, parts, low = 8 * (np.arange(form.unit) % QUAD), [], 0
    for plane, width in enumerate(form.planes):
        picked = build.gather(words, 2, [build.constant(places[:, plane, 0])])
        shifts = build.constant((places[:, plane, 1] + in_word).astype(I32)[:, None])
        field = build.math("and", build.math("shift_right", picked, shifts), 2**width - 1)
        parts.append(build.math("shift_left", field, low))
        low += width
    return reduce(partial(build.math, "or"), parts)


def code_bits(codes: Array) -> int:
    return max((int(codes.max()) - int(codes.min())).bit_length(), 1)


def _layout(
    terms: int, period: int, largest: int, smallest: int, widths: list[int]
) -> tuple[int, int] | None:
    """The narrowest bits, and their best group. Parameters change only between groups."""
    for bits in widths:
        unit = max(Format(bits, 0, 0).unit, smallest)
        if sizes := [n for n in range(largest, 0, -unit) if period % n == 0]:
            # Each group costs about as much as eight more terms.
            return bits, min(sizes, key=lambda n: -(-terms // n) * (n + _SMALLEST_GROUP))
    return None


def pack(
    weights: NarrowWeights,
    columns: int,
    *,
    widths: Container[int] = range(1, 9),
    largest: int = LARGEST_GROUP,
    smallest: int = 0,
    period: int = 0,
    signed_bytes: bool = True,
    is_scaled: bool = True,
) -> Packed | None:
    """Each group lies within `period` terms, as well as within the weights' own periods."""
    codes, (terms, count) = weights.codes, weights.codes.shape
    is_counted = is_integer(codes.dtype) and weights.levels is None
    least = code_bits(codes) if is_counted else 4 if codes.dtype == U8 else 8
    allowed = [n for n in range(least, 9) if n in widths and (is_counted or n == least)]
    layout = _layout(terms, math.gcd(period, weights.period), largest, smallest, allowed)
    if layout is None or terms > MOST_TERMS:
        return None
    (bits, group), number, shift = layout, codes.dtype, 0
    if is_counted and bits == 8 and signed_bytes:
        number, shift = I8, 128 * (codes.dtype == U8)
    elif is_counted:
        number, shift = U8, int(codes.min())
    scales, zeros = _parameters(weights, group, shift)
    form = Format(
        bits if number == U8 else 8 * number.itemsize,
        group,
        float(zeros[0, 0]) if (zeros == zeros[0, 0]).all() else None,
        number,
        () if weights.levels is None else tuple(weights.levels.tolist()),
        is_scaled,
    )
    panels, groups = -(-count // columns), len(scales)
    words = np.zeros((panels, groups, form.group_words, columns), I32)
    for at, values in enumerate([scales] * is_scaled + [zeros] * (form.zero is None)):
        filled = np.pad(values, ((0, 0), (0, panels * columns - count))).view(I32)
        words[:, :, at] = filled.reshape(groups, panels, columns).swapaxes(0, 1)
    # A few panels at a time, so that the arrays between stay in cache.
    together = max((1 << 18) // (terms * columns), 1)
    for first in range(0, panels, together):
        target = words[first : first + together, :, form.header_words :]
        given = codes.T[first * columns : (first + together) * columns].view(f"u{codes.itemsize}")
        rows = np.zeros((len(target) * columns, groups * group), given.dtype)
        rows[: len(given), :terms] = given - given.dtype.type(shift % 256)
        target[:] = _words(form, rows.reshape(-1, columns, groups, group)).reshape(target.shape)
    return Packed(form, words, codes, shift)


def _parameters(weights: NarrowWeights, group: int, shift: int) -> tuple[Array, Array]:
    """The scales and zero points, into which any bias goes."""
    scales, zeros, biases = (
        x.every(group, *weights.codes.shape) for x in (weights.scale, weights.zero, weights.bias)
    )
    if biases.any():  # beside such a bias, a scale this small is lost in rounding
        scales = np.where(np.abs(scales) < np.abs(biases) * 2.0**-40, biases * 2.0**-40, scales)
        zeros = zeros - np.divide(biases, scales, where=biases != 0, out=np.zeros_like(biases))
    return scales, zeros - np.float32(shift)


def _words(form: Format, codes: Array) -> Array:
    """From [panel, column, group, term]. The result has the order [panel, group, word, column]."""
    if not form.planes:
        return np.ascontiguousarray(codes.transpose(0, 2, 3, 1)).reshape(len(codes), -1).view(I32)
    quads = codes.view(np.uint32).reshape(*codes.shape[:2], -1, form.unit // QUAD)
    words = np.zeros((*quads.shape[:3], form.unit * form.bits // 32), np.uint32)
    for quad in range(form.unit // QUAD):
        low = 0
        for word, shift, width in form.fields(quad):
            words[..., word] |= (quads[..., quad] >> low & (2**width - 1) * 0x01010101) << shift
            low += width
    return words.view(I32).transpose(0, 2, 3, 1)
