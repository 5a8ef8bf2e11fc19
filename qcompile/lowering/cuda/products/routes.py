"""A GPU's table of routes for matmuls and convolutions."""

from __future__ import annotations

import math
from functools import partial, reduce

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I16, U8
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.cuda.fragments import CHUNK, WORD
from qcompile.lowering.cuda.products.tile_shapes import in_splits, split_count
from qcompile.lowering.cuda.products.tiles import emit_tiles, extents_of, multiplier_for, sum_bytes
from qcompile.lowering.cuda.products.weight_only import WeightOnlyRoute
from qcompile.lowering.products.geometry import Product, laid_out, padded
from qcompile.lowering.products.instruction import MatrixInstruction
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route, cheapest
from qcompile.lowering.products.shared_routes import SHARED_ROUTES

_FEWEST_TERMS, _FEWEST_COLUMNS = 13, 8
_MOST_WARP_ROWS = 8


class TileRoute(Route):
    """Tiles that are staged in shared memory."""

    def __init__(self, instruction: MatrixInstruction, least_cost: float = 1) -> None:
        self.name, self.least_cost, self._instruction = instruction.name, least_cost, instruction

    def accepts(self, problem: Problem) -> bool:
        if self._instruction.data == F32:
            return problem.is_float
        return problem.data.dtype.itemsize == problem.weights.dtype.itemsize == 1

    def cost(self, problem: Problem) -> float:
        """Tensor cores would multiply mostly padding where there are few terms or columns."""
        node = problem.node
        assert isinstance(node.op, ops.Contraction)
        terms = problem.typical(node.op.terms(problem.weights.type))
        columns = problem.typical(node.shape[-1]) // getattr(node.op, "groups", 1)
        suits = terms >= _FEWEST_TERMS and columns >= _FEWEST_COLUMNS
        return self.least_cost if suits or self._instruction.m == 1 else math.inf

    def pack(self, problem: Problem) -> Node:
        node, dtype = problem.node, problem.data.dtype
        # Each pixel is padded to whole copies, so few channels take small ones.
        channels = problem.typical(problem.weights.shape[-2]) * dtype.itemsize
        size = CHUNK if channels >= _FEWEST_TERMS or dtype == F32 else WORD
        data, weights, geometry = laid_out(problem, dtype, size // dtype.itemsize, aligned=True)
        length = ceil_divide(sum_bytes(geometry), CHUNK) * (CHUNK // dtype.itemsize)
        columns = build.permute(padded(weights, 1, length) if size == WORD else weights, (0, 2, 1))
        operands = data, columns if problem.known is None else precomputed(columns)
        problem.store(*operands)
        smallest = multiplier_for(self._instruction).tiles[-1]
        splits = split_count(smallest.blocks(extents_of(geometry)), sum_bytes(geometry))
        return in_splits(
            node, splits, lambda x: Product(self, node.op.name, x, geometry, splits)(*operands)
        )

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        emit_tiles(builder, node, self._instruction)


# Each byte instruction also has a form for signed data.
_FLOAT = TileRoute(MatrixInstruction("float", F32, F32, 1, 1, 1))
_BYTES = (
    TileRoute(MatrixInstruction("tensor cores", U8, I8, 16, 8, 32), 0.2),
    TileRoute(MatrixInstruction("dp4a", U8, I8, 1, 1, 4), 0.5),
)


class LimbRoute(Route):
    """Up to four products of bytes."""

    name, least_cost = "limbs", 1.0

    def accepts(self, problem: Problem) -> bool:
        return I16 in (problem.data.dtype, problem.weights.dtype)

    def pack(self, problem: Problem) -> Node:
        def of_bytes(data: Node, weights: Node) -> Node:
            part = Problem(problem.node.op(data, precomputed(weights)), problem.shared)
            return cheapest(_BYTES, part).pack(part)

        parts = (
            build.math("mul", of_bytes(x, w), a * b)
            for x, a in _limbs(problem.data)
            for w, b in _limbs(problem.weights)
        )
        return reduce(partial(build.math, "add"), parts)


class UnpackedRoute(Route):
    """The weights are read where they lie, as attention's keys and values should be."""

    name, least_cost = "unpacked", 0.75

    def accepts(self, problem: Problem) -> bool:
        return problem.has_unpacked_floats

    def cost(self, problem: Problem) -> float:
        return self.least_cost if _has_few_rows(problem) else math.inf

    def pack(self, problem: Problem) -> Node:
        data, weights = problem.data, problem.weights
        problem.store(data)
        terms = build.math(
            "mul",
            build.reshape(data, (*data.shape, 1)),
            build.reshape(weights, (*weights.shape[:-2], 1, *weights.shape[-2:])),
        )
        return build.reshape(build.reduce("add", terms, [data.rank - 1]), problem.node.shape)


ROUTES = (
    *SHARED_ROUTES,
    _FLOAT,
    *_BYTES,
    LimbRoute(),
    UnpackedRoute(),
    WeightOnlyRoute(),
)


def _has_few_rows(problem: Problem) -> bool:
    return problem.typical(problem.node.shape[-2]) <= _MOST_WARP_ROWS


def _limbs(x: Node) -> list[tuple[Node, int]]:
    """A difference of two codes has nine bits, and so is two bytes with their weights."""
    if x.dtype != I16:
        return [(x, 1)]
    high, low = build.math("shift_right", x, 1), build.math("and", x, 1)
    return [(build.cast(high, I8), 2), (build.cast(low, I8), 1)]
