"""Attention for many rows, a block of keys at a time.

Vectors run across the rows, so a softmax needs no sums across lanes, and keys and values are only
ever broadcast. Each row keeps a running top score, and its sums so far in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from qcompile.ir.arithmetic import ceil_divide, maximum, minimum
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, F64, I64
from qcompile.lowering.attention.heads import shift_for
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import Index, Value, joined, unsigned_divided
from qcompile.lowering.cpu.attention.operands import (
    FLOAT,
    Operands,
    larger,
    power,
)
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.cpu.pieces import ENOUGH_STEPS, piece_count
from qcompile.lowering.cpu.schedules.transposes import transposed
from qcompile.lowering.planning.kernel import Launch

BLOCK = 128  # keys
SIDE = 4  # the keys, or the columns of values, in a tile of registers
_LONE_SIDE = 8  # the same beside a single vector, for enough sums to hide a multiply's latency
_MOST_TILES = 8  # that share a staged block
_TERMS_PER_PIECE = 1 << 14


def columns_of(pieces: list[Value]) -> list[Value]:
    """Transposes rows of `SIDE` floats."""
    return transposed([joined(pieces[at::SIDE]) for at in range(SIDE)])


def _most_vectors(x: Operands, isa: InstructionSet) -> int:
    return max(isa.floats.rows * isa.floats.columns // (SIDE * x.lanes), 1)


def band_count(x: Operands, isa: InstructionSet) -> Dim:
    """For one group of heads. The rows of a band share each block of keys that is staged."""
    tiles = ceil_divide(x.vectors_of_rows, _most_vectors(x, isa))
    wanted = ceil_divide(ENOUGH_STEPS, maximum(x.batch.extent * x.group.extent, 1))
    return maximum(ceil_divide(tiles, _MOST_TILES), minimum(tiles, wanted))


class Sight(NamedTuple):
    """What one tile sees of one block of keys."""

    tile: Value
    block: Value
    first: Value  # within the block
    length: Value


class Tiles:
    def __init__(self, operands: Operands, isa: InstructionSet) -> None:
        self._x, self._code, self._emitter = operands, operands.code, operands.emitter
        self._count = operands.vectors_of_rows
        self._most, self._bands = _most_vectors(operands, isa), band_count(operands, isa)
        self._vectors = self._tile_vectors()
        self._step = self._vectors * operands.vector_bytes
        self._band_tiles = tiles = _MOST_TILES * self._most // self._vectors
        if isinstance(self._count, int):
            self._band_tiles = tiles = min(tiles, -(-self._count // self._vectors))
        scratch = operands.function.scratch
        self._queries = scratch(tiles * operands.depth * self._step)  # [tile, term, row]
        self._sums = scratch(tiles * operands.width * self._step * 2)  # [tile, column, row]
        self._keys = scratch(BLOCK * operands.depth * FLOAT)  # [key, term]
        self._values = scratch(BLOCK * operands.width * FLOAT)  # [vector of columns, key, column]
        self._scores = scratch((BLOCK + _LONE_SIDE) * self._step)  # [key, row]
        self._tops, self._totals = scratch(tiles * self._step), scratch(tiles * self._step * 2)
        self._decays, self._reaches = scratch(self._step), scratch(tiles * 2 * I64.itemsize)

    @property
    def name(self) -> str:
        return f"attention in tiles of {self._vectors * self._x.lanes} rows"

    def _tile_vectors(self) -> int:
        return min(self._most, self._count) if isinstance(self._count, int) else self._most

    def launch(self, work: Dim) -> Launch:
        x, code, emitter = self._x, self._code, self._emitter
        tiles, band = ceil_divide(self._count, self._vectors), x.new_loop(self._bands)
        with emitter.shared_runs([x.batch, x.group, band]) as run, emitter.guarded():
            # A thread joins the neighbouring bands that it took, to stage the keys less often.
            first, stop = (
                unsigned_divided(end * emitter.index(tiles), emitter.index(band.extent))
                for end in run
            )
            joint = unsigned_divided(stop - first + (self._band_tiles - 1), self._band_tiles)
            with code.loop(joint) as number, emitter.guarded():
                self._first, end = (
                    first + unsigned_divided((number + at) * (stop - first), joint) for at in (0, 1)
                )
                self._band(end - self._first)
        terms = work * x.key.extent * 2
        return x.function.launch(piece_count(terms, _TERMS_PER_PIECE), work)

    def _band(self, count: Value) -> None:
        x, code, emitter = self._x, self._code, self._emitter
        low, high = (
            Variable(code, emitter.index_value(x.key.extent)),
            Variable(code, code.constant(0)),
        )
        with code.loop(count) as tile:
            first, last = self._begin(tile)
            low.set(low.get().at_most(first))
            high.set(high.get().at_least(last))
        self._prepare(count)
        start = low.get() & -BLOCK
        with code.loop((high.get() - start + (BLOCK - 1)) / BLOCK, start, BLOCK) as block:
            end = (block + BLOCK).at_most(high.get())
            self._take_block(count, block, block.at_least(low.get()), end)
        with code.loop(count) as tile, code.loop(self._filled(tile)) as vector:
            self._finish(tile, vector)

    def _prepare(self, tiles: Value) -> None:
        """For any further work on a band's queries."""

    def _take_block(self, tiles: Value, block: Value, first: Value, stop: Value) -> None:
        """Of its keys, the band sees those from `first` to `stop`."""
        self._stage(block, first, stop)
        self._for_tiles(tiles, block, self._attend)

    def _for_tiles(self, tiles: Value, block: Value, attend: Callable[[Sight], None]) -> None:
        with self._code.loop(tiles) as tile:
            first, stop = (self._reaches.load(tile * 16 + at, I64) for at in (0, 8))
            first, stop = first.at_least(block), stop.at_most(block + BLOCK)
            with self._code.when(stop > first):
                attend(Sight(tile, block, first - block, stop - first))

    def _filled(self, tile: Value) -> Index:
        """How many vectors it has. The last tile may be short."""
        if self._vectors == 1 or (isinstance(self._count, int) and not self._count % self._vectors):
            return self._vectors
        left = self._emitter.index_value(self._count) - (self._first + tile) * self._vectors
        return left.at_most(self._vectors)

    def _in_registers(self, tile: Value, write: Callable[[Index, int, int], None]) -> None:
        """`write` takes a first vector, a number of vectors and the other side of its sums."""
        filled, whole = self._filled(tile), partial(write, 0, self._vectors, SIDE)

        def one_by_one() -> None:
            with self._code.loop(filled) as vector:
                write(vector, 1, _LONE_SIDE)

        if self._vectors == 1 < self._most:
            one_by_one()
        elif isinstance(filled, int):
            whole()
        else:
            self._code.either(filled.equals(self._vectors), whole, one_by_one)

    def _place(self, tile: Value, vector: Value) -> tuple[Value, Value]:
        """A vector's head and its first row. The last ones overlap those before them."""
        x, index, heads = self._x, self._emitter.index, self._x.heads
        number = (self._first + tile) * self._vectors + vector
        down = unsigned_divided(number, heads)
        return number - down * heads, (down * x.lanes).at_most(index(x.row.extent - x.lanes))

    def _slot(self, tile: Index, vector: Index, lines: int = 1, line: Index = 0) -> Value:
        """In a float32 table of [tile, line, row]."""
        return (self._code.value(tile) * lines + line) * self._step + vector * self._x.vector_bytes

    def _begin(self, tile: Value) -> tuple[Value, Value]:
        """Transposes the queries and clears the sums. Gives the keys that any row sees."""
        x, code = self._x, self._code
        low = Variable(code, self._emitter.index_value(x.key.extent))
        high, zero = Variable(code, code.constant(0)), code.constant(0, F64).spread(x.lanes)
        with code.loop(self._filled(tile)) as vector:
            head, row = self._place(tile, vector)
            with code.loop(x.lanes, row) as each, x.at(head, each):
                first, stop = x.reach()
                low.set(low.get().at_most(first))
                high.set(high.get().at_least(stop))
            with code.loop(x.depth // SIDE, step=SIDE) as term:
                pieces = []
                for at in range(x.lanes):
                    with x.at(head, row + at):
                        pieces.append(x.vector(x.queries, x.query_term, term, SIDE))
                for at, column in enumerate(columns_of(pieces)):
                    self._queries.store(self._slot(tile, vector, x.depth, term + at), column)
            with code.loop(x.width) as line:
                self._sums.store(self._slot(tile, vector, x.width, line) * 2, zero)
            self._totals.store(self._slot(tile, vector) * 2, zero)
            self._tops.store(
                self._slot(tile, vector), code.constant(-math.inf, F32).spread(x.lanes)
            )
        self._reaches.store(tile * 16, low.get())
        self._reaches.store(tile * 16 + 8, high.get())
        return low.get(), high.get()

    def _stage(self, block: Value, first: Value, stop: Value) -> None:
        x, code = self._x, self._code
        with code.loop(stop - first, first) as key, self._emitter.at(x.key, key):
            for term in x.starts(x.term):
                place = ((key - block) * x.depth + term) * FLOAT
                self._keys.store(place, x.vector(x.keys, x.term, term))
            for column in x.starts(x.column):
                place = (column * BLOCK + (key - block) * x.lanes) * FLOAT
                self._values.store(place, x.vector(x.values, x.column, column))

    def _product(
        self,
        steps: Index,
        vectors: tuple[Memory, Value, int],
        numbers: tuple[Memory, list[Value], int],
    ) -> list[list[Value]]:
        """Each number by each vector, summed over the steps.

        The vectors have a start and a count. The numbers have their starts, and a step's bytes.
        """
        x, code = self._x, self._code
        (rows, first, count), (factors, starts, stride) = vectors, numbers
        zero = code.constant(0, F32).spread(x.lanes)
        sums = [[Variable(code, zero) for _ in range(count)] for _ in starts]
        with code.loop(steps) as step:
            loaded = [rows.load(first + self._slot(step, at), F32, x.lanes) for at in range(count)]
            for start, line in zip(starts, sums, strict=True):
                factor = factors.load(start + step * stride, F32)
                for variable, vector in zip(line, loaded, strict=True):
                    variable.set(factor.call("llvm.fmuladd", vector, variable.get()))
        return [[variable.get() for variable in line] for line in sums]

    def _attend(self, sight: Sight) -> None:
        self._in_registers(sight.tile, partial(self._multiply, sight))
        with self._code.loop(self._filled(sight.tile)) as vector:
            self._softmax(sight, vector, partial(self._powers, sight, vector))
        self._in_registers(sight.tile, partial(self._mix, sight))

    def _multiply(self, sight: Sight, lowest: Index, vectors: int, side: int) -> None:
        x, code, (tile, _, first, count) = self._x, self._code, sight
        with code.loop((count + (side - 1)) / side, step=side) as key:
            starts = [
                ((key + at).at_most(count - 1) + first) * (x.depth * FLOAT) for at in range(side)
            ]
            products = self._product(
                code.opaque(x.depth),
                (self._queries, self._slot(tile, lowest, x.depth), vectors),
                (self._keys, starts, FLOAT),
            )
            for at, line in enumerate(products):
                for vector, value in enumerate(line):
                    self._scores.store(self._slot(first + key + at, lowest + vector), value)

    def _mix(self, sight: Sight, lowest: Index, vectors: int, side: int) -> None:
        x, code, (tile, _, first, count) = self._x, self._code, sight
        with code.loop(code.opaque(x.width // side), step=side) as column:
            within = column & x.lanes - 1
            start = ((column - within) * BLOCK + first * x.lanes + within) * FLOAT
            mixed = self._product(
                count,
                (self._scores, self._slot(first, lowest), vectors),
                (self._values, [start + at * FLOAT for at in range(side)], x.vector_bytes),
            )
            for vector in range(vectors):
                self._add_sums(tile, lowest + vector, column, [line[vector] for line in mixed])

    def _add_sums(self, tile: Value, vector: Index, column: Value, lines: list[Value]) -> None:
        """One block's, from this column on."""
        x = self._x
        decay = self._decays.load(self._slot(0, vector), F32, x.lanes).to(F64)
        for at, line in enumerate(lines):
            place = self._slot(tile, vector, x.width, column + at) * 2
            self._sums.store(place, self._sums.load(place, F64, x.lanes) * decay + line.to(F64))

    def _powers(self, sight: Sight, vector: Value, shift: Value) -> Value:
        total = Variable(self._code, shift.like(0.0).spread(shift.lanes))
        with self._code.loop(sight.length, sight.first) as key:
            share = power(self._scores.load(self._slot(key, vector), F32, shift.lanes) - shift)
            self._scores.store(self._slot(key, vector), share)
            total.set(total.get() + share)
        return total.get()

    def _softmax(self, sight: Sight, vector: Value, powers: Callable[[Value], Value]) -> None:
        """Turns a vector's products into powers, and notes how much its earlier sums decay.

        `powers` takes what to subtract from the scores. It stores their powers, and gives the sum.
        """
        x, code, tile = self._x, self._code, sight.tile
        slot = self._slot(tile, vector)
        before = self._tops.load(slot, F32, x.lanes)
        top, other = Variable(code, before), Variable(code, before)
        with (
            x.at(*self._place(tile, vector), x.lanes),
            code.loop(sight.length, sight.first) as key,
            self._emitter.at(x.key, sight.block + key),
        ):
            score = x.score(self._scores.load(self._slot(key, vector), F32, x.lanes))
            self._scores.store(self._slot(key, vector), score)
            # Two maxima take turns, so that no key waits for the one before it.
            raised = larger(other.get(), score)
            other.set(top.get())
            top.set(raised)
        top.set(larger(top.get(), other.get()))
        shift = shift_for(top.get())
        total = powers(shift)
        decay = power(before - shift)
        self._tops.store(slot, top.get())
        self._decays.store(vector * x.vector_bytes, decay)
        earlier = self._totals.load(slot * 2, F64, x.lanes)
        self._totals.store(slot * 2, earlier * decay.to(F64) + total.to(F64))

    def _finish(self, tile: Value, vector: Value) -> None:
        x, code = self._x, self._code
        head, row = self._place(tile, vector)
        slot = self._slot(tile, vector)
        top, total = self._tops.load(slot, F32, x.lanes), self._totals.load(slot * 2, F64, x.lanes)
        with x.at(head, row):
            normalised = x.normaliser(top, total)
        starts = []
        for at in range(x.lanes):
            with x.at(head, row + at):
                starts.append(x.offset(x.result, 0))
        with code.loop(x.width // SIDE, step=SIDE) as column:
            slots = (self._slot(tile, vector, x.width, column + at) * 2 for at in range(SIDE))
            lines = [normalised(self._sums.load(slot, F64, x.lanes)).to(F32) for slot in slots]
            for at, pair in enumerate(transposed(lines)):
                for start, half in zip(starts[at::SIDE], pair.parts(SIDE), strict=True):
                    x.function.memory(x.result).store(start + column * FLOAT, half)
