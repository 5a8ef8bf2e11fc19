"""What the routes for narrow weights share.

A few rows decode each weight as it comes from memory. More rows share a piece of decoded weights
that stays in the first-level cache. Each call chooses by its own number of rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import reduce
from operator import or_

import numpy as np

from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I16, I32, U16, DType
from qcompile.lowering.codegen.functions import convert
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import U32, Index, Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import Microkernel
from qcompile.lowering.cpu.products.fetching import fetch_in_streams
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.weights.narrow import FLOAT8
from qcompile.lowering.weights.packing import QUAD, Format

_MOST_TILES = 22
_PREFETCH_BYTES = 2048
_LINE = 64


class StreamingLoop(TileLoop, ABC):
    streams_weights = True
    most_single_rows: int
    piece_terms: int  # how many terms of a panel are decoded together

    def __init__(self, emitter: CpuEmitter, node: Node, kernel: Microkernel, form: Format) -> None:
        super().__init__(emitter, node, kernel)
        groups, self.name = node.inputs[1].shape[1], str(form)
        assert isinstance(groups, int)
        self.form, self.groups = form, groups
        self.group_bytes = form.group_words * self.step_bytes
        self.unit_bytes = form.unit * kernel.columns * form.bits // 8
        self.share_decoding(self.tile_rows, _MOST_TILES)
        levels, function = np.array(form.levels, F32).tobytes(), emitter.function
        self._levels = function.memory(function.constant(levels)) if levels else None

    def share_decoding(self, tile_rows: int, most_tiles: int) -> None:
        rows = self.geometry.row_count
        tiles = -(-rows // tile_rows) if isinstance(rows, int) else most_tiles
        self.tile_rows, self.rows = tile_rows, tile_rows * -(-tiles // -(-tiles // most_tiles))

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

    def one_by_one(self, block: Block) -> None:
        with self.code.loop(block.rows) as row:
            self.single_row(block, row)

    def counted_rows(self, block: Block) -> Value:
        """Those that decide whether to go one by one."""
        return block.rows

    def multiply(self, block: Block) -> None:
        rows = self.geometry.row_count
        if not isinstance(rows, int):
            is_few = self.counted_rows(block) <= self.most_single_rows
            self.code.either(is_few, lambda: self.one_by_one(block), lambda: self.many_rows(block))
        elif rows <= self.most_single_rows:
            self.one_by_one(block)
        else:
            self.many_rows(block)

    def group_start(self, block: Block, panel: Value, group: Value) -> Value:
        return ((block.first_panel + panel) * self.groups + group) * self.group_bytes

    def unit_start(self, group_start: Value, unit: Index) -> Value:
        return group_start + (unit * self.unit_bytes + self.form.header_words * self.step_bytes)

    def fetch_ahead(self, start: Value, size: int) -> None:
        fetch_in_streams(self.weights, start, size, self.emitter.isa.fetch_streams)
        for line in range(0, size, _LINE):
            self.weights.prefetch(start + (line + _PREFETCH_BYTES))

    def scales(self, start: Value, vector: int) -> Value:
        scales = self.packed_word(start, 0, vector).bits_as(F32)
        return scales * 256.0 if self.form.number == FLOAT8[0] else scales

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

    def _shift(self, term: int) -> int:
        """Of a code within its word: a packed word if there is one plane, and else a quad."""
        is_packed = len(self.form.planes) == 1
        return 8 * (term % QUAD) + is_packed * next(self.form.fields(term // QUAD))[1]

    def _stays(self, term: int) -> bool:
        """Whether one row masks the code where it lies, and scales its data down instead."""
        form = self.form
        return bool(form.planes) and not form.levels and self._shift(term) + form.bits < 32

    def values(self, unit: Value, term: int, vector: int, *, in_place: bool = False) -> Value:
        """One term of each column, as floats, before any zero point or scale."""
        form, lanes = self.form, self.kernel.n
        if not form.planes:
            start = unit + (term * self.kernel.columns + vector * lanes) * form.number.itemsize
            if form.number not in FLOAT8:
                return convert(self.weights.load(start, form.number, lanes), form.number, F32)
            # As float16 with the same bits. That is 256 times too small for four bits of exponent.
            bits = self.weights.load(start, I8, lanes).to(I16).bits_as(U16)
            return self.code.from_half(
                bits << 7 & 0xBF80 if form.number == FLOAT8[0] else bits << 8
            )
        if len(form.planes) == 1:
            word = self.packed_word(unit, next(form.fields(term // QUAD))[0], vector)
        else:
            word = self.quad(unit, term // QUAD, vector)
        shift, mask = self._shift(term), 2**form.bits - 1
        if self._levels:
            return self.emitter.isa.pick_floats(self._levels, word >> shift)
        code = word & mask << shift if in_place and self._stays(term) else word >> shift & mask
        return code.bits_as(I32).to(F32)

    def variables(self, count: int, dtype: DType | None = None) -> list[Variable]:
        zero = self.code.constant(0, dtype or self.node.dtype).spread(self.kernel.n)
        return [Variable(self.code, zero) for _ in range(count)]

    def many_rows(self, block: Block) -> None:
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
