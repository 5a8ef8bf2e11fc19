"""What the routes for narrow weights share.

A few rows decode each weight as it comes from memory. More rows share a piece of decoded weights
that stays in the first-level cache. Each call chooses by its own number of rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import reduce
from operator import or_

from qcompile.ir.graph import Node
from qcompile.ir.types import F32, DType
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import U32, Index, Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import Microkernel
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.low_bit import Format

_MOST_TILES = 22
_PREFETCH_BYTES = 2048
_LINE = 64


class StreamingLoop(TileLoop, ABC):
    streams_weights = True
    most_single_rows: int
    piece_terms: int  # how many terms of a panel are decoded together

    def __init__(self, emitter: CpuEmitter, node: Node, kernel: Microkernel, form: Format) -> None:
        super().__init__(emitter, node, kernel)
        groups, rows, self.name = node.inputs[1].shape[1], self.geometry.row_count, str(form)
        assert isinstance(groups, int)
        self.form, self.groups = form, groups
        self.group_bytes = form.group_words * self.step_bytes
        self.unit_bytes = form.unit * kernel.columns * form.bits // 8
        tiles = -(-rows // self.rows) if isinstance(rows, int) else _MOST_TILES
        self.rows *= -(-tiles // -(-tiles // _MOST_TILES))

    @abstractmethod
    def single_row(self, block: Block, row: Value) -> None: ...

    @property
    @abstractmethod
    def decoded_bytes(self) -> int:
        """Of one group of a panel."""

    @abstractmethod
    def decode(self, start: Value, decoded: Memory, place: Value) -> None:
        """One group of a panel."""

    @abstractmethod
    def multiply_decoded(
        self, tile: Tile, starts: list[Value], decoded: Memory, first: Value, count: Value
    ) -> None:
        """`count` groups, from the `first` on, by the rows of data at `starts`."""

    def multiply(self, block: Block) -> None:
        def one_by_one() -> None:
            with self.code.loop(block.rows) as row:
                self.single_row(block, row)

        rows = self.geometry.row_count
        if not isinstance(rows, int):
            is_few = block.rows <= self.most_single_rows
            self.code.either(is_few, one_by_one, lambda: self._tiles(block))
        elif rows <= self.most_single_rows:
            one_by_one()
        else:
            self._tiles(block)

    def group_start(self, block: Block, panel: Value, group: Value) -> Value:
        return ((block.first_panel + panel) * self.groups + group) * self.group_bytes

    def unit_start(self, group_start: Value, unit: Index) -> Value:
        return group_start + (unit * self.unit_bytes + self.form.header_words * self.step_bytes)

    def fetch_ahead(self, start: Value, size: int) -> None:
        for line in range(0, size, _LINE):
            self.weights.prefetch(start + (line + _PREFETCH_BYTES))

    def scales(self, start: Value, vector: int) -> Value:
        return self.packed_word(start, 0, vector).bits_as(F32)

    def zeros(self, start: Value, vector: int) -> Value:
        if self.form.zero is None:
            return self.packed_word(start, int(self.form.is_scaled), vector).bits_as(F32)
        return self.code.constant(self.form.zero, F32).spread(self.kernel.n)

    def packed_word(self, unit: Value, word: int, vector: int) -> Value:
        lanes = self.kernel.n
        return self.weights.load(
            unit + (word * self.step_bytes + vector * lanes * WORD), U32, lanes
        )

    def quad(self, unit: Value, number: int, vector: int) -> Value:
        """For each column, a word of four codes, one in each byte."""
        parts, low = [], 0
        for word, shift, width in self.form.fields(number):
            field = self.packed_word(unit, word, vector)
            field = field >> shift - low if shift >= low else field << low - shift
            parts.append(field & ((2**width - 1) << low) * 0x01010101)
            low += width
        return reduce(or_, parts)

    def variables(self, count: int, dtype: DType | None = None) -> list[Variable]:
        zero = self.code.constant(0, dtype or self.node.dtype).spread(self.kernel.n)
        return [Variable(self.code, zero) for _ in range(count)]

    def _tiles(self, block: Block) -> None:
        code, together = self.code, self.piece_terms // self.form.group
        decoded = self.emitter.function.scratch(together * self.decoded_bytes)
        tiles = (block.rows + (self.tile_rows - 1)) / self.tile_rows
        with (
            code.loop(-(-self.groups // together), step=together) as first,
            code.loop(code.opaque(block.panels)) as panel,
        ):
            count = (self.groups - first).at_most(together)
            with code.loop(count) as group:
                start = self.group_start(block, panel, first + group)
                for line in range(0, self.group_bytes, _LINE):
                    self.weights.prefetch(start + (self.groups * self.group_bytes + line), level=2)
                self.decode(start, decoded, group * self.decoded_bytes)
            with code.loop(tiles, step=self.tile_rows) as row:
                starts = [block.start_of(row + at) for at in range(self.tile_rows)]
                tile = [self.variables(self.kernel.vectors) for _ in starts]
                self.multiply_decoded(tile, starts, decoded, first, count)
                # Added last, so that no running total is longer than one piece of weights.
                with code.when(first > 0):
                    for at, variables in enumerate(tile):
                        for vector, variable in enumerate(variables):
                            place = self.place(block, row + at, panel, vector)
                            earlier = block.sums.load(place, variable.dtype, variable.lanes)
                            variable.set(variable.get() + earlier)
                self.keep(tile, block, row, panel)
