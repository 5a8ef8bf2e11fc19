"""The one schedule of every product: tiles of sums in registers, then the epilogue on whole rows.

A convolution is a product whose rows are windows, read in place. A block of weights stays in the
second-level cache while the rows pass over it, and the next block is fetched meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from qcompile.ir.arithmetic import ceil_divide, maximum, minimum, split_index
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Substitution, product, total
from qcompile.ir.types import I32, I64
from qcompile.lowering.emit import Emitter
from qcompile.lowering.expand import Expander
from qcompile.lowering.fusion import without_reshapes
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.microkernels import PAIRED, WORD, add_pairs, byte_pairs
from qcompile.lowering.products.prepare import ROW_SHIFT, Product
from qcompile.lowering.routine import Launch, Routine
from qcompile.lowering.schedules.loops import piece_count, shared_out
from qcompile.lowering.tir import Index, Value, Variable, unsigned_divided

_WEIGHT_BLOCK_BYTES = 128 << 10
_DATA_BLOCK_BYTES = 192 << 10
_MOST_BLOCK_COLUMNS = 256
_TERMS_PER_PIECE = 1 << 19
# The next block of weights is fetched during this many tiles.
_PREFETCHING_TILES = 8


def _tile_rows(most: int, count: Dim) -> int:
    """A shorter tile loads more for each multiply, but may leave fewer rows idle."""
    if not isinstance(count, int):
        return most
    heights = range(most, max(most - 3, 2), -1)
    return min(count, min(heights, key=lambda rows: -(-count // rows) * (rows + 0.25)))


class ProductSchedule:
    def __init__(
        self, routine: Routine, expander: Expander, node: Node, typical: Substitution
    ) -> None:
        assert isinstance(node.op, Product)
        self._node, self._op, self._kernel = node, node.op, node.op.kernel
        self._routine, self._expander, self._code = routine, expander, routine.code
        self._emitter = Emitter(routine)
        self._data, self._weights, *self._tables = (
            routine.memory(without_reshapes(x)) for x in node.inputs
        )
        op, kernel = self._op, self._kernel
        self._row_count = product([extent for extent, _ in op.rows])
        self._rows = _tile_rows(kernel.rows, self._row_count)
        tiles = typical.integer(ceil_divide(self._row_count, self._rows))
        self._stages = min(1 << max(tiles.bit_length() - 1, 0), _PREFETCHING_TILES)
        self._words = product([extent for extent, _ in op.taps]) * ceil_divide(op.run, kernel.depth)
        self._panels = ceil_divide(op.columns, kernel.columns)
        sum_bytes = max(typical.integer(self._words), 1) * WORD
        self._block_panels = self._panels_per_block(sum_bytes)
        # Threads split whichever operand is larger, and each reads all of the other.
        self._is_weight_heavy = typical.integer(
            op.batch[0] * op.columns * self._words * WORD
        ) > typical.integer(node.inputs[0].type.nbytes)
        row_bytes = max(typical.integer(op.rows[-1][1]) * kernel.data.itemsize, 1)
        self._block_tiles = max(
            _DATA_BLOCK_BYTES // (row_bytes * self._rows), _PREFETCHING_TILES
        ) * (4 if self._is_weight_heavy else 1)

    def _panels_per_block(self, sum_bytes: int) -> int:
        width = self._kernel.columns
        most = max(
            min(_WEIGHT_BLOCK_BYTES // sum_bytes, _MOST_BLOCK_COLUMNS) // width, 32 // width, 1
        )
        if not isinstance(self._panels, int):
            return most
        if self._panels <= most:
            return self._panels
        even = (
            n for n in range(most, most // 2, -1) if self._panels % n == 0 and n * width % 32 == 0
        )
        return next(even, most)

    def __str__(self) -> str:
        return f"{self._kernel.name}, {self._rows} x {self._kernel.columns} tiles"

    def launch(self, result: Node) -> Launch:
        """`result` is the product, or an elementwise function of it."""
        op, code, emitter, new_loop = self._op, self._code, self._emitter, self._expander.loop
        width = self._block_panels * self._kernel.columns
        tiles = ceil_divide(self._row_count, self._rows)
        row_blocks = maximum(ceil_divide(tiles, self._block_tiles), 1)
        batch, row_block = new_loop(op.batch[0]), new_loop(row_blocks)
        block, tile = (
            new_loop(ceil_divide(op.columns, width)),
            new_loop(ceil_divide(tiles, row_blocks)),
        )
        row, column = new_loop(self._row_count), new_loop(op.columns)
        sums = code.stack(self._rows * width * WORD)

        order = (row, batch, column) if op.interleaved else (batch, row, column)
        epilogue = Epilogue(emitter, self._expander, self._node, result, order)
        outer = [row_block, batch] if op.interleaved else [batch, row_block]

        with shared_out(emitter, [*outer, block, tile]):
            first_row = self._emitter.index_value(
                (row_block.value * tile.extent + tile.value) * self._rows
            )
            rows_left = self._emitter.index_value(self._row_count) - first_row
            with code.when(rows_left > 0), emitter.guarded():
                starts = []
                for at in range(self._rows):  # a tile past the end repeats the last row
                    with emitter.at(
                        row,
                        (first_row + at).at_most(self._emitter.index_value(self._row_count - 1)),
                    ):
                        starts.append(
                            self._emitter.index_value(self._row_start(batch.value, row.value))
                        )
                first_panel = self._emitter.index_value(block.value * self._block_panels)
                whole = isinstance(op.columns, int) and (
                    op.columns % width == 0 or op.columns < width
                )
                count = emitter.index(
                    minimum(op.columns, width)
                    if whole
                    else minimum(op.columns - block.value * width, width)
                )
                panels = (
                    self._block_panels
                    if whole
                    else unsigned_divided(
                        code.value(count) + (self._kernel.columns - 1), self._kernel.columns
                    )
                )
                stage = self._emitter.index_value(tile.value).at_most(self._stages - 1)
                with code.loop(panels) as panel:
                    tile_sums = self._tile(
                        starts, self._emitter.index_value(batch.value), first_panel + panel, stage
                    )
                    for at, vectors in enumerate(tile_sums):
                        for number, vector in enumerate(vectors):
                            offset = at * width + number * self._kernel.lanes
                            sums.store((panel * self._kernel.columns + offset) * WORD, vector.get())

                first_column = first_panel * self._kernel.columns
                with (
                    code.loop(rows_left.at_most(self._rows)) as at_row,
                    emitter.at(row, first_row + at_row),
                ):
                    epilogue.finish(sums, at_row * width, first_column, count)
        terms = result.type.size * self._words * self._kernel.depth
        return self._routine.launch(piece_count(terms, _TERMS_PER_PIECE), result.type.size)

    def _row_start(self, batch: Dim, row: Dim) -> Dim:
        extents, strides = zip(*self._op.rows, strict=True)
        offsets = (
            at * stride for at, stride in zip(split_index(row, extents), strides, strict=True)
        )
        return (batch * self._op.batch[1] + total(offsets)) * self._kernel.data.itemsize

    def _tile(
        self, starts: Sequence[Value], batch: Value, panel: Value, stage: Value
    ) -> list[list[Variable]]:
        kernel, code = self._kernel, self._code
        zero = code.constant(0, kernel.sums).spread(kernel.lanes)
        sums = [[Variable(code, zero) for _ in range(kernel.vectors)] for _ in starts]
        (self._paired_steps if kernel is PAIRED else self._plain_steps)(
            sums, starts, batch, panel, stage
        )
        return sums

    def _word(self, offset: Value) -> Value:
        return self._data.load(offset, I32).spread(self._kernel.lanes).bits_as(self._kernel.data)

    def _vectors(self, offset: Value) -> list[Value]:
        kernel = self._kernel
        size = kernel.lanes * WORD
        return [
            self._weights.load(offset + at * size, kernel.weights, kernel.lanes * kernel.depth)
            for at in range(kernel.vectors)
        ]

    def _step(
        self, sums: list[list[Variable]], starts: Sequence[Value], offset: Index, weights: Value
    ) -> None:
        vectors = self._vectors(weights)
        for row, start in zip(sums, starts, strict=True):
            word = self._word(start + offset)
            for variable, vector in zip(row, vectors, strict=True):
                variable.set(self._kernel.step(variable.get(), word, vector))

    def _prefetcher(self, first: Value, size: Value, stage: Value) -> Callable[[Value], None]:
        """Each of the first tiles fetches its share of the panel that lies one block on."""
        start = first + size * self._block_panels + stage * unsigned_divided(size, self._stages)
        return lambda done: self._weights.prefetch(
            start + unsigned_divided(done, self._stages), level=2
        )

    def _plain_steps(
        self,
        sums: list[list[Variable]],
        starts: Sequence[Value],
        batch: Value,
        panel: Value,
        stage: Value,
    ) -> None:
        op, kernel, code, emitter = self._op, self._kernel, self._code, self._emitter
        step_bytes = kernel.columns * WORD
        first = batch * emitter.index(self._panels * self._words * step_bytes)
        first += panel * emitter.index(self._words * step_bytes if op.in_panels else step_bytes)
        pitch = emitter.index(step_bytes if op.in_panels else self._panels * step_bytes)
        prefetch = self._prefetcher(
            first, self._emitter.index_value(self._words * step_bytes), stage
        )
        with ExitStack() as loops:
            offset, number = code.constant(0), code.constant(0)
            for extent, stride in (*op.taps, (ceil_divide(op.run, kernel.depth), kernel.depth)):
                if extent != 1:
                    at = loops.enter_context(code.loop(emitter.index(extent)))
                    offset += at * emitter.index(stride * kernel.data.itemsize)
                    number = number * emitter.index(extent) + at
            if op.in_panels and self._is_weight_heavy:
                prefetch(number * step_bytes)
            self._step(sums, starts, offset, first + number * pitch)

    def _paired_steps(
        self,
        sums: list[list[Variable]],
        starts: Sequence[Value],
        batch: Value,
        panel: Value,
        stage: Value,
    ) -> None:
        code, (offsets, table) = self._code, self._tables
        entry = (batch * self._emitter.index(self._panels) + panel) * (3 * WORD)
        first, pairs, singles = (table.load(entry + at * WORD, I32).to(I64) for at in range(3))
        dtype, step_bytes = self._node.inputs[2].dtype, self._kernel.columns * WORD
        prefetch = self._prefetcher(first * step_bytes, (pairs * 2 + singles) * step_bytes, stage)

        def offset_of(step: Value) -> Value:
            offset = offsets.load(step * dtype.itemsize, dtype).to(I64)
            if (
                self._op.taps
                and self._op.taps[0][0] != 1
                and not isinstance(pitch := self._op.taps[0][1], int)
            ):
                offset += (offset >> ROW_SHIFT) * self._emitter.index_value(
                    pitch - (1 << ROW_SHIFT)
                )
            return offset

        with code.loop(pairs, first, 2) as step:
            if self._is_weight_heavy:
                prefetch((step - first) * step_bytes)
            both = [
                (offset_of(step + at), self._vectors((step + at) * step_bytes)) for at in (0, 1)
            ]
            for row, start in zip(sums, starts, strict=True):
                words = [self._word(start + offset) for offset, _ in both]
                for at, variable in enumerate(row):
                    one, other = (
                        byte_pairs(word, vectors[at])
                        for word, (_, vectors) in zip(words, both, strict=True)
                    )
                    variable.set(add_pairs(variable.get(), one + other))
        with code.loop(singles, first + pairs * 2) as step:
            if self._is_weight_heavy:
                prefetch((step - first) * step_bytes)
            self._step(sums, starts, offset_of(step), step * step_bytes)
