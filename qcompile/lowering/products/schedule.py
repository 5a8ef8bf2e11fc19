"""The one schedule of every product: tiles of sums in registers, then the epilogue on whole rows.

A convolution is a product whose rows are windows, read in place. A block of weights stays in the
second-level cache while the rows pass over it, and the next block is fetched meanwhile.
"""

from __future__ import annotations

from qcompile.ir.arithmetic import ceil_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Substitution, product
from qcompile.lowering.emit import Emitter
from qcompile.lowering.expand import Expander
from qcompile.lowering.products.clipped_steps import ClippedSteps
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.low_bit_steps import LowBitSteps
from qcompile.lowering.products.microkernels import PAIRED, WORD
from qcompile.lowering.products.product import Product
from qcompile.lowering.products.steps import Block, PairedSteps, Steps
from qcompile.lowering.routine import Launch, Routine
from qcompile.lowering.schedules.loops import piece_count, shared_out
from qcompile.lowering.tir import Index, Value

_WEIGHT_BLOCK_BYTES = 128 << 10
_DATA_BLOCK_BYTES = 192 << 10
_MOST_BLOCK_COLUMNS = 256
_FEWEST_BLOCKS = 32
_ROWS_PER_READ = 12
_TERMS_PER_PIECE = 1 << 19
# The next block of weights is fetched during this many tiles.
_PREFETCHING_TILES = 8


class ProductSchedule:
    def __init__(
        self, routine: Routine, expander: Expander, node: Node, typical: Substitution
    ) -> None:
        assert isinstance(node.op, Product)
        self._node, self._op, self._kernel = node, node.op, node.op.kernel
        self._routine, self._expander, self._code = routine, expander, routine.code
        self._emitter = Emitter(routine)
        op, kernel = self._op, self._kernel
        self._row_count = product([extent for extent, _ in op.rows])
        kind = ClippedSteps if kernel.group else PairedSteps if kernel is PAIRED else Steps
        kind = LowBitSteps if op.format else kind
        self._steps = kind(self._emitter, node, self._row_count)
        self._rows = self._steps.rows
        tiles = typical.integer(ceil_divide(self._row_count, self._steps.tile_rows))
        self._stages = min(1 << max(tiles.bit_length() - 1, 0), _PREFETCHING_TILES)
        self._words, self._panels = op.words, op.panels
        self._block_panels = self._panels_per_block(max(typical.integer(self._words), 1) * WORD)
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
        if self._op.format:  # the weights pass once, so a block need only be small enough to share
            assert isinstance(self._panels, int)
            return min(
                max(self._panels // _FEWEST_BLOCKS, 32 // width),
                _MOST_BLOCK_COLUMNS // width,
                self._panels,
            )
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
        name = self._op.format or self._kernel.name
        return f"{name}, {self._steps.tile_rows} x {self._kernel.columns} tiles"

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
            number = emitter.index_value(tile.value)
            first_row = emitter.index_value(
                (row_block.value * tile.extent + tile.value) * self._rows
            )
            rows = (emitter.index_value(self._row_count) - first_row).at_most(self._rows)

            def start_of(at: Index) -> Value:
                with emitter.at(row, (first_row + at).at_most(emitter.index(self._row_count - 1))):
                    return emitter.index_value(op.row_start(batch.value, row.value))

            with code.when(rows > 0), emitter.guarded():
                is_whole = isinstance(op.columns, int) and (
                    op.columns % width == 0 or op.columns < width
                )
                columns = minimum(op.columns - (0 if is_whole else block.value * width), width)
                self._steps.multiply(
                    Block(
                        start_of,
                        rows,
                        emitter.index_value(
                            batch.value * self._panels + block.value * self._block_panels
                        ),
                        emitter.index(ceil_divide(columns, self._kernel.columns)),
                        self._block_panels,
                        sums,
                        number * (self._rows // self._steps.tile_rows),
                        self._stages if self._is_weight_heavy else 0,
                    )
                )
                first_column, count = emitter.index(block.value * width), emitter.index(columns)
                with code.loop(rows) as at_row, emitter.at(row, first_row + at_row):
                    epilogue.finish(sums, at_row * width, first_column, count)
        # Reading a weight from memory takes as long as multiplying several rows by it.
        weighted = maximum(self._row_count, _ROWS_PER_READ)
        terms = op.batch[0] * weighted * op.columns * self._words * self._kernel.depth
        return self._routine.launch(piece_count(terms, _TERMS_PER_PIECE), result.type.size)
