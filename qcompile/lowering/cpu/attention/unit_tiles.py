"""Attention for many rows, with both products on a matrix unit, in bfloat16 parts.

A tile is one vector of rows, and the unit takes those as its columns. Vectors still do a block that
is too small to repay its splitting, or that has numbers which the parts would not hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import BF16, F32
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import U32, Index, Value, folded
from qcompile.lowering.cpu.attention.operands import FLOAT, Operands, power
from qcompile.lowering.cpu.attention.tiles import BLOCK, SIDE, Sight, Tiles, band_count, columns_of
from qcompile.lowering.cpu.isa.record import InstructionSet, Matrix, MatrixUnit
from qcompile.lowering.cpu.products.amx.bfloat16_parts import parts_in, split_pair

_ROWS, _LINE = MatrixUnit.ROWS, MatrixUnit.ROW_BYTES
_STEP, _MATRIX = _LINE // BF16.itemsize, _ROWS * _LINE  # one step's terms, and its bytes
# To repay splitting the keys and values, a band needs this many vectors of rows. Unless all are in
# one part, its heads must also be this wide, and its vectors times that width this large.
_FEWEST_VECTORS, _NARROWEST_HEAD, _LEAST_AREA = 3, 64, 512
# The unit takes subnormal numbers for zero. Within these limits, that loses less than rounding.
_LEAST, _GREATEST = np.array([2.0**-50, 2.0**50], F32).view(U32).tolist()


def _fewest_vectors(x: Operands, node: Node) -> int | None:
    head = min(x.depth, x.width)
    if all(parts_in(operand) == 1 for operand in node.inputs[:3]):
        return _FEWEST_VECTORS if head >= _STEP else None
    return max(_LEAST_AREA // head, _FEWEST_VECTORS) if head >= _NARROWEST_HEAD else None


def suits_unit(x: Operands, isa: InstructionSet, node: Node, typical: Substitution) -> bool:
    if not isa.matrix_unit or (fewest := _fewest_vectors(x, node)) is None:
        return False
    vectors, bands = map(typical.integer, (x.vectors_of_rows, band_count(x, isa)))
    return vectors >= fewest * bands and typical.integer(x.key.extent) >= _STEP


class _Sizes:
    """The largest and the least of some floats' sizes, leaving out zero."""

    def __init__(self, x: Operands) -> None:
        self._top, self._bottom = (
            Variable(x.code, x.code.constant(_LEAST, U32).spread(x.lanes)) for _ in range(2)
        )

    def add(self, floats: Value) -> Value:
        bits = floats.bits_as(U32) & 0x7FFFFFFF
        self._top.set(self._top.get().at_least(bits))
        self._bottom.set(self._bottom.get().at_most(bits - 1))  # zero wraps around
        return floats

    def are_moderate(self) -> Value:
        is_low = folded(Value.at_most, self._bottom.get()) < _LEAST
        return (folded(Value.at_least, self._top.get()) <= _GREATEST) & ~is_low


class _Split:
    """Matrices of parts, as [strip, step, part, line]."""

    def __init__(self, x: Operands, strips: int, terms: int, parts: int) -> None:
        self.steps, self.parts = -(-terms // _STEP), parts
        self._memory: Memory = x.function.scratch(strips * self.steps * parts * _MATRIX)

    def at(self, strip: Index, step: Index) -> list[Matrix]:
        first = (strip * self.steps + step) * (self.parts * _MATRIX)
        return [Matrix(self._memory, first + at * _MATRIX, _LINE) for at in range(self.parts)]

    def store(self, strip: Index, step: Index, line: Index, even: Value, odd: Value) -> None:
        for part, words in zip(
            self.at(strip, step), split_pair(even, odd, self.parts), strict=True
        ):
            self._memory.store(part.offset + line * _LINE, words)


class UnitTiles(Tiles):
    """A word pairs two terms of a head that are 16 apart, or two neighbouring keys."""

    def __init__(self, x: Operands, isa: InstructionSet, node: Node) -> None:
        super().__init__(x, isa)
        assert isa.matrix_unit and x.lanes == MatrixUnit.COLUMNS
        self._fewest_vectors = _fewest_vectors(x, node) or 0
        self._new_unit = partial(isa.matrix_unit, x.code, _ROWS, _LINE)
        queries, keys, values = map(parts_in, node.inputs[:3])
        self._split_queries = _Split(x, self._band_tiles, x.depth, queries)
        self._split_keys = _Split(x, BLOCK // _ROWS, x.depth, keys)
        self._split_values = _Split(x, x.width // _ROWS, BLOCK, values)
        self._shares = _Split(x, 1, BLOCK, MatrixUnit.MOST_PARTS)
        self._mixed = x.function.scratch(x.width * _LINE)

    @property
    def name(self) -> str:
        return "amx attention"

    def _tile_vectors(self) -> int:
        return 1

    def _prepare(self, tiles: Value) -> None:
        x, code = self._x, self._code
        self._can_split, sizes = Variable(code, tiles >= self._fewest_vectors), _Sizes(x)
        with code.loop(self._can_split.get().select(tiles, 0)) as tile, code.loop(_ROWS) as line:

            def query(term: int) -> Value:
                return self._queries.load(self._slot(tile, 0, x.depth, line + term), F32, x.lanes)

            for step, pair in enumerate(self._pairs(query, sizes)):
                self._split_queries.store(tile, step, line, *pair)
        self._can_split.set(self._can_split.get() & sizes.are_moderate())

    def _pairs(self, load: Callable[[int], Value], sizes: _Sizes) -> list[tuple[Value, Value]]:
        """For each step of a head. `load` takes the first of 16 terms."""
        halves = [sizes.add(load(term)) for term in range(0, self._x.depth, _ROWS)]
        zero = self._code.constant(0, F32).spread(self._x.lanes)
        return list(zip(halves[::2], [*halves[1::2], zero], strict=False))

    def _take_block(self, tiles: Value, block: Value, first: Value, stop: Value) -> None:
        code = self._code
        is_split = Variable(code, self._can_split.get() & (stop - first > _ROWS))
        with code.when(is_split.get()):
            is_split.set(self._split_block(block, first, stop))

        def on_the_unit() -> None:
            self._for_tiles(tiles, block, partial(self._attend_in_parts, self._new_unit()))

        code.either(
            is_split.get(), on_the_unit, partial(super()._take_block, tiles, block, first, stop)
        )

    def _split_block(self, block: Value, first: Value, stop: Value) -> Value:
        """Whether the parts hold it. A key that no row sees is not read: another stands in."""
        x, code, sizes = self._x, self._code, _Sizes(self._x)
        lowest, steps = _steps(first - block, stop - block)
        with code.loop(steps, lowest) as step:
            with code.loop(code.opaque(_STEP)) as line:
                key = (block + step * _STEP + line).at_least(first).at_most(stop - 1)
                with self._emitter.at(x.key, key):
                    pairs = self._pairs(partial(x.vector, x.keys, x.term), sizes)
                    for number, pair in enumerate(pairs):
                        self._split_keys.store(step * 2 + (line >> 4), number, line & 15, *pair)
                    for column in x.starts(x.column):
                        values = sizes.add(x.vector(x.values, x.column, column))
                        self._values.store((column * _STEP + line * _ROWS) * FLOAT, values)
            with code.loop(code.opaque(x.width // SIDE), step=SIDE) as column:
                strip, line = column >> 4, column & 15
                start = strip * (_STEP * _LINE) + line * FLOAT
                rows = [self._values.load(start + at * _LINE, F32, SIDE) for at in range(_STEP)]
                for at, pair in enumerate(
                    zip(*map(columns_of, (rows[::2], rows[1::2])), strict=True)
                ):
                    self._split_values.store(strip, step, line + at, *pair)
        return sizes.are_moderate()

    def _attend_in_parts(self, unit: MatrixUnit, sight: Sight) -> None:
        x, code = self._x, self._code
        lowest, steps = _steps(sight.first, sight.first + sight.length)
        with code.loop(steps, lowest * 2, 2) as strip:
            with code.loop(code.opaque(self._split_keys.steps)) as step:
                for slot in range(2):
                    keys = self._split_keys.at(strip + slot, step)
                    unit.add_parts(slot, keys, self._split_queries.at(sight.tile, step), BF16)
            for slot in range(2):
                unit.take(0, slot, Matrix(self._scores, (strip + slot) * _MATRIX, _LINE))
        self._softmax(sight, code.constant(0), partial(self._split_powers, sight))

        def mix(strip: Index, slots: int) -> None:
            with code.loop(steps, lowest) as step:
                for slot in range(slots):
                    values = self._split_values.at(strip + slot, step)
                    unit.add_parts(slot, values, self._shares.at(0, step), BF16)
            for slot in range(slots):
                unit.take(0, slot, Matrix(self._mixed, (strip + slot) * _MATRIX, _LINE))

        with code.loop(code.opaque(x.width // _STEP), step=2) as strip:
            mix(strip, 2)
        if x.width % _STEP:
            mix(x.width // _ROWS - 1, 1)
        with code.loop(code.opaque(x.width // SIDE), step=SIDE) as column:
            lines = [self._mixed.load((column + at) * _LINE, F32, x.lanes) for at in range(SIDE)]
            self._add_sums(sight.tile, 0, column, lines)

    def _split_powers(self, sight: Sight, shift: Value) -> Value:
        """The keys that fill up the first and the last step get no weight."""
        code, stop = self._code, sight.first + sight.length
        lowest, steps = _steps(sight.first, stop)
        for start, end in (lowest * _STEP, sight.first), (stop, (lowest + steps) * _STEP):
            with code.loop(end - start, start) as key:
                self._scores.store(key * _LINE, shift.like(-math.inf).spread(shift.lanes))
        total = Variable(code, shift.like(0.0).spread(shift.lanes))
        with code.loop(steps, lowest) as step, code.loop(code.opaque(_ROWS)) as line:
            first = (step * _STEP + line * 2) * _LINE
            even, odd = (
                power(self._scores.load(first + at, F32, shift.lanes) - shift) for at in (0, _LINE)
            )
            self._shares.store(0, step, line, even, odd)
            total.set(total.get() + (even + odd))
        return total.get()


def _steps(first: Value, stop: Value) -> tuple[Value, Value]:
    """The first step that has any of these keys, and the number of such steps."""
    bits = _STEP.bit_length() - 1
    return first >> bits, (stop + (_STEP - 1) >> bits) - (first >> bits)
