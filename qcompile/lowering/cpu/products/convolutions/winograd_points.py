"""The multiplies of Winograd's convolution: a matmul for each of its 6 x 6 points.

The points' weights are eight times the size of the taps, so they are never stored. A thread works
out one panel of one line of points, and multiplies a band of tiles by it while it is in cache.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide, maximum
from qcompile.ir.graph import Node
from qcompile.ir.types import I8, I16, I32, Array, TensorType
from qcompile.ir.views import without_reshapes
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet, Microkernel
from qcompile.lowering.cpu.pieces import piece_count
from qcompile.lowering.cpu.products.tile_loop import tile_height
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.route import RoutedOp

WINDOW, TAPS = 6, 9
POINTS = WINDOW * WINDOW
_BAND_ROWS = 36  # at most this many tiles share the work on each weight
_TERMS_PER_PIECE = 1 << 17


@dataclass(frozen=True)
class PointSums(RoutedOp):
    """From [tile, point, channel] and `packed_taps`, to [tile, panel, point, column]."""

    kernel: Microkernel

    @property
    def name(self) -> str:
        return "convolution"

    def infer(self, *operands: TensorType) -> TensorType:
        points, taps = operands
        return TensorType(I32, (points.shape[0], taps.shape[0], POINTS, self.kernel.columns))


def packed_taps(weights: Array, kernel: Microkernel) -> Node:
    """From [3, 3, channel, output], to [panel, word, vector, tap, column, term]."""
    channels, outputs = weights.shape[2:]
    whole = np.pad(weights.astype(I8), [(0, 0)] * 3 + [(0, -outputs % kernel.columns)])
    split = whole.reshape(TAPS, channels // kernel.k, kernel.k, -1, kernel.vectors, kernel.n)
    return build.constant(np.ascontiguousarray(split.transpose(3, 1, 4, 0, 5, 2)))


def _widen(g: list[Value]) -> list[Value]:
    """The usual transform, less a factor for each point. The sums take those later."""
    even, wide, odd = g[0] + g[2], g[0] + g[2] * 4, g[1] * 2
    return [g[0], even + g[1], even - g[1], wide + odd, wide - odd, g[2]]


class PointLoop:
    def __init__(self, isa: InstructionSet, node: Node) -> None:
        assert isinstance(node.op, PointSums)
        self._emitter, self._result = CpuEmitter(isa), node.type
        self._code, function = self._emitter.code, self._emitter.function
        self._kernel = kernel = node.op.kernel
        self._data, self._taps, self._sums = (
            function.memory(without_reshapes(x)) for x in (*node.inputs, node)
        )
        self._rows, (panels, words) = node.shape[0], node.inputs[1].shape[:2]
        assert isinstance(panels, int) and isinstance(words, int)
        self._panels, self._words, self._lanes = panels, words, kernel.n * kernel.k
        self._height, self._step_bytes = tile_height(kernel.rows, self._rows), kernel.columns * WORD
        self._weights = function.scratch(WINDOW * words * self._step_bytes)  # [point, word, column]

    def write(self, builder: KernelBuilder) -> None:
        emitter, code, new_loop = self._emitter, self._code, builder.expander.loop
        index, height, kernel = emitter.index_value, self._height, self._kernel
        count = ceil_divide(self._rows, height)
        band = new_loop(maximum(ceil_divide(count, _BAND_ROWS // height), 1))
        panel, line = new_loop(self._panels), new_loop(WINDOW)
        with emitter.shared_out([band, panel, line]), emitter.guarded():
            first, stop = (
                unsigned_divided(index((band.value + end) * count), index(band.extent))
                for end in (0, 1)
            )
            self._transform(index(panel.value), index(line.value))
            with (
                code.loop(stop - first, first * height, height) as row,
                code.loop(code.opaque(WINDOW)) as across,
            ):
                self._multiply(row, index(panel.value), index(line.value), across)
        pieces = piece_count(self._result.size * self._words * kernel.k, _TERMS_PER_PIECE)
        builder.add(
            emitter.function.launch(pieces, self._result.size),
            f"{kernel.name}, {height} x {kernel.columns} tiles",
        )

    def _transform(self, panel: Value, line: Value) -> None:
        code, lanes, count = self._code, self._lanes, self._words * self._kernel.vectors
        size, share = TAPS * lanes, TAPS * lanes // WINDOW
        # Each line fetches its share of the next panel.
        ahead = ((panel + 1).at_most(self._panels - 1) * size + line * share) * count
        for down in range(WINDOW):
            with code.when(line.equals(down)), code.loop(code.opaque(count)) as vector:
                self._taps.prefetch(ahead + vector * share, level=2)
                start = (panel * count + vector) * size
                taps = [
                    self._taps.load(start + at, I8, lanes).to(I16) for at in range(0, size, lanes)
                ]
                columns = [_widen(taps[across::3])[down] for across in range(3)]
                for across, weights in enumerate(_widen(columns)):
                    self._weights.store((vector + across * count) * (lanes * I16.itemsize), weights)

    def _multiply(self, first_row: Value, panel: Value, line: Value, across: Value) -> None:
        """Past the end, the last row is done again."""
        code, kernel, point = self._code, self._kernel, line * WINDOW + across
        last = self._emitter.index(self._rows - 1)
        rows = [(first_row + at).at_most(last) for at in range(self._height)]
        starts = [(row * POINTS + point) * (self._words * WORD) for row in rows]
        offsets = range(0, self._step_bytes, kernel.n * WORD)
        zero = code.constant(0, I32).spread(kernel.n)
        tile = [[Variable(code, zero) for _ in offsets] for _ in rows]
        with code.loop(code.opaque(self._words)) as word:
            first = (across * self._words + word) * self._step_bytes
            vectors = [self._weights.load(first + at, I16, self._lanes) for at in offsets]
            for start, sums in zip(starts, tile, strict=True):
                data = self._emitter.isa.broadcast(
                    self._data.load(start + word * WORD, I32), kernel.n
                )
                for total, vector in zip(sums, vectors, strict=True):
                    total.set(kernel.step(total.get(), data.bits_as(I16), vector))
        for row, sums in zip(rows, tile, strict=True):
            place = ((row * self._panels + panel) * POINTS + point) * self._step_bytes
            for at, total in zip(offsets, sums, strict=True):
                self._sums.store(place + at, total.get())
