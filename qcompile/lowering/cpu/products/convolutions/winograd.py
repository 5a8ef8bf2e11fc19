"""Exact Winograd F(4x4, 3x3): a quarter of the multiplies of a 3 x 3 convolution.

The usual transform of the weights has fractions. Here it is scaled to integers that fit 16 bits,
so each result comes out 576 times too large, modulo 2^32. Multiplying by the inverse of 9 and
shifting by 6 recovers it exactly, provided that it fits 26 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qcompile.ir import ops
from qcompile.ir.arithmetic import ceil_divide, flat_index
from qcompile.ir.graph import Fusion, Node
from qcompile.ir.polynomial import Shape, product
from qcompile.ir.types import I16, I32, Array, TensorType
from qcompile.ir.views import without_reshapes
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.functions import FUNCTIONS
from qcompile.lowering.codegen.values import Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.pieces import piece_count
from qcompile.lowering.cpu.products.convolutions.winograd_points import (
    POINTS,
    WINDOW,
    PointLoop,
    PointSums,
    packed_taps,
)
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.loops.expand import Expander
from qcompile.lowering.planning.kernel import Launch
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route, RoutedOp

TILE = 4
CHANNEL_STEP = 16
MOST_OUTPUTS = 2048  # a tile of sums should stay in cache
_FEWEST_CHANNELS = 32
_SHARE_OF_TIME = 0.3  # of a direct convolution in 16 bits
_INVERSE_OF_NINE = pow(9, -1, 2**32)


def tile_grid(image: Shape) -> Shape:
    """For an [N, H, W, C] result."""
    return image[0], ceil_divide(image[1], TILE), ceil_divide(image[2], TILE)


def is_exact_for(weights: Array) -> bool:
    """Whether every sum of 8-bit codes by these [3, 3, C, O] weights fits 26 bits."""
    sides = (np.maximum(weights, 0), np.minimum(weights, 0))
    return all(255 * int(np.abs(side.sum((0, 1, 2), np.int64)).max()) < 2**25 for side in sides)


@dataclass(frozen=True)
class WinogradInput(RoutedOp):
    """A padded [N, H, W, C] image as [tile, point, channel]."""

    fusion = Fusion.ALONE

    def infer(self, *operands: TensorType) -> TensorType:
        batch, height, width, channels = operands[0].shape
        return TensorType(
            I16, (product(tile_grid((batch, height - 2, width - 2))), POINTS, channels)
        )


@dataclass(frozen=True)
class WinogradOutput(RoutedOp):
    """`PointSums` as an image of sums."""

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I32, self.shape)


class WinogradRoute(Route):
    name = "winograd"

    def __init__(self, points: TiledRoute) -> None:
        """`points` multiplies the transformed data and weights, in 16 bits."""
        self._points, self.least_cost = points, _SHARE_OF_TIME * points.least_cost
        # Each weight must be used this often to repay its transform.
        self._fewest_tiles: float = 32 if points.isa.bytes else 4
        if points.isa.bytes and points.isa.floats.n >= 16:  # 512-bit VNNI is as fast directly
            self._fewest_tiles = math.inf

    def accepts(self, problem: Problem) -> bool:
        if not problem.has_constant_bytes or problem.node.op != ops.Convolution((1, 1), (1, 1), 1):
            return False
        assert problem.known is not None
        height, width, channels, outputs = problem.known.shape
        fits = channels % CHANNEL_STEP == outputs % 8 == 0 and outputs <= MOST_OUTPUTS
        return (height, width) == (3, 3) and fits and is_exact_for(problem.known)

    def cost(self, problem: Problem) -> float:
        """Ragged tiles are multiplied in full."""
        shape = problem.node.shape
        tiles, pixels = (problem.typical(product(x)) for x in (tile_grid(shape), shape[:3]))
        channels = min(map(problem.typical, problem.weights.shape[2:]))
        repays = channels >= _FEWEST_CHANNELS and pixels >= 10 * tiles
        return self.least_cost if repays and tiles >= self._fewest_tiles else math.inf

    def pack(self, problem: Problem) -> Node:
        assert problem.known is not None
        points = WinogradInput(self)(problem.data)
        kernel = self._points.fitted(problem.node.shape[3])
        products = PointSums(self, kernel)(points, packed_taps(problem.known, kernel))
        problem.store(problem.data, products)
        return WinogradOutput(self, problem.node.shape)(products)

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        isa = self._points.isa
        if isinstance(node.op, WinogradInput):
            builder.add(_input_launch(CpuEmitter(isa), builder.expander, node), "6 x 6 windows")
        elif isinstance(node.op, PointSums):
            PointLoop(isa, node).write(builder)
        else:
            builder.add(_output_launch(CpuEmitter(isa), builder, node), "4 x 4 blocks")


def _spread(d: list[Value]) -> list[Value]:
    outer, inner = d[4] - d[2] * 4, d[3] - d[1] * 4
    even, odd = d[4] - d[2], (d[3] - d[1]) * 2
    return [
        (d[0] - d[2]) * 4 + even,
        outer + inner,
        outer - inner,
        even + odd,
        even - odd,
        d[5] - d[3] - odd * 2,
    ]


def _collect(m: list[Value]) -> list[Value]:
    """The points still lack their weights' factors, which are 6, -4, -4, 1, 1 and 24."""
    add, sub, mul = (FUNCTIONS[name] for name in ("add", "sub", "mul"))  # these wrap around
    near_sum, near_gap = add(m[1], m[2]) << 2, sub(m[1], m[2]) << 2
    far_sum, far_gap = add(m[3], m[4]), sub(m[3], m[4])
    return [
        add(sub(mul(m[0], m[0].like(6)), near_sum), far_sum),
        sub(far_gap << 1, near_gap),
        sub(far_sum << 2, near_sum),
        sub(add(far_gap, mul(m[5], m[5].like(3))) << 3, near_gap),
    ]


def _both_ways(
    transform: Callable[[list[Value]], list[Value]],
    read: Callable[[int, int], Value],
    write: Callable[[int, int, Value], None],
) -> None:
    columns = [transform([read(row, column) for row in range(WINDOW)]) for column in range(WINDOW)]
    for row, values in enumerate(zip(*columns, strict=True)):
        for column, value in enumerate(transform(list(values))):
            write(row, column, value)


def _input_launch(emitter: CpuEmitter, expander: Expander, node: Node) -> Launch:
    image = without_reshapes(node.inputs[0])
    batch, height, width, channels = node.inputs[0].shape
    assert isinstance(channels, int)
    code, function = emitter.code, emitter.function
    grid = tile_grid((batch, height - 2, width - 2))
    loops = [expander.loop(extent) for extent in grid]
    source, target = function.memory(image), function.memory(node)
    with emitter.shared_out(loops):
        first = emitter.index_value(loops[0].value * height * width * channels)
        # Past the edge any value will do: it cancels from every result that is kept.
        rows, columns = (
            [
                emitter.index_value(loop.value * TILE + at).at_most(emitter.index(size - 1))
                * emitter.index(pitch)
                for at in range(WINDOW)
            ]
            for loop, size, pitch in (
                (loops[1], height, width * channels),
                (loops[2], width, channels),
            )
        )
        tile = emitter.index(
            flat_index(tuple(loop.value for loop in loops), grid) * POINTS * channels
        )
        lanes = math.gcd(max(function.intrinsics.vector_bytes // 2, CHANNEL_STEP), channels)
        with code.loop(channels // lanes, step=lanes) as channel:
            _both_ways(
                _spread,
                lambda y, x: source.load(
                    first + rows[y] + channel + columns[x], image.dtype, lanes
                ).to(I16),
                lambda y, x, value: target.store(
                    (channel + tile + (y * WINDOW + x) * channels) * 2, value
                ),
            )
    return function.launch(piece_count(node.type.nbytes), node.type.size)


def _output_launch(emitter: CpuEmitter, builder: KernelBuilder, node: Node) -> Launch:
    expander, channels = builder.expander, node.shape[3]
    _, panels, _, width = node.inputs[0].shape
    assert isinstance(channels, int) and isinstance(width, int)
    code, function, grid = emitter.code, emitter.function, tile_grid(node.shape)
    image, row, column, channel = (expander.loop(extent) for extent in node.shape)
    down, across = (expander.loop(extent) for extent in grid[1:])
    epilogue = Epilogue(emitter, builder, node, (image, row, column, channel))
    products, sums = (
        function.memory(node.inputs[0]),
        emitter.function.scratch(TILE * TILE * channels * 4),
    )
    lanes = math.gcd(function.intrinsics.vector_bytes // 4, channels)
    with emitter.shared_out([image, down, across]):
        tile = emitter.index(flat_index((image.value, down.value, across.value), grid) * panels)
        with code.loop(channels // lanes, step=lanes) as first:
            panel = unsigned_divided(first, width)
            start = (panel + tile) * (POINTS * width) + (first - panel * width)

            def keep(y: int, x: int, value: Value) -> None:
                exact = FUNCTIONS["mul"](value, value.like(_INVERSE_OF_NINE)) >> 6
                sums.store((first + (y * TILE + x) * channels) * 4, exact)

            _both_ways(
                _collect,
                lambda y, x: products.load((start + (y * WINDOW + x) * width) * 4, I32, lanes),
                keep,
            )
        top, left = (emitter.index_value(loop.value * TILE) for loop in (down, across))
        with (
            code.loop((emitter.index(row.extent) - top).at_most(TILE)) as y,
            emitter.at(row, top + y),
            code.loop((emitter.index(column.extent) - left).at_most(TILE)) as x,
            emitter.at(column, left + x),
        ):
            epilogue.finish(sums, (y * TILE + x) * channels, 0, channels)
    return function.launch(piece_count(node.inputs[0].type.nbytes), node.type.size)
