"""Many rows by weights that are decoded first, on a matrix unit.

The unit gives the sums of one group for 16 rows by 16 columns. Vectors scale those, and add them to
totals that stay in registers, while the unit works on the next groups.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from qcompile.ir.arithmetic import ceil_divide, choose
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import BF16, F32, I32, U8, DType
from qcompile.ir.views import without_reshapes
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value, shuffle
from qcompile.lowering.cpu.isa.record import Matrix, MatrixUnit
from qcompile.lowering.cpu.products.amx.integer_schedule import step_bytes
from qcompile.lowering.cpu.products.low_bit.decoding import Group
from qcompile.lowering.cpu.products.low_bit.streaming import StreamingLoop
from qcompile.lowering.cpu.products.tile_loop import Block
from qcompile.lowering.products.instruction import WORD

ROWS, LINE = MatrixUnit.ROWS, MatrixUnit.COLUMNS * WORD
_MOST_STRIPS = 16
_DECODED_BYTES = 32 << 10  # so that they stay in the first-level cache
_CROWDING_BYTES = 1024  # rows this far apart share too few of the cache's sets


def in_strips(rows: Dim, few: int, otherwise: Dim) -> Dim:
    """The rows in whole strips, if there are more than a few."""
    return choose(rows - few - 1, ceil_divide(rows, ROWS) * ROWS, otherwise)


def gap_after(row_bytes: int) -> int:
    return LINE * (row_bytes % _CROWDING_BYTES == 0)


def in_each_byte(words: Value) -> Value:
    """Each word's lowest byte, four times."""
    return shuffle([words.bits_as(U8)], [at - at % WORD for at in range(words.lanes * WORD)])


class MatrixTiles(ABC):
    def __init__(
        self,
        loop: StreamingLoop,
        data: Node,
        dtype: DType,
        data_parts: int = 1,
        weight_parts: int = 1,
    ) -> None:
        """Each row of `data` holds its parts one after another."""
        self.loop, self.code, function = loop, loop.code, loop.emitter.function
        length = data.shape[1]
        assert isinstance(length, int)
        self._data, self._pitch, self._dtype = (
            function.memory(without_reshapes(data)),
            length * dtype.itemsize,
            dtype,
        )
        self._data_parts, self._weight_parts = data_parts, weight_parts
        self._group_bytes = loop.layout.group * dtype.itemsize
        self._depth, self._vectors = step_bytes(self._group_bytes), loop.kernel.vectors
        self.matrix_bytes = self._depth * MatrixUnit.COLUMNS
        decoded = self._group_bytes * weight_parts * MatrixUnit.COLUMNS
        pieces = -(-loop.groups // max(_DECODED_BYTES // (decoded * self._vectors), 1))
        self.together = -(-loop.groups // pieces)
        # [vector, step, part, word of terms, column], and [group, scale or offset, column]
        self.vector_bytes = self.together * decoded
        self.weights = function.scratch(self._vectors * self.vector_bytes)
        self._factor_bytes = (1 + bool(loop.form.offsets)) * loop.step_bytes
        self._factors = function.scratch(self.together * self._factor_bytes)
        self._sums = function.scratch(2 * ROWS * LINE)
        loop.share_decoding(ROWS, _MOST_STRIPS)

    @abstractmethod
    def decode(self, group: Group, number: Value) -> None:
        """The group has this number in its piece."""

    @abstractmethod
    def factors(self, group: Group, vector: int) -> list[Value]:
        """What `add` will need of each column: any scale, and then any offset."""

    @abstractmethod
    def add(
        self,
        totals: list[Variable],
        sums: list[Value],
        row: Value,
        vector: Value,
        first: Value,
        group: Value,
    ) -> None:
        """One group's sums, from this row on. `first` is the first group of its piece."""

    def factor(self, group: Value, vector: Value, kind: int = 0) -> Value:
        place = group * self._factor_bytes + vector * LINE + kind * self.loop.step_bytes
        return self._factors.load(place, F32, MatrixUnit.COLUMNS)

    def multiply(self, block: Block) -> None:
        loop, code, together = self.loop, self.code, self.together
        assert loop.emitter.isa.matrix_unit
        self.unit = loop.emitter.isa.matrix_unit(code, ROWS, self._depth)
        strips = (block.rows + (ROWS - 1)) / ROWS
        share = (together * loop.group_bytes // (self._vectors * LINE) + strips - 1) / strips
        with (
            code.loop(code.opaque(-(-loop.groups // together)), step=together) as first,
            code.loop(code.opaque(block.panels)) as panel,
        ):
            count = (loop.groups - first).at_most(together)
            with code.loop(count) as number:
                group = loop.group_at(block, panel, first + number)
                self.decode(group, number)
                for at in range(self._vectors):
                    for kind, values in enumerate(self.factors(group, at)):
                        place = number * self._factor_bytes + (kind * loop.step_bytes + at * LINE)
                        self._factors.store(place, values)
            ahead = self._next_piece(block, panel, first)
            with code.loop(strips) as strip, code.loop(code.opaque(self._vectors)) as vector:
                # Each turn fetches a share of the next piece, so memory works while the unit does.
                turn = strip * self._vectors + vector
                with code.loop(share, ahead + turn * share * LINE, LINE) as line:
                    loop.weights.prefetch(line, level=2)
                totals = self._strip(block.first_row + strip * ROWS, vector, first, count)
                places = [
                    loop.place(block, strip * ROWS + at, panel, 0) + vector * LINE
                    for at in range(ROWS)
                ]
                with code.when(first > 0):
                    for total, place in zip(totals, places, strict=True):
                        total.set(total.get() + block.sums.load(place, total.dtype, total.lanes))
                for total, place in zip(totals, places, strict=True):
                    block.sums.store(place, total.get())

    def _next_piece(self, block: Block, panel: Value, first: Value) -> Value:
        is_last, later = panel.equals(block.panels - 1), first + self.together
        goes_back = is_last & (later < self.loop.groups)
        group = goes_back.select(later, is_last.select(0, first))
        return self.loop.progress(self.loop.group_at(block, goes_back.select(0, panel + 1), group))

    def _start(self, slot: int, row: Value, vector: Value, first: Value, group: Value) -> None:
        steps, part_bytes = self._group_bytes // self._depth, self.loop.groups * self._group_bytes
        with self.code.loop(self.code.opaque(steps)) as step:
            data = row * self._pitch + (first + group) * self._group_bytes + step * self._depth
            weights = vector * self.vector_bytes + (group * steps + step) * (
                self._weight_parts * self.matrix_bytes
            )
            self.unit.add_parts(
                slot,
                [
                    Matrix(self._data, data + at * part_bytes, self._pitch)
                    for at in range(self._data_parts)
                ],
                [
                    Matrix(self.weights, weights + at * self.matrix_bytes, LINE)
                    for at in range(self._weight_parts)
                ],
                self._dtype,
            )

    def _strip(self, row: Value, vector: Value, first: Value, count: Value) -> list[Variable]:
        """The unit runs two groups ahead, in two matrices of sums that take turns."""
        code, totals = self.code, self.loop.variables(ROWS)
        dtype = F32 if self._dtype == BF16 else I32
        with code.loop((count + 3) >> 1, step=2) as even:
            for slot, group in enumerate((even, even + 1)):
                with code.when(group < count):
                    self._start(slot, row, vector, first, group)
                with code.when((group > 0) & (group <= count)):
                    self.unit.take(0, 1 - slot, Matrix(self._sums, (1 - slot) * ROWS * LINE, LINE))
                with code.when((group > 1) & (group <= count + 1)):
                    lines = range(slot * ROWS, (slot + 1) * ROWS)
                    sums = [self._sums.load(at * LINE, dtype, MatrixUnit.COLUMNS) for at in lines]
                    self.add(totals, sums, row, vector, first, group - 2)
        return totals
