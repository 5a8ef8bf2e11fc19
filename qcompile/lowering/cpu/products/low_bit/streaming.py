"""What the routes for narrow weights share.

A few rows decode each weight in registers, as it comes from memory. More rows share a piece of
decoded weights that stays in the first-level cache. Each call chooses by its own number of rows.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from qcompile.ir.graph import Node
from qcompile.ir.types import DType
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import Index, Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import Microkernel
from qcompile.lowering.cpu.products.fetching import fetch_for_few_rows
from qcompile.lowering.cpu.products.low_bit.decoding import Decoding, Group, WholeCodes
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.weights.layout import Layout

_MOST_TILES = 22
_LINE = 64


class StreamingLoop(TileLoop, ABC):
    streams_weights = True
    # The heights of the tiles that decode in registers, each with the most rows that take it.
    direct_tiles: tuple[tuple[int, float], ...]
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
        self.name, self.piece_groups = layout.form.title, self.piece_terms // layout.group
        # A group's share of its panel, headers included.
        self.group_bytes = -(-layout.panel_bytes // layout.groups)
        self.share_decoding(self.tile_rows, _MOST_TILES)
        self.decoding = Decoding(emitter, self.weights, layout, kernel.n, whole)

    def share_decoding(self, tile_rows: int, most_tiles: int) -> None:
        rows = self.geometry.row_count
        tiles = -(-rows // tile_rows) if isinstance(rows, int) else most_tiles
        self.tile_rows, self.rows = tile_rows, tile_rows * -(-tiles // -(-tiles // most_tiles))

    @abstractmethod
    def direct(self, block: Block, height: int) -> None:
        """All the rows, in tiles of this height."""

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
    ) -> Iterator[Value]:
        """`count` groups, from the `first` on, by the rows of data at `starts`.

        It yields each group's number, in the loop over them.
        """

    @contextmanager
    def tiles_of(self, block: Block, height: int) -> Iterator[tuple[Value, list[Value]]]:
        """Gives each one's first row, and where each of its rows lies in the data."""
        with self.code.loop((block.rows + (height - 1)) / height, step=height) as row:
            yield row, [block.start_of(row + at) for at in range(height)]

    def counted_rows(self, block: Block) -> Value:
        """Those that decide the kind of tile."""
        return block.rows

    def multiply(self, block: Block) -> None:
        self._by_rows(block, self.direct_tiles)

    def _by_rows(self, block: Block, tiles: Sequence[tuple[int, float]]) -> None:
        if not tiles:
            return self.many_rows(block)
        (height, most), rows = tiles[0], self.geometry.row_count
        otherwise = partial(self._by_rows, block, tiles[1:])
        if isinstance(rows, int):  # then the sums have no room for rows that are not there
            height = next(n for n in range(height, 0, -1) if self.rows % n == 0)
        own = partial(self.direct, block, height)
        if isinstance(rows, int) or most == math.inf:
            return own() if most == math.inf or rows <= most else otherwise()  # type: ignore[operator]
        return self.code.either(self.counted_rows(block) <= int(most), own, otherwise)

    def group_at(self, block: Block, panel: Value, number: Value) -> Group:
        return self.decoding.group(block.first_panel + panel, number)

    def progress(self, group: Group) -> Value:
        """About how far the weights have been read when this group's turn comes."""
        return group.panel + group.number * self.group_bytes

    def fetch_ahead(self, start: Value, size: int) -> None:
        fetch_for_few_rows(self.weights, start, size, self.emitter.isa.fetch_streams)

    def fetch_next_panel(self, start: Value, turn: Value, share: Value) -> None:
        """The tiles that multiply a panel take turns to fetch the next, for two or more tiles.

        Fetched all at once, it would leave the multipliers idle.
        """
        place = start + self.layout.panel_bytes + turn * share
        for line in range(0, -(-self.group_bytes // 2), _LINE):
            self.weights.prefetch(place + (share - 1).at_most(line), level=2)

    def share_of(self, tiles: Value) -> Value:
        """The bytes that each of these fetches for a group."""
        return (tiles + (self.group_bytes - 1)) / tiles.at_least(1)

    def variables(self, count: int, dtype: DType | None = None) -> list[Variable]:
        zero = self.code.constant(0, dtype or self.node.dtype).spread(self.kernel.n)
        return [Variable(self.code, zero) for _ in range(count)]

    def many_rows(self, block: Block) -> None:
        code, together = self.code, self.piece_groups
        decoded = self.emitter.function.scratch(together * self.decoded_bytes)
        tiles = (block.rows + (self.tile_rows - 1)) / self.tile_rows
        share = self.share_of(tiles)
        with (
            code.loop(-(-self.groups // together), step=together) as first,
            code.loop(code.opaque(block.panels)) as panel,
        ):
            count = (self.groups - first).at_most(together)
            with code.loop(count) as number:
                group = self.group_at(block, panel, first + number)
                self.decode(group, decoded, number * self.decoded_bytes)
            start = self.progress(self.group_at(block, panel, first))
            with code.loop(tiles) as turn:
                row = turn * self.tile_rows
                starts = [block.start_of(row + at) for at in range(self.tile_rows)]
                tile = [self.variables(self.kernel.vectors) for _ in starts]
                for number in self.multiply_decoded(tile, starts, decoded, first, count):
                    self.fetch_next_panel(start, turn * count + number, share)
                self.keep_piece(tile, block, row, panel, first)

    def keep_piece(self, tile: Tile, block: Block, row: Index, panel: Value, first: Value) -> None:
        """Earlier pieces are added last, so that no running total is longer than one."""
        with self.code.when(first > 0):
            for at, variables in enumerate(tile):
                for vector, variable in enumerate(variables):
                    place = self.place(block, row + at, panel, vector)
                    variable.set(
                        variable.get() + block.sums.load(place, variable.dtype, variable.lanes)
                    )
        self.keep(tile, block, row, panel)
