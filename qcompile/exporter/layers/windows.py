"""Pooling and linear resizing of [N, H, W, C] images and [N, D, H, W, C] volumes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

from qcompile.exporter.layers.products import zero_padded
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, maximum
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import I64

_FEWEST_SHARED = 16  # windows that read each pixel


def within(windows: Node) -> range:
    """Windows have the axes batch, row, row in the window, column, and so on, then channel."""
    return range(2, windows.rank - 1, 2)


def product_of(factors: Sequence[Node]) -> Node:
    return reduce(partial(build.math, "mul"), factors)


@dataclass(frozen=True)
class Windows:
    """Each field has an entry for each spatial axis."""

    counts: Sequence[Dim]
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Dim]

    def after(self, pixels: Node) -> list[Dim]:
        """As far as the last window reaches, which rounding up may take past the padding."""
        reaches = (
            (self.counts[at] - 1) * self.strides[at]
            + (self.kernel[at] - 1) * self.dilations[at]
            + 1
            for at in range(len(self.counts))
        )
        return [
            maximum(reach - self.before[at] - pixels.shape[at + 1], 0)
            for at, reach in enumerate(reaches)
        ]

    def _within(self, pixels: Node) -> Windows:
        """Without the taps that lie past the image in every window."""
        reaches = map(ceil_divide, map(add, pixels.shape[1:-1], self.before), self.dilations)
        kernel = [
            min(size, max(reach, 1)) if isinstance(reach, int) else size
            for size, reach in zip(self.kernel, reaches, strict=True)
        ]
        return replace(self, kernel=kernel)

    def _along(self, at: int, padded: Node) -> Node:
        return build.windows(
            padded, at + 1, self.counts[at], self.kernel[at], self.strides[at], self.dilations[at]
        )

    def _of(self, padded: Node) -> Node:
        for at in reversed(range(len(self.counts))):
            padded = self._along(at, padded)
        return padded

    def _with_losers(self, at: int, pixels: Node, loser: float, after: Sequence[Dim]) -> Node:
        """Padding that never wins."""
        if (widths := (self.before[at], after[at])) == (0, 0):
            return pixels
        # A dense window that reaches the padding holds the edge too, so repeating that is harmless.
        if set(self.dilations) == {1}:
            return ops.Pad(at + 1, *widths, "edge")(pixels)
        return build.pad_with(pixels, at + 1, *widths, build.scalar(loser, pixels.dtype))

    def for_choosing(self, pixels: Node, loser: float) -> Node:
        after = self.after(pixels)
        for at in range(len(self.counts)):
            pixels = self._with_losers(at, pixels, loser, after)
        return self._of(pixels)

    def largest(self, pixels: Node) -> Node:
        """Windows that overlap much take one axis at a time, and so share their rows' maxima."""
        loser, after = identity("max", pixels.dtype), self.after(pixels)
        if math.prod(self.kernel) < _FEWEST_SHARED * math.prod(self.strides):
            windows = self.for_choosing(pixels, loser)
            return build.reduce("max", windows, within(windows))
        for at in reversed(range(len(self.counts))):
            windows = self._along(at, self._with_losers(at, pixels, loser, after))
            pixels = build.reduce("max", windows, [at + 2])
        return pixels

    def for_adding(self, pixels: Node) -> Node:
        inside = self._within(pixels)
        return inside._of(zero_padded(pixels, self.before, inside.after(pixels)))

    def averages(
        self, pixels: Node, before: Sequence[Dim], after: Sequence[Dim], divisor: int | None = None
    ) -> Node:
        """`before` and `after` are as much of the padding as counts."""
        terms = self.for_adding(pixels)
        sums = build.reduce("add", terms, within(terms))
        counts = []
        for at, length in enumerate(self.counts):
            start = build.math("mul", build.iota(length, 1 + 2 * at, sums.rank), self.strides[at])
            # How many of the window's taps lie below each end of what counts.
            below = []
            for end in (
                self.before[at] - before[at],
                self.before[at] + pixels.shape[at + 1] + after[at],
            ):
                distance = build.math("sub", end + self.dilations[at] - 1, start)
                taps = build.math("floor_div", distance, self.dilations[at])
                below.append(build.math("min", build.math("max", taps, 0), self.kernel[at]))
            counts.append(build.math("sub", below[1], below[0]))
        count = build.scalar(divisor, I64) if divisor else product_of(counts)
        return build.math("average", sums, build.cast(count, sums.dtype))


def interpolated(x: Node, axis: int, places: Node) -> Node:
    """`places` are real coordinates along the axis, none of them negative."""
    size = x.shape[axis]
    low = build.math("min", build.cast(places, I64), size - 1)
    high = build.math("min", build.math("add", low, 1), size - 1)
    share = build.math("min", build.math("sub", places, build.cast(low, places.dtype)), 1)
    ends = (
        build.gather(x, axis, [build.checked(precomputed(at), size, wrap=False)])
        for at in (low, high)
    )
    return build.math(
        "lerp", *ends, build.along(precomputed(build.cast(share, x.dtype)), axis, x.rank)
    )
