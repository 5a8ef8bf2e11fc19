"""The one schedule of every product: tiles of sums in registers, then the epilogue on whole rows.

A convolution is a product whose rows are windows, read in place. A block of weights stays in the
second-level cache while the rows pass over it, and the next block is fetched meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable

from qcompile.ir.arithmetic import Loop, ceil_divide, maximum, minimum, remainder
from qcompile.ir.polynomial import Dim
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.values import Index, Value, unsigned_divided
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.cpu.pieces import ENOUGH_STEPS, divides_evenly, piece_count
from qcompile.lowering.cpu.products.tile_loop import Block, TileLoop
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.instruction import WORD

_MOST_BLOCK_COLUMNS = 256
_FEWEST_BLOCKS = 32
_FEWEST_BLOCK_ROWS = 64
_RESULT_WEIGHT = 4  # a byte that another core wrote costs as much as four that are only read
_ROWS_PER_READ = 12
_TERMS_PER_PIECE = 1 << 18
_EPILOGUE_TERMS = 32  # finishing a sum takes about as long as this many of its terms
# The next block of weights is fetched during this many tiles.
_PREFETCHING_TILES = 8


class ProductSchedule:
    def __init__(self, builder: KernelBuilder, loop: TileLoop, isa: InstructionSet) -> None:
        self._builder, self._loop, self._isa = builder, loop, isa
        self._geometry, self._kernel = geometry, kernel = loop.geometry, loop.kernel
        self._row_count, self._rows, self._panels = geometry.row_count, loop.rows, loop.panels
        typical = builder.typical.integer
        tiles = typical(ceil_divide(self._row_count, loop.tile_rows))
        self._fetching_tiles = min(1 << max(tiles.bit_length() - 1, 0), _PREFETCHING_TILES)
        self._block_panels = self._panels_per_block(
            max(typical(geometry.words), 1) * kernel.row_bytes,
            max(typical(geometry.batch[0] * ceil_divide(self._row_count, self._rows)), 1),
        )
        weight_bytes = typical(loop.node.inputs[1].type.nbytes)
        data_bytes, result_bytes = (
            typical(x.type.nbytes) for x in (loop.node.inputs[0], builder.result)
        )
        self._is_weight_heavy = weight_bytes > data_bytes
        # Threads split whichever is larger, the weights or the rows, and each reads all of the
        # other. Rows count with their results, which the next kernel then finds in its own cache.
        if weight_bytes <= data_bytes + result_bytes * _RESULT_WEIGHT:
            self._block_tiles = max(_FEWEST_BLOCK_ROWS // self._rows, 1)
        else:
            row_bytes = max(typical(geometry.rows[-1][1]) * kernel.data.itemsize, 1)
            tiles_in_cache = isa.second_level_bytes * 3 // 8 // (row_bytes * self._rows)
            self._block_tiles = 4 * max(tiles_in_cache, _PREFETCHING_TILES)

    def _panels_per_block(self, sum_bytes: int, bands: int) -> int:
        """Each block meets `bands` sets of rows."""
        width = self._kernel.columns
        if self._loop.streams_weights:  # a block need only be small enough to share
            assert isinstance(self._panels, int)
            return min(
                max(self._panels // _FEWEST_BLOCKS, 32 // width),
                _MOST_BLOCK_COLUMNS // width,
                self._panels,
            )
        cached = min(self._isa.second_level_bytes // 4 // sum_bytes, _MOST_BLOCK_COLUMNS)
        most = (
            max(cached * self._loop.block_widening, self._loop.fewest_block_columns, width) // width
        )
        if not isinstance(self._panels, int):
            return most
        shareable = self._panels * bands // ENOUGH_STEPS
        most = min(most, max(shareable, self._loop.fewest_block_columns // width, 1))
        if self._panels <= most:
            return self._panels
        sizes = range(most, (most - 1) // 2, -1)
        whole = [n for n in sizes if self._panels % n == 0 and n * width % 32 == 0]
        shared = (n for n in whole if divides_evenly(self._panels // n * bands))
        return next(shared, whole[0] if whole and whole[0] * 2 > most else most)

    def _row_starts(self, batch: Loop, first_row: Value) -> Callable[[Index], Value]:
        """Where each row of a tile lies in the data."""
        geometry, emitter, code = self._geometry, self._loop.emitter, self._loop.code
        row = self._builder.expander.loop(self._row_count)

        def start_of(at: Index) -> Value:
            with emitter.at(row, (first_row + at).at_most(emitter.index(self._row_count - 1))):
                return emitter.index_value(geometry.row_start(batch.value, row.value))

        if all(isinstance(extent, int) for extent, _ in geometry.rows[1:]):
            return start_of
        # Dividing by a symbolic size is slow, and most tiles lie within one line of the image.
        (length, stride), starts = geometry.rows[-1], code.stack_words(self._rows)

        def in_line() -> None:
            first, step = start_of(0), emitter.index(stride * geometry.data.itemsize)
            for at in range(self._rows):
                starts.store(at, first + step * at)

        def one_by_one() -> None:
            with code.loop(code.opaque(self._rows)) as at:
                starts.store(at, start_of(at))

        with emitter.at(row, first_row):
            left = emitter.index_value(length - remainder(row.value, length))
        code.either(left >= self._rows, in_line, one_by_one)
        return starts.load

    def _band(self, number: Dim, count: Dim) -> tuple[Value, Value]:
        """Its first row and its number of rows. Bands of several tiles are about equally high."""
        index, height = self._loop.emitter.index_value, self._loop.tile_rows
        if self._rows == height:
            first = index(number * height)
            return first, (index(self._row_count) - first).at_most(height)
        tiles = index(ceil_divide(self._row_count, height))
        first, stop = (
            unsigned_divided(index(number + end) * tiles, index(count)) * height for end in (0, 1)
        )
        return first, stop.at_most(index(self._row_count)) - first

    def write(self) -> None:
        geometry, emitter, result = self._geometry, self._loop.emitter, self._builder.result
        code, new_loop = emitter.code, self._builder.expander.loop
        width = self._block_panels * self._kernel.columns
        tiles = ceil_divide(self._row_count, self._rows)
        row_blocks = maximum(ceil_divide(tiles, self._block_tiles), 1)
        batch, row_block = new_loop(geometry.batch[0]), new_loop(row_blocks)
        block, tile = (
            new_loop(ceil_divide(geometry.columns, width)),
            new_loop(ceil_divide(tiles, row_blocks)),
        )
        row, column = new_loop(self._row_count), new_loop(geometry.columns)
        sums = emitter.function.scratch(self._rows * width * WORD)

        order = (row, batch, column) if geometry.interleaved else (batch, row, column)
        epilogue = Epilogue(emitter, self._builder, self._loop.node, order)
        outer = [row_block, batch] if geometry.interleaved else [batch, row_block]

        with emitter.shared_out([*outer, block, tile]):
            number = emitter.index_value(tile.value)
            first_row, rows = self._band(
                row_block.value * tile.extent + tile.value, row_blocks * tile.extent
            )

            with code.when(rows > 0), emitter.guarded():
                is_whole = isinstance(geometry.columns, int) and (
                    geometry.columns % width == 0 or geometry.columns < width
                )
                columns = minimum(
                    geometry.columns - (0 if is_whole else block.value * width), width
                )
                first_panel = batch.value * self._panels + block.value * self._block_panels
                panels = ceil_divide(columns, self._kernel.columns)
                self._loop.multiply(
                    Block(
                        self._row_starts(batch, first_row),
                        first_row,
                        rows,
                        emitter.index_value(first_panel),
                        emitter.index(panels),
                        self._block_panels,
                        sums,
                        number * (self._rows // self._loop.tile_rows),
                        self._fetching_tiles if self._is_weight_heavy else 0,
                        emitter.index_value(batch.extent * self._panels - first_panel - panels),
                    )
                )
                first_column, count = emitter.index(block.value * width), emitter.index(columns)
                with code.loop(rows) as at_row, emitter.at(row, first_row + at_row):
                    epilogue.finish(sums, at_row * width, first_column, count)
        # Reading a weight from memory takes as long as multiplying several rows by it.
        weighted = maximum(self._row_count, _ROWS_PER_READ)
        each = geometry.words * WORD + _EPILOGUE_TERMS  # a word of bytes or of one float alike
        terms = geometry.batch[0] * weighted * geometry.columns * each
        loop, lower = self._loop, " or ".join(map(str, self._loop.lower_heights))
        self._builder.add(
            emitter.function.launch(piece_count(terms, _TERMS_PER_PIECE), result.type.size),
            f"{loop.name}, {loop.tile_rows} x {loop.tile_panels * self._kernel.columns} tiles"
            + f", the last of {lower} {'row' if lower == '1' else 'rows'}" * bool(lower),
        )
