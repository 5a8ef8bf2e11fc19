"""Schedules that turn squares of elements in registers."""

from __future__ import annotations

import math
from collections.abc import Callable

from qcompile.ir.arithmetic import Loop, ceil_divide, choose, minimum, remainder
from qcompile.ir.polynomial import Dim, coefficient, symbols_of
from qcompile.lowering.codegen.emitter import is_vectorizable
from qcompile.lowering.codegen.iteration import serially
from qcompile.lowering.codegen.values import Value, joined, shuffle
from qcompile.lowering.cpu.schedules.elements import elements
from qcompile.lowering.cpu.schedules.writer import CpuNestWriter, reduces, reduces_rows
from qcompile.lowering.loops.nests import stride
from qcompile.lowering.loops.scalar import Load, walk

_LANE_BYTES = 16
_MOST_STAGED_COLUMNS = 4096
# Lines this far apart share a set of the first-level cache, and a set holds at least so many.
_SET_PITCH, _SET_LINES = 4096, 8
# Rows this far apart share so few sets that they soon evict each other.
_CROWDED_PITCH, _CROWDED_TILES = 1024, 16


def transposed(vectors: list[Value]) -> list[Value]:
    """Transposes the square in each 16-byte lane. Every shuffle is one unpack instruction."""
    side, lanes = len(vectors), vectors[0].lanes
    half = side // 2
    picks = [
        [
            source + lane + start + at
            for lane in range(0, lanes, side)
            for at in range(half)
            for source in (0, lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        vectors = [
            shuffle([vectors[at], vectors[at + half]], each) for at in range(half) for each in picks
        ]
    return vectors


def _tile_shape(writer: CpuNestWriter, rows: Loop) -> tuple[int, int]:
    size = writer.result.dtype.itemsize
    side, wide = _LANE_BYTES // size, writer.emitter.function.intrinsics.vector_bytes // size
    loads = [x.offset for x in walk(writer.nest.value) if isinstance(x, Load)]
    for offset in (writer.nest.target, *loads):
        if isinstance(step := stride(offset, rows), int) and step:
            # A line that is evicted half written costs much more than one that is read again.
            pitch = _SET_PITCH if offset is writer.nest.target else _CROWDED_PITCH
            sets = _SET_PITCH // math.gcd(step * size, pitch)
            wide = max(min(wide, sets * _SET_LINES), side)
    return wide if not isinstance(rows.extent, int) or rows.extent >= wide else side, side


def _tiles_in_a_row(writer: CpuNestWriter, rows: Loop) -> Dim:
    """Crowded rows leave the cache at once, so each gets several whole lines before the next."""
    pitch = (stride(writer.nest.target, rows) or 1) * writer.result.dtype.itemsize
    return choose(-remainder(pitch, _CROWDED_PITCH), _CROWDED_TILES, 1)


def _never_fits(margins: list[Dim]) -> bool:
    return any(isinstance(margin, int) and margin < 0 for margin in margins)


def _write_tile(
    writer: CpuNestWriter,
    rows: Loop,
    row: Value,
    column: Value,
    prepare: Callable[[], None] | None = None,
) -> None:
    """Computes vectors along `rows`, and stores them along the innermost loop."""
    emitter, inner = writer.emitter, writer.nest.loops[-1]
    lanes, side = _tile_shape(writer, rows)
    vectors = []
    with emitter.at(rows, row, lanes):
        for at in range(side):
            with emitter.at(inner, column + at):
                if prepare is not None:
                    prepare()
                vectors.append(emitter.value(writer.nest.value).spread(lanes))
    for at, vector in enumerate(transposed(vectors)):
        for half, part in enumerate(vector.parts(side)):
            with emitter.at(rows, row + (half * side + at)), emitter.at(inner, column):
                writer.store(part)


def _may_turn(writer: CpuNestWriter) -> bool:
    nest = writer.nest
    if len(nest.loops) < 2 or nest.ordered or writer.result.dtype.itemsize > 4:
        return False
    if reduces_rows(nest.value, nest.loops[-1]):
        return False  # every tile would reduce its rows again
    return writer.writes_runs(nest.loops[-1]) and not reduces(nest.value, nest.loops[-1])


def transpose(writer: CpuNestWriter) -> str | None:
    """Reads along one loop and writes along another."""
    if not _may_turn(writer):
        return None
    *outer, inner = writer.nest.loops
    value = writer.nest.value
    rows = next(
        (
            x
            for x in reversed(outer)
            if x in value.symbols and is_vectorizable(value, x, (0, 1, -1))
        ),
        None,
    )
    if rows is None:
        return None
    lanes, side = _tile_shape(writer, rows)
    margins = [rows.extent - lanes, inner.extent - side]
    if _never_fits(margins):
        return None

    # The shorter way goes inside, so that its cache lines are finished before they are evicted.
    is_wide = isinstance(rows.extent, int) and (
        not isinstance(inner.extent, int) or inner.extent >= rows.extent
    )
    run = _tiles_in_a_row(writer, rows) if is_wide and rows.extent != lanes else 1

    def tiles() -> None:
        emitter, count = writer.emitter, ceil_divide(inner.extent, side)
        down, across = map(
            writer.new_loop, (ceil_divide(rows.extent, lanes), ceil_divide(count, run))
        )
        order = [across, down] if is_wide else [down, across]
        with writer.over([*(x for x in outer if x is not rows), *order], lanes * side * run):
            row, first = writer.block_start(down, lanes, rows), across.value * run
            steps = emitter.index(minimum(count - first, run)) if run != 1 else 1
            with emitter.code.loop(steps, writer.index(first * side), side) as column:
                _write_tile(writer, rows, row, column.at_most(emitter.index(inner.extent - side)))

    writer.where_it_fits(margins, tiles, lambda: elements(writer))
    return f"transpose {lanes} x {side} tiles" + f", up to {_CROWDED_TILES} in a row" * (run != 1)


def gather_columns(writer: CpuNestWriter) -> str | None:
    """Every row picks the same columns. With a band of rows turned, each pick is a whole vector."""
    if not _may_turn(writer):
        return None
    last_two = writer.nest.loops[-2:]
    return _gather_columns(writer, *last_two) or _gather_columns(writer, *last_two[::-1])


def _gather_columns(writer: CpuNestWriter, rows: Loop, picks: Loop) -> str | None:
    loads = [
        x
        for x in walk(writer.nest.value)
        if isinstance(x, Load) and stride(x.offset, rows) not in (0, 1)
    ]
    indices = [index for load, index in writer.indexed_loads() if loads == [load]]
    if (
        not indices
        or rows in indices[0].symbols
        or loads[0].dtype.itemsize != writer.result.dtype.itemsize
    ):
        return None
    load, index, emitter = loads[0], indices[0], writer.emitter
    first, size = load.offset - index.value, load.dtype.itemsize
    if coefficient(load.offset, index) != 1 or picks in symbols_of(first):
        return None
    lanes, side = _tile_shape(writer, rows)
    turns_back = picks is writer.nest.loops[-1]
    sizes = [rows.extent - lanes, picks.extent - side * turns_back, index.size - side]
    margins = [*sizes, _MOST_STAGED_COLUMNS - index.size, 4 * picks.extent - index.size]
    if _never_fits(margins):
        return None

    def bands() -> None:
        code, memory = emitter.code, emitter.function.memory(load.buffer)
        band = emitter.function.scratch(
            (index.size if isinstance(index.size, int) else _MOST_STAGED_COLUMNS) * lanes * size
        )
        down = writer.new_loop(ceil_divide(rows.extent, lanes))
        with writer.over([*writer.nest.loops[:-2], down], picks.extent * lanes):
            row, starts = writer.block_start(down, lanes, rows), []
            for at in range(lanes):
                with emitter.at(rows, row + at):
                    starts.append(writer.index(first * size))
            with code.loop(emitter.index(ceil_divide(index.size, side)), step=side) as step:
                column = step.at_most(emitter.index(index.size - side))
                parts = [memory.load(start + column * size, load.dtype, side) for start in starts]
                for at, vector in enumerate(
                    transposed([joined(parts[at::side]) for at in range(side)])
                ):
                    band.store((column + at) * (lanes * size), vector)

            def pick() -> None:
                emitter.provide(
                    load, band.load(writer.index(index.value * (lanes * size)), load.dtype, lanes)
                )

            if turns_back:
                with code.loop(emitter.index(ceil_divide(picks.extent, side)), step=side) as step:
                    _write_tile(
                        writer, rows, row, step.at_most(emitter.index(picks.extent - side)), pick
                    )
            else:
                with emitter.at(rows, row, lanes), serially(emitter, [picks]):
                    pick()
                    writer.copy(lanes)

    writer.where_it_fits(margins, bands, lambda: elements(writer))
    return f"column gather in bands of {lanes} rows"
