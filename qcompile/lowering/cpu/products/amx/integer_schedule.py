"""The schedule of an integer product on a matrix unit.

Rows are cut into strips that lie evenly spaced in the data, so windows are still read in place.
A tile is two strips by one panel of weights.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import NamedTuple

from qcompile.ir.arithmetic import Loop, ceil_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.views import without_reshapes
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.values import Index, Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet, Matrix, MatrixUnit
from qcompile.lowering.cpu.pieces import ENOUGH_STEPS, piece_count
from qcompile.lowering.cpu.products.fetching import fetch_in_streams
from qcompile.lowering.cpu.products.tile_loop import walk
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.geometry import Geometry, Product
from qcompile.lowering.products.instruction import WORD

_MOST_BLOCK_COLUMNS = 256
_RESULT_WEIGHT = 4  # a byte that another core wrote costs as much as four that are only read
_PREFETCH_BYTES, _BLOCK_STREAMS = 4096, 4
_ROWS_PER_READ = 128
_TERMS_PER_PIECE = 1 << 20
_EPILOGUE_TERMS = 256  # finishing a sum takes about as long as this many of its terms
_TILE_ROWS, _LINE = 2 * MatrixUnit.ROWS, MatrixUnit.COLUMNS * WORD


def step_bytes(run: Dim) -> int:
    """The longest step that divides a run."""
    most = MatrixUnit.ROW_BYTES
    return next(n for n in range(most, 0, -WORD) if run % n == 0) if isinstance(run, int) else most


class Strips:
    """Each line of an image, or a matmul's rows, in strips of one height. The last may overlap."""

    def __init__(self, geometry: Geometry) -> None:
        self.line, self.stride = next(
            (axis for axis in reversed(geometry.rows) if axis[0] != 1), geometry.rows[-1]
        )
        self.each = ceil_divide(self.line, MatrixUnit.ROWS)
        self.height = minimum(self.line, MatrixUnit.ROWS)
        if isinstance(self.line, int) and isinstance(self.each, int) and self.each:
            self.height = -(-self.line // self.each)
        extents = [extent for extent, _ in geometry.rows]
        extents.remove(self.line)
        self.count = product(extents) * self.each


class _Strip(NamedTuple):
    row: Value
    start: Value  # in the data
    repeated: Value  # how many of its rows the strip before has too


class MatrixSchedule:
    def __init__(
        self, builder: KernelBuilder, node: Node, isa: InstructionSet, vectors: int
    ) -> None:
        assert isinstance(node.op, Product) and isa.matrix_unit
        self._builder, self._node, self._vectors = builder, node, vectors
        self._geometry, self._in_panels = node.op.geometry, node.op.variant
        self._emitter = emitter = CpuEmitter(isa)
        self._code, self._strips = emitter.code, Strips(self._geometry)
        self._data, self._weights = (
            emitter.function.memory(without_reshapes(x)) for x in node.inputs
        )
        self._depth, self._width = step_bytes(self._geometry.run), vectors * MatrixUnit.COLUMNS
        self._panels = ceil_divide(self._geometry.columns, self._width)
        self._tiles = ceil_divide(self._strips.count, 2)
        self._choose_blocks(isa.second_level_bytes)
        self._sums = emitter.function.scratch(_TILE_ROWS * self._width * WORD)
        self._unit = isa.matrix_unit(
            self._code, emitter.index(maximum(self._strips.height, 1)), self._depth
        )

    def _choose_blocks(self, cache: int) -> None:
        geometry, typical = self._geometry, self._builder.typical.integer
        terms, tiles = (max(typical(x), 1) for x in (geometry.words * WORD, self._tiles))
        shareable = typical(self._panels * geometry.batch[0]) * tiles // ENOUGH_STEPS
        most = min(min(cache // 8 // terms, _MOST_BLOCK_COLUMNS) // self._width, shareable)
        self._block_panels = 1 << max(most, 1).bit_length() - 1
        data, weights, result = (
            typical(x.type.nbytes) for x in (*self._node.inputs, self._builder.result)
        )
        # Threads split the weights or the rows, whichever is larger, and each reads all the rest.
        self._block_tiles, self._fetching_tiles = 1, 0
        if weights > min(data + result * _RESULT_WEIGHT, cache // 2):
            tile_bytes = max(typical(self._strips.stride), 1) * _TILE_ROWS
            self._block_tiles = max(cache // 4 // tile_bytes, 4)
            self._fetching_tiles = min(1 << tiles.bit_length() - 1, 8) * self._in_panels

    def _strip(self, batch: Dim, number: Value) -> _Strip:
        strips, emitter = self._strips, self._emitter
        each, height, length = map(emitter.index, (strips.each, strips.height, strips.line))
        line = unsigned_divided(number, each)
        wanted = (number - line * each) * height
        first = wanted.at_most(length - height)
        row = self._builder.expander.loop(self._geometry.row_count)
        with emitter.at(row, line * length + first):
            start = emitter.index_value(self._geometry.row_start(batch, row.value))
            return _Strip(emitter.index_value(row.value), start, wanted - first)

    def write(self, name: str) -> None:
        geometry, emitter, code = self._geometry, self._emitter, self._code
        new_loop, result = self._builder.expander.loop, self._builder.result
        row_blocks = maximum(ceil_divide(self._tiles, self._block_tiles), 1)
        batch, row_block = new_loop(geometry.batch[0]), new_loop(row_blocks)
        block = new_loop(ceil_divide(self._panels, self._block_panels))
        tile = new_loop(ceil_divide(self._tiles, row_blocks) if self._block_tiles > 1 else 1)
        row, column = new_loop(geometry.row_count), new_loop(geometry.columns)
        order = (row, batch, column) if geometry.interleaved else (batch, row, column)
        epilogue = Epilogue(emitter, self._builder, self._node, order)
        outer = [row_block, batch] if geometry.interleaved else [batch, row_block]

        with emitter.shared_out([*outer, block, tile]):
            number = emitter.index_value((row_block.value * tile.extent + tile.value) * 2)
            left = (emitter.index_value(self._strips.count) - number).at_most(2)
            with code.when(left > 0), emitter.guarded():
                strips = [self._strip(batch.value, x) for x in (number, number + left - 1)]
                first = emitter.index_value(block.value * self._block_panels)
                stop = (first + self._block_panels).at_most(emitter.index(self._panels))
                numbers = emitter.index(batch.value), emitter.index_value(tile.value)
                with code.loop(stop - first, first) as panel:
                    multiply = partial(self._multiply, *numbers, panel)
                    code.either(left > 1, partial(multiply, strips), partial(multiply, strips[:1]))
                    self._finish(epilogue, row, strips, left, panel)
        # Reading a weight from memory takes as long as multiplying many rows by it.
        sums = geometry.batch[0] * maximum(geometry.row_count, _ROWS_PER_READ) * geometry.columns
        pieces = piece_count(sums * (geometry.words * WORD + _EPILOGUE_TERMS), _TERMS_PER_PIECE)
        launch = emitter.function.launch(pieces, result.type.size)
        self._builder.add(launch, f"{name}, {_TILE_ROWS} x {self._width} tiles")

    def _multiply(self, batch: Index, tile: Value, panel: Value, strips: list[_Strip]) -> None:
        geometry, index, word_bytes = self._geometry, self._emitter.index, self._width * WORD
        size = self._emitter.index_value(geometry.words * word_bytes)
        first, pitch = (batch * index(self._panels) + panel) * size, index(word_bytes)
        if not self._in_panels:
            first = batch * index(self._panels) * size + panel * word_bytes
            pitch = index(self._panels * word_bytes)
        run = ceil_divide(geometry.run, self._depth), self._depth
        with walk(self._emitter, (*geometry.taps, run), 1) as (number, offset):
            words = first + number * (self._depth // WORD) * pitch
            self._unit.step(
                [Matrix(self._data, x.start + offset, index(self._strips.stride)) for x in strips],
                [Matrix(self._weights, words + at * _LINE, pitch) for at in range(self._vectors)],
                geometry.data,
            )
            if self._in_panels:
                self._prefetch(first, size, number, tile)
        for across, down in itertools.product(range(self._vectors), range(len(strips))):
            start = down * MatrixUnit.ROWS * word_bytes + across * _LINE
            self._unit.take(down, across, Matrix(self._sums, start, word_bytes))

    def _prefetch(self, first: Value, size: Value, step: Value, tile: Value) -> None:
        """For one step of the panel that has `size` bytes from `first` on."""
        step_size, weights = self._depth * self._width, self._weights
        start = first + step * step_size
        for line in range(0, step_size, _LINE):
            weights.prefetch(start + (_PREFETCH_BYTES + line))

        def share_of_next_block() -> None:
            if tiles := self._fetching_tiles:
                own = tile.at_most(tiles - 1) * unsigned_divided(size, tiles)
                share = step_size // tiles
                streams = max(min(_BLOCK_STREAMS, share // _LINE), 1)
                each = -(-share // streams)
                ahead = first + size * self._block_panels + own + step * each
                for stream in range(streams):
                    part = ahead + unsigned_divided(size, tiles * streams) * stream
                    for line in range(0, each, _LINE):
                        weights.prefetch(part + line, level=2)

        in_streams = partial(
            fetch_in_streams, weights, start, step_size, self._emitter.isa.fetch_streams
        )
        self._code.either(
            self._emitter.index_value(self._tiles) <= 1, in_streams, share_of_next_block
        )

    def _finish(
        self, epilogue: Epilogue, row: Loop, strips: list[_Strip], count: Value, panel: Value
    ) -> None:
        emitter, code, columns, width = (
            self._emitter,
            self._code,
            self._geometry.columns,
            self._width,
        )
        first = panel * width

        def rows_of(length: Index) -> None:
            with code.loop(count) as down:
                top, _, repeated = (down.equals(0).select(*x) for x in zip(*strips, strict=True))
                rows = emitter.index(self._strips.height) - repeated
                with code.loop(rows, repeated) as at, emitter.at(row, top + at):
                    epilogue.finish(
                        self._sums, (down * MatrixUnit.ROWS + at) * width, first, length
                    )

        left = emitter.index_value(columns) - first
        if not isinstance(columns, int):
            rows_of(left.at_most(width))
        elif columns > width and columns % width:
            code.either(left >= width, partial(rows_of, width), partial(rows_of, columns % width))
        else:
            rows_of(min(columns, width))
