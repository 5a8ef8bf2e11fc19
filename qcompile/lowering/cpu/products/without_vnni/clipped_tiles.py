"""Multiplies staged rows by a block of weights, in one routine that all of a model's layers call.

The multiply takes the weights as its unsigned bytes, so that the data can be centred on zero. Sums
stay in 16 bits for a whole run of steps. The quieter the data, the longer the runs.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

from qcompile.ir.types import I8, I16, I32, U8
from qcompile.lowering.codegen.llvm import LlvmCode
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import U32, Index, Value, unsigned_divided
from qcompile.lowering.cpu.isa.record import BytePairs
from qcompile.lowering.cpu.products.tile_loop import in_groups
from qcompile.lowering.cpu.products.without_vnni.clipping import (
    LEVELS,
    UNIT_BYTES,
    UNIT_STEPS,
    WEIGHT_OFFSET,
)
from qcompile.lowering.cpu.products.without_vnni.staging import DIGIT_BITS, DIGIT_LEVEL, Staging
from qcompile.lowering.planning.kernel import Routine
from qcompile.lowering.products.instruction import WORD

ONE_ROW_PANELS = 4  # that are read side by side, since one stream leaves memory idle
_Number = TypeVar("_Number", covariant=True)


class Arguments(NamedTuple, Generic[_Number]):
    """Addresses, and sizes in bytes."""

    staged: _Number
    plane: _Number
    pitch: _Number
    rows: _Number
    centre: _Number
    limits: _Number
    period: _Number
    bound: _Number
    weights: _Number
    totals: _Number
    units: _Number
    panels: _Number
    sums: _Number
    sums_pitch: _Number
    # The weights this far on are prefetched, in shares, by the first 2^shift tiles of the block.
    ahead: _Number
    first_tile: _Number
    fetching_shift: _Number


@cache
def routine(pairs: BytePairs, tile_rows: int) -> Routine:
    code = LlvmCode()
    given = Arguments(*(code.integer_parameter() for _ in Arguments._fields))
    _Tiles(code, pairs, given).write(tile_rows)
    return Routine(f"qcompile_clipped_bytes_{tile_rows}", code.function(), pairs.processor)


class _Tiles:
    def __init__(self, code: LlvmCode, pairs: BytePairs, given: Arguments[Value]) -> None:
        self._code, self._pairs, self._kernel, self._given = code, pairs, pairs.kernel, given
        self._staged, self._weights, self._totals, self._sums = map(
            code.memory_at, (given.staged, given.weights, given.totals, given.sums)
        )
        self._staging = Staging(
            code, pairs, self._staged, given.plane, given.rows * given.pitch, given.centre
        )
        self._vector_bytes = self._kernel.n * WORD
        self._step_bytes = self._kernel.columns * WORD
        self._panel_bytes = given.units * (UNIT_STEPS * self._step_bytes)

    def write(self, tile_rows: int) -> None:
        code, given, pairs, staging = self._code, self._given, self._pairs, self._staging
        wild_spans, level = staging.centre_rows(code.memory_at(given.limits), given.period)
        chunks, count = staging.clip(wild_spans, given.bound)
        second_pass = given.rows * given.panels * given.units * pairs.unit_cost
        is_dense = count * (given.panels * pairs.adding_cost + pairs.finding_cost) > second_pass
        with code.when(is_dense):
            staging.split()
        planes, level = is_dense.select(2, 1), is_dense.select(DIGIT_LEVEL, level)
        level = level.at_most(((given.units ^ given.units - 1) >> 1).call("llvm.ctpop"))
        staging.write_starts(planes, level)
        for each in range(LEVELS):
            with code.when(level.equals(each)):
                self._panels(tile_rows, planes, 1 << each)
        staging.for_outliers(is_dense.select(0, chunks), self._add_outlier)

    def _panels(self, tile_rows: int, planes: Value, length: int) -> None:
        """In runs of `length` units, which divides their number."""
        code, rows, panels = self._code, self._given.rows, self._given.panels

        def tile(number: Index, row: Index, height: int, panel: Value, count: int = 1) -> None:
            self._tile(panel, count, number, code.value(row), height, planes, length)

        if tile_rows == 1:
            in_groups(code, panels, ONE_ROW_PANELS, partial(tile, 0, 0, 1))
            return
        tiles = unsigned_divided(rows + (tile_rows - 2), tile_rows)
        with code.loop(panels) as panel:
            with code.loop(tiles) as number:
                tile(number, number * tile_rows, tile_rows, panel)
            with code.when(tiles * tile_rows < rows):
                tile(tiles, rows - 1, 1, panel)

    def _vectors(self, offset: Value) -> list[Value]:
        size = self._vector_bytes
        return [
            self._weights.load(offset + at, U8, size) for at in range(0, self._step_bytes, size)
        ]

    def _word(self, offset: Value) -> Value:
        return self._staged.load(offset, I32).spread(self._kernel.n)

    def _place(self, row: Value, panel: Value, vector: int) -> Value:
        return row * self._given.sums_pitch + panel * self._step_bytes + vector * self._vector_bytes

    def _tile(
        self,
        panel: Value,
        panels: int,
        number: Index,
        row: Value,
        rows: int,
        planes: Value,
        length: int,
    ) -> None:
        code, given, pairs, lanes = self._code, self._given, self._pairs, self._kernel.n
        offsets = range(0, panels * self._step_bytes, self._vector_bytes)
        zero = code.constant(0, I32).spread(lanes)
        tile = [[Variable(code, zero) for _ in offsets] for _ in range(rows)]
        first, shift, one = panel * self._panel_bytes, given.fetching_shift, code.constant(1)
        share = (given.first_tile + number).at_most((one << shift) - 1)
        fetched = first + given.ahead + share * (self._panel_bytes >> shift)
        unit_size = UNIT_STEPS * self._step_bytes
        fetch_size = code.constant(unit_size) >> shift
        with code.loop(planes) as plane:
            # Seen to be evenly spaced, the rows would share one register, and be loaded early.
            top = plane * given.plane + row * given.pitch
            starts = [(top + at * given.pitch).hidden() for at in range(rows)]
            for total in (x for line in tile for x in line):
                total.set(total.get() << DIGIT_BITS)
            firsts = list(map(self._staging.start_of, starts))
            with code.loop(unsigned_divided(given.units, length), step=length) as begin:
                words = (self._word(at + begin * WORD).bits_as(I16) for at in firsts)
                sums = [[word for _ in offsets] for word in words]
                for unit in (begin + at for at in range(length)):
                    if panels == 1:
                        self._weights.prefetch(fetched + unit * fetch_size, level=2)
                    places = [start + unit * UNIT_BYTES for start in starts]
                    self._add_unit(sums, places, first + unit * unit_size)
                for wide, narrow in zip(tile, sums, strict=True):
                    for total, value in zip(wide, narrow, strict=True):
                        total.set(pairs.widen(total.get(), value, 1))
        for vector, offset in enumerate(offsets):
            weight = self._totals.load(panel * self._step_bytes + offset, I32, lanes)
            centred = weight * given.centre.to(I32)
            for at, line in enumerate(tile):
                self._sums.store(self._place(row + at, panel, vector), line[vector].get() + centred)

    def _add_unit(self, sums: list[list[Value]], places: list[Value], weights: Value) -> None:
        panels = range(len(sums[0]) // self._kernel.vectors)
        firsts = [weights + self._panel_bytes * at for at in panels]
        for step in range(UNIT_STEPS):
            vectors = [x for at in firsts for x in self._vectors(at + step * self._step_bytes)]
            for line, place in zip(sums, places, strict=True):
                data = self._word(place + step * WORD).bits_as(I8)
                for at, vector in enumerate(vectors):
                    total = line[at] + self._pairs.multiply(vector, data)
                    # LLVM would otherwise regroup the sum, and run out of registers.
                    line[at] = total.hidden()

    def _add_outlier(self, place: Value, excess: Value) -> None:
        code, given, pairs, lanes = self._code, self._given, self._pairs, self._kernel.n
        row = (place.to(U32) / given.pitch.to(U32)).to(place.dtype)
        term = place - row * given.pitch
        picker = (code.constant(1) << (term & 3) * 8).to(I32).spread(lanes).bits_as(I8)
        factor, offset = excess.to(I16), (excess * -WEIGHT_OFFSET).to(I32)
        with code.loop(given.panels) as panel:
            vectors = self._vectors(panel * self._panel_bytes + (term >> 2) * self._step_bytes)
            for vector, weights in enumerate(vectors):
                at = self._place(row, panel, vector)
                sums = self._sums.load(at, I32, lanes) + offset
                self._sums.store(at, pairs.widen(sums, pairs.multiply(weights, picker), factor))
