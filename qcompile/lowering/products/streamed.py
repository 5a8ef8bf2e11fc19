"""A few rows by weights that change from call to call, as attention's keys and values do.

Packing those would cost more than the product, so each is computed where it is multiplied: through
any moves, and from its code if it is quantized.
"""

from __future__ import annotations

from operator import add

from qcompile.ir.arithmetic import ceil_divide, floor_divide, maximum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32
from qcompile.lowering.emit import Emitter, is_vectorizable
from qcompile.lowering.expand import Expander
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.routine import Launch, Routine
from qcompile.lowering.schedules.loops import in_vectors, piece_count, shared_out
from qcompile.lowering.tir import Value, Variable, shuffle

_MOST_TILE_ROWS = 4
_BLOCK_COLUMNS = 64
_LANES = 8
_TERMS_PER_PIECE = 1 << 16


def _tile_rows(count: Dim) -> int:
    return -(-count // -(-count // _MOST_TILE_ROWS)) if isinstance(count, int) else _MOST_TILE_ROWS


class StreamedSchedule:
    def __init__(self, routine: Routine, expander: Expander, node: Node) -> None:
        self._routine, self._expander, self._node = routine, expander, node
        self._emitter, self._code = Emitter(routine), routine.code
        data, weights = node.inputs
        self._loops = self._batch, self._row, self._column = tuple(map(expander.loop, node.shape))
        self._term, self._rows = expander.loop(data.shape[2]), _tile_rows(node.shape[1])
        self._data = expander.read(data, (self._batch.value, self._row.value, self._term.value))
        self._weight = expander.read(
            weights, (self._batch.value, self._term.value, self._column.value)
        )
        terms = self._term.extent
        self._along_terms = (
            not is_vectorizable(self._weight, self._column, (0, 1))
            and is_vectorizable(self._weight, self._term, (0, 1))
            and isinstance(terms, int)
            and terms % _LANES == 0
        )

    def __str__(self) -> str:
        direction = "terms" if self._along_terms else "columns"
        return f"float, {self._rows} rows by weights read in place along their {direction}"

    def launch(self, result: Node) -> Launch:
        emitter, rows, columns = self._emitter, self._row.extent, self._column.extent
        epilogue = Epilogue(emitter, self._expander, self._node, result, self._loops)
        tile = self._expander.loop(ceil_divide(rows, self._rows))
        block = self._expander.loop(maximum(floor_divide(columns, _BLOCK_COLUMNS), 1))
        with shared_out(emitter, [self._batch, block, tile]):
            # A tile past the end repeats the last row, and the last block takes what is left.
            last = emitter.index(rows - 1)
            numbers = [
                emitter.index_value(tile.value * self._rows + at).at_most(last)
                for at in range(self._rows)
            ]
            start = emitter.index_value(block.value * _BLOCK_COLUMNS)
            rest = emitter.index(columns) - start
            is_even = isinstance(columns, int) and (
                columns % _BLOCK_COLUMNS == 0 or columns < 2 * _BLOCK_COLUMNS
            )
            count = (
                (columns if columns < 2 * _BLOCK_COLUMNS else _BLOCK_COLUMNS)
                if isinstance(columns, int) and is_even
                else (rest < 2 * _BLOCK_COLUMNS).select(rest, _BLOCK_COLUMNS)
            )

            def finish(lanes: int) -> None:
                multiply = self._by_terms if self._along_terms else self._by_columns
                for number, sums in zip(numbers, multiply(numbers, lanes), strict=True):
                    with emitter.at(self._row, number):
                        epilogue.store(sums)

            lanes = _LANES if self._along_terms else _LANES * (4 if self._rows < 4 else 2)
            in_vectors(emitter, self._column, start, count, lanes, finish)
        return self._routine.launch(
            piece_count(result.type.size * self._term.extent, _TERMS_PER_PIECE), result.type.size
        )

    def _sums(self, rows: list[Value], lanes: int, step: int) -> list[Value]:
        code, emitter = self._code, self._emitter
        sums = [Variable(code, code.constant(0, F32).spread(lanes)) for _ in rows]
        with (
            code.loop(emitter.index(floor_divide(self._term.extent, step)), step=step) as term,
            emitter.at(self._term, term, step),
        ):
            weight = emitter.value(self._weight)
            for number, variable in zip(rows, sums, strict=True):
                with emitter.at(self._row, number):
                    variable.set(
                        emitter.value(self._data).call("llvm.fmuladd", weight, variable.get())
                    )
        return [variable.get() for variable in sums]

    def _by_columns(self, rows: list[Value], lanes: int) -> list[Value]:
        return self._sums(rows, lanes, 1)

    def _by_terms(self, rows: list[Value], lanes: int) -> list[Value]:
        """Each column gives a vector of partial sums, and those are then added across."""
        code, emitter, terms = self._code, self._emitter, self._term.extent
        width = (
            32
            if isinstance(terms, int) and terms % 32 == 0 and terms > 128 and len(rows) < 4
            else _LANES
        )
        size = _LANES * F32.itemsize
        partial = code.stack(len(rows) * lanes * size)
        first = emitter.index(self._column.value)
        with (
            code.loop(self._routine.argument(lanes)) as lane,
            emitter.at(self._column, lane + first),
        ):
            for row, sums in enumerate(self._sums(rows, width, width)):
                parts = sums.parts(_LANES)
                partial.store((lane + row * lanes) * size, sum(parts[1:], parts[0]))
        return [
            _added_across(
                [
                    partial.load((row * lanes + lane % lanes) * size, F32, _LANES)
                    for lane in range(_LANES)
                ]
            ).part(0, lanes)
            for row in range(len(rows))
        ]


def _added_across(vectors: list[Value]) -> Value:
    """Lane n is the sum of vector n. Only the last shuffles cross 16-byte lanes."""
    within = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    across = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    for picks in (within, within, across):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [add(*(shuffle(pair, each) for each in picks)) for pair in pairs]
    return vectors[0]
