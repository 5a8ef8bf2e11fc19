"""Attention for many rows, a block of keys at a time.

Vectors run across the rows, so a softmax needs no sums across lanes, and keys and values are only
ever broadcast. Each row keeps a running top score, and its sums so far in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from qcompile.ir.arithmetic import ceil_divide, maximum, minimum
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, F64, I64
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
from qcompile.lowering.products.heads import shift_for

_BLOCK = 128  # keys
_SIDE = 4  # the keys, or the columns of values, in a tile of registers
_LONE_SIDE = 8  # the same beside a single vector, for enough sums to hide a multiply's latency
_MOST_TILES = 8  # that share a staged block
_TERMS_PER_PIECE = 1 << 14


class Tiles:
    def __init__(self, operands: Operands, isa: InstructionSet) -> None:
        self._x, self._code, self._emitter = operands, operands.code, operands.emitter
        self._count = (
            ceil_divide(operands.row.extent, operands.lanes) * operands.heads
        )  # of vectors
        most = max(isa.floats.rows * isa.floats.columns // (_SIDE * operands.lanes), 1)
        self._vectors = min(most, self._count) if isinstance(self._count, int) else most
        self.rows, self._step = (
            self._vectors * operands.lanes,
            self._vectors * operands.vector_bytes,
        )
        scratch, tiles = operands.function.scratch, _MOST_TILES
        self._queries = scratch(tiles * operands.depth * self._step)  # [tile, term, row]
        self._sums = scratch(tiles * operands.width * self._step * 2)  # [tile, column, row]
        self._keys = scratch(_BLOCK * operands.depth * FLOAT)  # [key, term]
        self._values = scratch(_BLOCK * operands.width * FLOAT)  # [vector of columns, key, column]
        self._scores = scratch((_BLOCK + _LONE_SIDE) * self._step)  # [key, row]
        self._tops, self._totals = scratch(tiles * self._step), scratch(tiles * self._step * 2)
        self._decays, self._reaches = scratch(self._step), scratch(tiles * 2 * I64.itemsize)

    def launch(self, work: Dim) -> Launch:
        x, code, emitter = self._x, self._code, self._emitter
        tiles = ceil_divide(self._count, self._vectors)
        wanted = ceil_divide(ENOUGH_STEPS, maximum(x.batch.extent * x.group.extent, 1))
        band = x.new_loop(maximum(ceil_divide(tiles, _MOST_TILES), minimum(tiles, wanted)))
        with emitter.shared_out([x.batch, x.group, band]), emitter.guarded():
            number, whole = emitter.index_value(band.value), emitter.index_value(tiles)
            self._first, stop = (
                unsigned_divided((number + end) * whole, emitter.index(band.extent))
                for end in (0, 1)
            )
            count = stop - self._first
            low, high = (
                Variable(code, emitter.index_value(x.key.extent)),
                Variable(code, code.constant(0)),
            )
            with code.loop(count) as tile:
                first, last = self._begin(tile)
                low.set(low.get().at_most(first))
                high.set(high.get().at_least(last))
            start = low.get() & -_BLOCK
            with code.loop((high.get() - start + (_BLOCK - 1)) / _BLOCK, start, _BLOCK) as block:
                self._stage(block, block.at_least(low.get()), (block + _BLOCK).at_most(high.get()))
                with code.loop(count) as tile:
                    first, last = (self._reaches.load(tile * 16 + at, I64) for at in (0, 8))
                    first, last = first.at_least(block), last.at_most(block + _BLOCK)
                    with code.when(last > first):
                        self._attend(tile, block, first - block, last - first)
            with code.loop(count) as tile, code.loop(self._filled(tile)) as vector:
                self._finish(tile, vector)
        terms = work * x.key.extent * 2
        return x.function.launch(piece_count(terms, _TERMS_PER_PIECE), work)

    def _filled(self, tile: Value) -> Index:
        """How many vectors it has. The last tile may be short."""
        if isinstance(self._count, int) and self._count % self._vectors == 0:
            return self._vectors
        left = self._emitter.index_value(self._count) - (self._first + tile) * self._vectors
        return left.at_most(self._vectors)

    def _in_registers(self, tile: Value, write: Callable[[Index, int, int], None]) -> None:
        """`write` takes a first vector, a number of vectors and the other side of its sums."""
        filled, whole = self._filled(tile), partial(write, 0, self._vectors, _SIDE)

        def one_by_one() -> None:
            with self._code.loop(filled) as vector:
                write(vector, 1, _LONE_SIDE)

        if isinstance(filled, int) or self._vectors == 1:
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
            with code.loop(x.depth // _SIDE, step=_SIDE) as term:
                pieces = []
                for at in range(x.lanes):
                    with x.at(head, row + at):
                        pieces.append(x.vector(x.queries, x.query_term, term, _SIDE))
                pairs = [joined(pieces[at::_SIDE]) for at in range(_SIDE)]
                for at, column in enumerate(transposed(pairs)):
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
                place = (column * _BLOCK + (key - block) * x.lanes) * FLOAT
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

    def _attend(self, tile: Value, block: Value, first: Value, count: Value) -> None:
        """To `count` keys, from the block's `first` on."""
        self._in_registers(tile, partial(self._multiply, tile, first, count))
        with self._code.loop(self._filled(tile)) as number:
            self._softmax(tile, number, block + first, count)
        self._in_registers(tile, partial(self._mix, tile, first, count))

    def _multiply(
        self, tile: Value, first: Value, count: Value, lowest: Index, vectors: int, side: int
    ) -> None:
        x, code = self._x, self._code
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
                    self._scores.store(self._slot(key + at, lowest + vector), value)

    def _mix(
        self, tile: Value, first: Value, count: Value, lowest: Index, vectors: int, side: int
    ) -> None:
        x, code = self._x, self._code
        with code.loop(code.opaque(x.width // side), step=side) as column:
            within = column & x.lanes - 1
            start = ((column - within) * _BLOCK + first * x.lanes + within) * FLOAT
            mixed = self._product(
                count,
                (self._scores, self._slot(0, lowest), vectors),
                (self._values, [start + at * FLOAT for at in range(side)], x.vector_bytes),
            )
            for vector in range(vectors):
                decay = self._decays.load(self._slot(0, lowest + vector), F32, x.lanes).to(F64)
                for at, line in enumerate(mixed):
                    place = self._slot(tile, lowest + vector, x.width, column + at) * 2
                    before = self._sums.load(place, F64, x.lanes)
                    self._sums.store(place, before * decay + line[vector].to(F64))

    def _softmax(self, tile: Value, vector: Value, first_key: Value, count: Value) -> None:
        """Turns a vector's products into powers, and notes how much its earlier sums decay."""
        x, code, slot = self._x, self._code, self._slot(tile, vector)
        before = self._tops.load(slot, F32, x.lanes)
        top, other = Variable(code, before), Variable(code, before)
        with (
            x.at(*self._place(tile, vector), x.lanes),
            code.loop(count) as key,
            self._emitter.at(x.key, first_key + key),
        ):
            score = x.score(self._scores.load(self._slot(key, vector), F32, x.lanes))
            self._scores.store(self._slot(key, vector), score)
            # Two maxima take turns, so that no key waits for the one before it.
            raised = larger(other.get(), score)
            other.set(top.get())
            top.set(raised)
        top.set(larger(top.get(), other.get()))
        shift, total = shift_for(top.get()), Variable(code, before.like(0.0).spread(x.lanes))
        with code.loop(count) as key:
            share = power(self._scores.load(self._slot(key, vector), F32, x.lanes) - shift)
            self._scores.store(self._slot(key, vector), share)
            total.set(total.get() + share)
        decay = power(before - shift)
        self._tops.store(slot, top.get())
        self._decays.store(vector * x.vector_bytes, decay)
        earlier = self._totals.load(slot * 2, F64, x.lanes)
        self._totals.store(slot * 2, earlier * decay.to(F64) + total.get().to(F64))

    def _finish(self, tile: Value, vector: Value) -> None:
        x, code = self._x, self._code
        head, row = self._place(tile, vector)
        normalised = x.normaliser(self._totals.load(self._slot(tile, vector) * 2, F64, x.lanes))
        starts = []
        for at in range(x.lanes):
            with x.at(head, row + at):
                starts.append(x.offset(x.result, 0))
        with code.loop(x.width // _SIDE, step=_SIDE) as column:
            slots = (self._slot(tile, vector, x.width, column + at) * 2 for at in range(_SIDE))
            lines = [normalised(self._sums.load(slot, F64, x.lanes)).to(F32) for slot in slots]
            for at, pair in enumerate(transposed(lines)):
                for start, half in zip(starts[at::_SIDE], pair.parts(_SIDE), strict=True):
                    x.function.memory(x.result).store(start + column * FLOAT, half)
