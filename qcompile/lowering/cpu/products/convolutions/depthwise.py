"""Convolutions with one channel in each group. Vectors run across the channels.

Neighbouring pixels keep their sums in registers, and share each column of the image that is read.
The terms of one instruction are the rows of that column.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, strides_of
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, U8, U16, TensorType
from qcompile.ir.views import without_reshapes
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK
from qcompile.lowering.codegen.values import U32, Value, shuffle
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet, Microkernel
from qcompile.lowering.cpu.pieces import piece_count
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import RoutedOp
from qcompile.lowering.products.shared_routes import DepthwiseRoute

_WIDEST_WINDOW = 32
_MOST_BLOCK_CHANNELS, _CHANNEL_STEP = 256, 32
_FEWEST_LANES, _WIDEST_LANES, _FEWEST_PIXELS = 8, 16, 4
_MOST_CLAMPED_PIXELS = 8  # where the width is symbolic, each column's offset takes a register
_TERMS_PER_PIECE = 1 << 16


@dataclass(frozen=True)
class DepthwiseSums(RoutedOp):
    """Operands: a padded image, and weights as [group of rows, column, channel, row]."""

    convolution: ops.Convolution
    window: tuple[int, int]
    kernel: Microkernel
    result: TensorType

    @property
    def name(self) -> str:
        return "convolution"

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result


class DepthwiseTilesRoute(DepthwiseRoute):
    name, least_cost = "depthwise tiles", 0.05

    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa

    def accepts(self, problem: Problem) -> bool:
        if not super().accepts(problem) or problem.known is None:
            return False
        height, width, _, channels = problem.known.shape
        is_short = width <= _WIDEST_WINDOW and height * width <= PRODUCT_BLOCK
        return is_short and channels >= _lanes(self._kernel(problem))

    def _kernel(self, problem: Problem) -> Microkernel:
        if problem.is_float:
            return self._isa.floats
        exact = (x for x in self._isa.bytes if x.m == 1 and problem.has_constant_bytes)
        return next(exact, self._isa.wide)

    def pack(self, problem: Problem) -> Node:
        node, kernel, known = problem.node, self._kernel(problem), problem.known
        assert isinstance(node.op, ops.Convolution) and known is not None
        height, width, _, channels = known.shape
        image = problem.data_as(kernel.data) if kernel.weights == I8 else problem.data
        rows = np.pad(known.astype(kernel.weights), [(0, -height % kernel.k), *[(0, 0)] * 3])
        weights = np.moveaxis(rows.reshape(-1, kernel.k, width, channels), 1, -1)
        sums = DepthwiseSums(self, node.op, (height, width), kernel, node.type)(
            self.for_each_output(problem, image), build.constant(np.ascontiguousarray(weights))
        )
        return problem.unflipped(sums, image.dtype)

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        _Writer(builder, node, self._isa).write()


def _lanes(kernel: Microkernel) -> int:
    return max(kernel.n, _FEWEST_LANES)


class _Writer:
    def __init__(self, builder: KernelBuilder, node: Node, isa: InstructionSet) -> None:
        assert isinstance(node.op, DepthwiseSums) and isinstance(node.shape[3], int)
        self._builder, self._node, self._op = builder, node, node.op
        self._emitter = CpuEmitter(isa)
        self._kernel, self._lanes = node.op.kernel, _lanes(node.op.kernel)
        self._image, self._channels = node.inputs[0], node.shape[3]
        room, width = isa.registers * self._kernel.n // self._lanes, node.shape[2]
        most = max(room // 2 - max(node.op.window[1] - 1, 2), _FEWEST_PIXELS)
        self._pixels = (
            _even_share(width, most) if isinstance(width, int) else min(most, _MOST_CLAMPED_PIXELS)
        )
        share = _even_share(self._channels, _MOST_BLOCK_CHANNELS)
        self._block = min(share + -share % _CHANNEL_STEP, self._channels)

    def write(self) -> None:
        """A last run of pixels or of channels overlaps the one before it, where it can."""
        builder, emitter, node = self._builder, self._emitter, self._node
        code, new_loop = emitter.code, builder.expander.loop
        image, row, column, channel = map(new_loop, node.shape)
        runs = new_loop(ceil_divide(column.extent, self._pixels))
        blocks = new_loop(ceil_divide(self._channels, self._block))
        loops = image, row, column, channel
        epilogue = Epilogue(emitter, builder, node, loops)
        sums = emitter.function.scratch(self._pixels * self._block * WORD)
        with emitter.shared_out([image, row, runs, blocks]):
            left, width = emitter.index_value(runs.value * self._pixels), column.extent
            left = left.at_most(width - self._pixels) if isinstance(width, int) else left
            first = emitter.index_value(blocks.value * self._block)
            first = first.at_most(self._channels - self._block)
            top = row.value * self._op.convolution.strides[0]
            start = emitter.index_value(
                (image.value * self._image.shape[1] + top) * strides_of(self._image.shape)[1]
            )
            columns, count = self._columns(left), -(-self._block // self._lanes)
            with code.loop(code.opaque(count), step=self._lanes) as step:
                at = step.at_most(self._block - self._lanes)
                for pixel, vectors in enumerate(self._tile(start, columns, first + at)):
                    for part, vector in enumerate(vectors):
                        place = at + (pixel * self._block + part * self._kernel.n)
                        sums.store(place * WORD, vector.get())
            kept = (emitter.index(width) - left).at_most(self._pixels)
            with code.loop(kept) as offset, emitter.at(column, left + offset):
                epilogue.finish(sums, offset * self._block, first, self._block)
        height, width = self._op.window
        pieces = piece_count(node.type.size * height * width, _TERMS_PER_PIECE)
        builder.add(
            emitter.function.launch(pieces, builder.result.type.size),
            f"depthwise tiles, {self._kernel.name}, {self._pixels} pixels",
        )

    def _columns(self, left: Value) -> list[tuple[Value, list[tuple[int, int]]]]:
        """The offset of each column that is read, and each pixel and tap that uses it."""
        stride, dilation = self._op.convolution.strides[1], self._op.convolution.dilations[1]
        uses = defaultdict(list)
        for pixel, tap in np.ndindex(self._pixels, self._op.window[1]):
            uses[pixel * stride + tap * dilation].append((pixel, tap))

        def offset(distance: int) -> Value:
            if isinstance(self._node.shape[2], int):
                return left * (stride * self._channels) + distance * self._channels
            last = self._emitter.index(self._image.shape[2] - 1)
            return (left * stride + distance).at_most(last) * self._channels

        return [(offset(distance), uses[distance]) for distance in sorted(uses)]

    def _tile(
        self, start: Value, columns: list[tuple[Value, list[tuple[int, int]]]], channel: Value
    ) -> list[list[Variable]]:
        emitter, code, kernel = self._emitter, self._emitter.code, self._kernel
        data, weights = (emitter.function.memory(without_reshapes(x)) for x in self._node.inputs)
        zero, parts = code.constant(0, kernel.sums).spread(kernel.n), self._lanes // kernel.n
        tile = [[Variable(code, zero) for _ in range(parts)] for _ in range(self._pixels)]
        pitch = emitter.index(strides_of(self._image.shape)[1] * self._op.convolution.dilations[0])
        height, width = self._op.window

        def add(group: Value, rows: int) -> None:
            starts = [start + channel + (group * kernel.k + at) * pitch for at in range(rows)]
            first = group * (width * self._channels) + channel
            factors = [
                weights.load(
                    (first + tap * self._channels) * WORD, kernel.weights, self._lanes * kernel.k
                ).parts(kernel.n * kernel.k)
                for tap in range(width)
            ]
            for offset, uses in columns:
                words = self._words(data, [x + offset for x in starts]).parts(kernel.n * kernel.k)
                for pixel, tap in uses:
                    for total, word, factor in zip(tile[pixel], words, factors[tap], strict=True):
                        total.set(kernel.step(total.get(), word, factor))

        whole, rest = divmod(height, kernel.k)
        if whole:
            with code.loop(code.opaque(whole)) as group:
                add(group, kernel.k)
        if rest:
            add(code.constant(whole), rest)
        return tile

    def _words(self, data: Memory, offsets: list[Value]) -> Value:
        """For each channel, its terms side by side. Missing terms have a weight of zero."""
        kernel, dtype, lanes = self._kernel, self._image.dtype, self._lanes
        rows = [data.load(at * dtype.itemsize, dtype, lanes).to(kernel.data) for at in offsets]
        if kernel.data == F32:
            return rows[0]
        if lanes > kernel.n:  # narrow vectors interleave in one instruction; wide ones do not
            rows += rows[-1:] * (kernel.k - len(rows))
            while len(rows) > 1:
                picks = [side * lanes + at for at, side in np.ndindex(lanes, 2)]
                wider = U16 if rows[0].dtype.itemsize == 1 else U32
                pairs = zip(rows[::2], rows[1::2], strict=True)
                rows = [shuffle(pair, picks).bits_as(wider) for pair in pairs]
            return rows[0].bits_as(kernel.data)
        if (
            lanes == _WIDEST_LANES and len(rows) > 2
        ):  # a row fills 16 bytes, which join as they load
            picks = [
                min(row, len(rows) - 1) * lanes + at for at, row in np.ndindex(lanes, kernel.k)
            ]
            return shuffle(rows, picks)
        unsigned, bits = (U16, 16) if kernel.k == 2 else (U8, 8)
        shifted = (row.bits_as(unsigned).to(U32) << bits * at for at, row in enumerate(rows))
        return reduce(Value.__or__, shifted).bits_as(kernel.data)


def _even_share(count: int, most: int) -> int:
    return -(-count // -(-count // most))
