"""Every product on a GPU: a block stages its rows and columns in shared memory, and multiplies.

A convolution is a product whose rows are windows, read in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from qcompile.ir.arithmetic import ceil_divide, minimum, split_index
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, total
from qcompile.ir.types import F32, I32, DType
from qcompile.ir.views import without_reshapes
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import Value, unsigned_divided
from qcompile.lowering.cuda.code import BLOCK_THREADS, WARP, DeviceFunction, DeviceMemory
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.planning.kernel import Launch
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.geometry import Product
from qcompile.lowering.products.instruction import WORD, MatrixInstruction

# Bytes of each row and column that are staged at once. The gap after them spreads the eight rows
# that a warp reads together over all banks.
_STAGED, _PITCH = 64, 80
# Enough blocks for every multiprocessor of a large GPU.
_WANTED_BLOCKS = 128
MOST_BLOCKS = 1 << 20

Sum = tuple[Value, Value, Value]  # its row within a slab, its column, and its value


class _TensorCores:
    """Eight warps, two down and four across, take turns in tiles of 16 x 8."""

    slab_rows, sizes = 32, (128, 64, 32)
    variables: Sequence[Variable] = ()  # integer sums cannot drift

    def __init__(self, function: DeviceFunction, data: DType, rows: int, columns: int) -> None:
        self._code, self._shared, self._name = (
            function.code,
            DeviceMemory(function.code),
            f"mma_{data.name}",
        )
        lane, warp = function.thread & WARP - 1, function.thread >> 5
        self._row, self._first_column = (warp & 1) * 16 + (lane >> 2), (warp >> 1) * 8
        self._group, self._member, self._rows = lane >> 2, lane & 3, rows
        self._sums = [
            [self._code.registers(4) for _ in range(columns // 32)] for _ in range(rows // 32)
        ]
        for sums in (x for each in self._sums for x in each):
            for at in range(4):
                sums.store(at, self._code.constant(0, I32))

    def multiply(self) -> None:
        def word(line: Value, offset: int) -> Value:
            return self._shared.load(line * _PITCH + self._member * WORD + offset, I32)

        for start in range(0, _STAGED, 32):
            column = self._first_column + self._group + self._rows
            weights = [
                [word(column + 32 * at, start + half) for half in (0, 16)]
                for at in range(len(self._sums[0]))
            ]
            for slab, each in enumerate(self._sums):
                data = [
                    word(self._row + (32 * slab + down), start + half)
                    for half in (0, 16)
                    for down in (0, 8)
                ]
                for sums, pair in zip(each, weights, strict=True):
                    self._code.run(self._name, sums, *data, *pair)

    def slab(self, number: int) -> Iterator[Sum]:
        for across, sums in enumerate(self._sums[number]):
            for at in range(4):
                yield (
                    self._row + at // 2 * 8,
                    self._first_column + self._member * 2 + (32 * across + at % 2),
                    sums.load(at),
                )


class _Threads:
    """Sixteen by sixteen threads each multiply words: one float, or four bytes with dp4a."""

    slab_rows, sizes = 16, (64, 32, 16)

    def __init__(self, function: DeviceFunction, data: DType, rows: int, columns: int) -> None:
        self._code, self._shared, self._data = function.code, DeviceMemory(function.code), data
        self._row, self._column, self._rows = function.thread >> 4, function.thread & 15, rows
        self._dtype = F32 if data == F32 else I32
        zero = self._code.constant(0, self._dtype)
        self._sums = [
            [Variable(self._code, zero) for _ in range(columns // 16)] for _ in range(rows // 16)
        ]
        self.variables = [x for each in self._sums for x in each]

    def multiply(self) -> None:
        dtype = self._dtype
        name = "fmaf" if dtype == F32 else f"qc::dp4a_{self._data.name}"
        with self._code.loop(_STAGED // WORD, step=WORD) as offset:
            lines = (self._column + (self._rows + 16 * at) for at in range(len(self._sums[0])))
            weights = [self._shared.load(line * _PITCH + offset, dtype) for line in lines]
            for slab, each in enumerate(self._sums):
                data = self._shared.load((self._row + 16 * slab) * _PITCH + offset, dtype)
                for sums, weight in zip(each, weights, strict=True):
                    sums.set(self._code.extern(name, data, weight, sums.get(), dtype=dtype))

    def slab(self, number: int) -> Iterator[Sum]:
        for across, sums in enumerate(self._sums[number]):
            yield self._row, self._column + 16 * across, sums.get()


class TileSchedule:
    def __init__(self, builder: KernelBuilder, node: Node, instruction: MatrixInstruction) -> None:
        assert isinstance(node.op, Product)
        self._emitter, self._expander, self._node = DeviceEmitter(), builder.expander, node
        self._function, self._geometry = self._emitter.function, node.op.geometry
        self._shared, self._instruction = DeviceMemory(self._function.code), instruction
        self._kind = _TensorCores if instruction.m > 1 else _Threads
        self._row_count = self._geometry.row_count
        batch, rows, columns = map(
            builder.typical.integer,
            (self._geometry.batch[0], self._row_count, self._geometry.columns),
        )
        sizes = self._kind.sizes
        tiles = [
            (m, n)
            for m in sizes
            for n in sizes
            if (m < 2 * rows or m == sizes[-1]) and (n < 2 * columns or n == sizes[-1])
        ]
        tiles.sort(key=lambda tile: (-tile[0] * tile[1], abs(tile[0] - tile[1])))
        self._rows, self._columns = next(
            (x for x in tiles if batch * -(-rows // x[0]) * -(-columns // x[1]) >= _WANTED_BLOCKS),
            tiles[-1],
        )

    def __str__(self) -> str:
        return f"{self._instruction.name}, {self._rows} x {self._columns} tiles in shared memory"

    def launch(self, result: Node) -> Launch:
        geometry, function, emitter, new_loop = (
            self._geometry,
            self._function,
            self._emitter,
            self._expander.loop,
        )
        code, slab_rows = function.code, self._kind.slab_rows
        self._batch, self._row, self._column = map(
            new_loop, (geometry.batch[0], self._row_count, geometry.columns)
        )
        order = (self._row, self._batch) if geometry.interleaved else (self._batch, self._row)
        epilogue = Epilogue(emitter, self._expander, self._node, result, (*order, self._column))
        down, across = (
            new_loop(ceil_divide(self._row_count, self._rows)),
            new_loop(ceil_divide(geometry.columns, self._columns)),
        )
        function.shared_bytes = max(
            (self._rows + self._columns) * _PITCH, slab_rows * self._columns * WORD
        )
        with emitter.across_grid([self._batch, down, across], BLOCK_THREADS):
            top, left = (
                emitter.index_value(down.value * self._rows),
                emitter.index_value(across.value * self._columns),
            )
            sums = self._kind(function, geometry.data, self._rows, self._columns)
            self._multiply(sums, top, left)
            for slab in range(self._rows // slab_rows):
                for row, column, value in sums.slab(slab):
                    self._shared.store((row * self._columns + column) * WORD, value)
                code.barrier()
                self._finish(epilogue, top + slab * slab_rows, left)
                code.barrier()
        return function.launch(
            minimum(geometry.batch[0] * down.extent * across.extent, MOST_BLOCKS), result.type.size
        )

    def _multiply(self, sums: _TensorCores | _Threads, top: Value, left: Value) -> None:
        geometry, function, emitter, code = (
            self._geometry,
            self._function,
            self._emitter,
            self._function.code,
        )
        size = geometry.depth * geometry.data.itemsize
        each = _STAGED // size
        data, weights = (function.device_memory(without_reshapes(x)) for x in self._node.inputs)
        place, first_line, lines = (
            function.thread & each - 1,
            unsigned_divided(function.thread, each),
            BLOCK_THREADS // each,
        )
        # What this thread stages: whether it is a column, its line in the tile, and its start.
        duties = []
        for is_column, loop, first, count in (
            (False, self._row, top, self._rows),
            (True, self._column, left, self._columns),
        ):
            for line in (first_line + at & count - 1 for at in range(0, count, lines)):
                with emitter.at(loop, (first + line).at_most(emitter.index(loop.extent - 1))):
                    start = (
                        (self._batch.value * geometry.columns + loop.value) * geometry.words * size
                        if is_column
                        else geometry.row_start(self._batch.value, loop.value)
                    )
                    duties.append(
                        (is_column, line + self._rows * is_column, emitter.index_value(start))
                    )
        word = self._expander.loop(geometry.words)
        blocked = BlockedSums(code, sums.variables, geometry.words, PRODUCT_BLOCK)
        turns = emitter.index(ceil_divide(geometry.words, each))
        with blocked.loop(turns, place, each, inner=each) as number:
            is_inside = number < emitter.index(geometry.words)
            with emitter.at(word, number.at_most(emitter.index(geometry.words - 1))):
                offsets = (
                    emitter.index(self._tap_offset(word.value)),
                    emitter.index(word.value * size),
                )
            for is_column, line, offset in duties:
                words = (weights if is_column else data).load_words(
                    offset + offsets[is_column], size // WORD
                )
                self._shared.store_words(
                    line * _PITCH + place * size, [is_inside.select(x, 0) for x in words]
                )
            code.barrier()
            sums.multiply()
            code.barrier()
        blocked.finish()

    def _tap_offset(self, word: Dim) -> Dim:
        geometry = self._geometry
        extents, strides = zip(
            *geometry.taps, (ceil_divide(geometry.run, geometry.depth), geometry.depth), strict=True
        )
        return (
            total(at * step for at, step in zip(split_index(word, extents), strides, strict=True))
            * geometry.data.itemsize
        )

    def _finish(self, epilogue: Epilogue, top: Value, left: Value) -> None:
        """Neighbouring threads take neighbouring columns, so that their accesses coalesce."""
        emitter, code = self._emitter, self._function.code
        with code.strided(
            self._kind.slab_rows * self._columns, self._function.thread, BLOCK_THREADS
        ) as at:
            row, column = top + unsigned_divided(at, self._columns), left + (at & self._columns - 1)
            is_inside = (row < emitter.index(self._row_count)) & (
                column < emitter.index(self._geometry.columns)
            )
            with (
                code.when(is_inside),
                emitter.guarded(),
                emitter.at(self._row, row),
                emitter.at(self._column, column),
            ):
                epilogue.store(self._shared.load(at * WORD, self._instruction.sums))
