"""Puts each bit of a matrix's weights where its layout says, and reads it back."""

from __future__ import annotations

from concurrent.futures import Executor, ThreadPoolExecutor
from functools import lru_cache, partial, reduce

import numpy as np

from qcompile.host.processor import usable_cpus
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import I32, I64, U8, Array, TensorType
from qcompile.lowering.weights.layout import QUAD, Layout, Order, Plane
from qcompile.lowering.weights.narrow import NarrowWeights

_NUMBERS_TOGETHER = 1 << 18  # so that the arrays between stay in cache
_MOST_THREADS = 4  # NumPy holds Python's lock between its calls, so more would only wait


def pack(weights: NarrowWeights, layout: Layout) -> Array:
    """[panel, word]"""
    packed = np.zeros((-(-weights.columns // layout.columns), layout.panel_bytes), U8)
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as pool:
        for part in range(len(weights.parts)):
            _pack_part(weights, layout, part, packed, pool)
    return packed.view(I32)


def _pack_part(
    weights: NarrowWeights, layout: Layout, part: int, packed: Array, pool: Executor
) -> None:
    word = np.dtype(f"u{weights.parts[part].itemsize}")
    origin = word.type(layout.origin(part) % 256)
    # The four codes of a quad move as one word.
    run = QUAD if part == 0 and layout.order is Order.QUADS else 1
    length, moves = _moves_of(layout, part, run, run * word.itemsize)
    together = max(_NUMBERS_TOGETHER // (length * layout.columns), 1)

    def pack_panels(first: int) -> None:
        target = packed[first : first + together].view(f"u{run * word.itemsize}")
        start, stop = first * layout.columns, (first + together) * layout.columns
        given = weights.rows(part, start, stop).view(word)
        filled = np.zeros((len(target) * layout.columns, length), word)
        np.subtract(given, origin, out=filled[: len(given), : given.shape[1]])
        source = filled.view(target.dtype).reshape(len(target), -1)
        for plane, picks, places in moves:
            elements = _merged([source.take(each, 1) for each in picks], plane, run)
            for row, values in zip(target, elements, strict=True):
                row[places] = values

    firsts = range(0, len(packed), together)
    list(pool.map(pack_panels, firsts) if len(firsts) > 1 else map(pack_panels, firsts))


@lru_cache(32)  # the layers of a model have few layouts
def _moves_of(
    layout: Layout, part: int, run: int, size: int
) -> tuple[int, list[tuple[Plane, Array, Array | slice]]]:
    """The numbers of a column, with their padding, and how each plane moves."""
    planes = list(layout.planes(part))
    length = max(len(plane.along) for plane in planes)
    return length, [(plane, *_moves(plane, length, run, size)) for plane in planes]


def _merged(numbers: list[Array], plane: Plane, run: int) -> Array:
    """The plane's bits of each, side by side."""
    if plane.width >= 8:
        return numbers[0]
    mask = (2**plane.width - 1) * (0x01010101 if run == QUAD else 1)
    bits = ((x >> plane.low & mask) << at * plane.width for at, x in enumerate(numbers))
    return reduce(np.bitwise_or, bits)


def _moves(plane: Plane, length: int, run: int, size: int) -> tuple[Array, Array | slice]:
    """Which numbers of a panel share each element of `size` bytes, and where that element lies."""
    along = plane.along[::run]
    positions = (plane.across[:, None] + along).ravel()
    numbers = (
        np.arange(len(plane.across))[:, None] * (length // run) + np.arange(len(along))
    ).ravel()
    order = np.argsort(positions, kind="stable")
    places = positions[order] // (8 * size)
    sharing = int(np.searchsorted(places, places[0], "right"))
    picks = np.ascontiguousarray(numbers[order].reshape(-1, sharing).T)
    if places[-1] - places[0] + 1 == picks.shape[1]:
        return picks, slice(places[0], places[-1] + 1)
    return picks, places[::sharing].copy()


def _read(packed: Node, plane: Plane, count: int) -> Node:
    """[panel, column, number]. Neighbours that share a word read it once, and so make a vector."""
    run = next(n for n in (32, 16, 8, 4, 1) if _share_words(plane.along, n))
    across = build.constant(plane.across.astype(I32).reshape(-1, 1, 1))
    along = plane.along.astype(I32).reshape(1, -1, run)
    first = build.math("add", across, build.constant(along[..., :1]))
    words = build.gather(packed, 1, [build.cast(build.math("shift_right", first, 5), I64)])
    if plane.width < 32:
        shifts = build.cast(build.constant((along & 31).astype(U8)), I32)
        if (plane.across & 31).any():
            shifts = build.math("and", build.math("add", across, shifts), 31)
        words = build.math("shift_right", words, shifts)
        words = build.math("shift_left", build.math("and", words, 2**plane.width - 1), plane.low)
    numbers = build.reshape(words, (*words.shape[:2], along.size))
    return build.take_slice(numbers, 2, 0, count)


def _share_words(along: Array, run: int) -> bool:
    return len(along) % run == 0 and not np.ptp(along.reshape(-1, run) >> 5, 1).any()


def unpacked(words: Array, layout: Layout, part: int, wanted: TensorType) -> Node:
    """A part as it was given, computed from the packed words wherever it is read."""
    packed, (columns, count) = build.constant(words), wanted.shape
    assert isinstance(count, int)
    planes = [_read(packed, plane, count) for plane in layout.planes(part)]
    numbers = build.math("add", reduce(partial(build.math, "or"), planes), layout.origin(part))
    if wanted.dtype.itemsize < I32.itemsize:
        numbers = build.cast(numbers, np.dtype(f"u{wanted.dtype.itemsize}"))
    rows = build.reshape(numbers, (len(words) * layout.columns, count))
    return ops.Bitcast(wanted.dtype)(build.take_slice(rows, 0, 0, columns))
