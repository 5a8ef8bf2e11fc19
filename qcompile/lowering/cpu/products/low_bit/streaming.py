"""What the routes for narrow weights share.

A few rows decode each weight as it comes from memory. More rows share a piece of decoded weights
that stays in the first-level cache. Each call chooses by its own number of rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from qcompile.ir.graph import Node
from qcompile.ir.types import DType
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import Microkernel
from qcompile.lowering.cpu.products.fetching import fetch_in_streams
from qcompile.lowering.cpu.products.low_bit.decoding import Decoding, Group, WholeCodes
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.weights.layout import Layout

_MOST_TILES = 22
_PREFETCH_BYTES = 2048
_LINE = 64


class StreamingLoop(TileLoop, ABC):
    streams_weights = True
    most_single_rows: int
    piece_terms: int  # how many terms of a panel are decoded together

    def __init__(
        self,
        emitter: CpuEmitter,
        node: Node,
        kernel: Microkernel,
        layout: Layout,
        whole: WholeCodes | None = None,
    ) -> None:
        super().__init__(emitter, node, kernel)
        self.layout, self.form, self.groups = layout, layout.form, layout.groups
        self.name = layout.form.title
        # A group's share of its panel, headers included.
        self.group_bytes = -(-layout.panel_bytes // layout.groups)
        self.share_decoding(self.tile_rows, _MOST_TILES)
        self.decoding = Decoding(emitter, self.weights, layout, kernel.n, whole)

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
    def decode(self, group: Group, decoded: Memory, place: Value) -> None:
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

    def group_at(self, block: Block, panel: Value, number: Value) -> Group:
        return self.decoding.group(block.first_panel + panel, number)

    def progress(self, group: Group) -> Value:
        """About how far the weights have been read when this group's turn comes."""
        return group.panel + group.number * self.group_bytes

    def fetch_ahead(self, start: Value, size: int) -> None:
        fetch_in_streams(self.weights, start, size, self.emitter.isa.fetch_streams)
        for line in range(0, size, _LINE):
            self.weights.prefetch(start + (line + _PREFETCH_BYTES))

    def variables(self, count: int, dtype: DType | None = None) -> list[Variable]:
        zero = self.code.constant(0, dtype or self.node.dtype).spread(self.kernel.n)
        return [Variable(self.code, zero) for _ in range(count)]

    def many_rows(self, block: Block) -> None:
        code, together = self.code, self.piece_terms // self.layout.group
        decoded = self.emitter.function.scratch(together * self.decoded_bytes)
        tiles = (block.rows + (self.tile_rows - 1)) / self.tile_rows
        with (
            code.loop(-(-self.groups // together), step=together) as first,
            code.loop(code.opaque(block.panels)) as panel,
        ):
            count = (self.groups - first).at_most(together)
            with code.loop(count) as number:
                group = self.group_at(block, panel, first + number)
                ahead = self.progress(group) + self.layout.panel_bytes
                for line in range(0, self.group_bytes, _LINE):
                    self.weights.prefetch(ahead + line, level=2)
                self.decode(group, decoded, number * self.decoded_bytes)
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
