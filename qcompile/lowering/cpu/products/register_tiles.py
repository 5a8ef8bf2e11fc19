"""The plain route: one matrix instruction, over weights that are packed in panels."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.evaluate import evaluate_nodes
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import F32, I8, I32, Array, TensorType
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.values import Value, joined, shuffle
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import BytePairs, InstructionSet, Microkernel
from qcompile.lowering.cpu.products.schedule import ProductSchedule
from qcompile.lowering.cpu.products.tile_loop import TileLoop
from qcompile.lowering.products.geometry import Geometry, Operands, Product, laid_out, padded
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route

_SAMPLED_PANELS = 4
_HALVED_LANES, _HALVED_ROWS = 16, 12
_OTHER_TILE_COST = 1.05  # at least, for each column, where the usual tile's is 1


class TiledRoute(Route):
    def __init__(self, isa: InstructionSet, kernel: Microkernel) -> None:
        self.isa, self.kernel = isa, kernel
        self.name, self.least_cost = kernel.name, kernel.cost

    def accepts(self, problem: Problem) -> bool:
        if self.kernel.weights == I8:
            return problem.has_constant_bytes
        return problem.is_float == (self.kernel.data == F32)

    def cost(self, problem: Problem) -> float:
        """An instruction of several rows takes as long where there is only one."""
        rows = max(problem.typical(product(problem.node.shape[:-1])), 1)
        return self.least_cost * (rows + -rows % self.kernel.m) / rows

    def pack(self, problem: Problem) -> Node:
        data, weights, geometry = self.operands(problem)
        kernel = self.fitted(geometry.columns)
        # Packing a ragged last panel at run time would go element by element.
        in_panels = problem.known is not None or (
            isinstance(geometry.columns, int) and geometry.columns % kernel.columns == 0
        )
        packed = packed_weights(
            weights, kernel, in_panels=in_panels, known=problem.known is not None
        )
        if problem.known is not None and problem.known.ndim == 2:
            read = partial(unpacked_weights, packed, problem.weights.type)
            problem.shared.packed.append((build.constant(problem.known.T), read))
        return self.product(problem, geometry, in_panels, data, packed)

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        assert isinstance(node.op, Product)
        loop = self.loop(CpuEmitter(self.isa), node, node.op.variant)
        ProductSchedule(builder, loop, self.isa).write()

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        assert isinstance(node.op, Product)
        return TileLoop(emitter, node, self.fitted(node.op.geometry.columns), in_panels=variant)

    def fitted(self, columns: Dim) -> Microkernel:
        """A tile of another width, where the usual one would multiply much padding."""
        usual = self.kernel
        if not isinstance(columns, int):
            return usual

        def of(kernel: Microkernel, vectors: int) -> Microkernel:
            rows = min(kernel.rows // kernel.m, (self.isa.registers - vectors - 1) // vectors)
            return replace(kernel, vectors=vectors, rows=rows * kernel.m)

        def time(kernel: Microkernel) -> float:
            loads = (1 + kernel.m / usual.m / kernel.vectors) / (1 + 1 / usual.vectors)
            return (columns + -columns % kernel.columns) * max(loads, _OTHER_TILE_COST)

        kernels = [of(usual, vectors) for vectors in range(1, max(usual.vectors, 3) + 1)]
        if usual.n == _HALVED_LANES and usual in (self.isa.floats, *self.isa.bytes):
            kernels.append(of(_in_halves(usual), 3))
        best = min(kernels, key=time)
        return best if time(best) < columns + -columns % usual.columns else usual

    def operands(self, problem: Problem) -> Operands:
        data, k = self.kernel.data, self.kernel.k
        return problem.once(("operands", data, k), lambda: laid_out(problem, data, k))

    def product(self, problem: Problem, geometry: Geometry, variant: Any, *operands: Node) -> Node:
        node = problem.node
        problem.store(*operands)
        sums = Product(self, node.op.name, node.type, geometry, variant)(*operands)
        return problem.unflipped(sums, geometry.data)


class BytePairRoute(TiledRoute):
    """For a byte multiply that saturates, and so is exact only on weights arranged for it."""

    def __init__(self, isa: InstructionSet, pairs: BytePairs) -> None:
        super().__init__(isa, pairs.kernel)
        self.pairs = pairs

    def panels(self, problem: Problem) -> Array:
        """[panel, word, byte]: in each word, four weights for each column."""

        def find() -> Array:
            packed = build.value_of(packed_weights(self.operands(problem).weights, self.kernel))
            assert packed is not None
            return packed.reshape(-1, packed.shape[2], packed.shape[3] * packed.shape[4])

        return problem.once(("panels", self.kernel), find)

    def sample(self, problem: Problem) -> Array:
        panels = self.panels(problem)
        return panels[:: max(len(panels) // _SAMPLED_PANELS, 1)]


def _in_halves(kernel: Microkernel) -> Microkernel:
    """Each vector serves two rows, and so half as many columns."""

    def step(sums: Value, data: Value, weights: Value) -> Value:
        words = shuffle([data.bits_as(I32)], [0] * (kernel.n // 2) + [1] * (kernel.n // 2))
        return kernel.step(sums, words.bits_as(data.dtype), joined([weights, weights]))

    return replace(kernel, m=2, n=kernel.n // 2, step=step, rows=_HALVED_ROWS)


def packed_weights(
    weights: Node, kernel: Microkernel, *, in_panels: bool = True, known: bool = True
) -> Node:
    """From [batch, terms, columns]. `known` weights are packed now, into a constant."""
    count, terms, columns = weights.shape
    panels, words = ceil_divide(columns, kernel.columns), ceil_divide(terms, kernel.k)
    weights = padded(build.cast(weights, kernel.weights), 2, panels * kernel.columns)
    if in_panels:
        split = build.reshape(weights, (count, words, kernel.k, panels, kernel.columns))
        packed = build.permute(split, (0, 3, 1, 4, 2))
    else:
        split = build.reshape(weights, (count, words, kernel.k, weights.shape[2]))
        packed = build.permute(split, (0, 1, 3, 2)) if kernel.k > 1 else split
    return (
        build.constant(np.ascontiguousarray(evaluate_nodes([packed], {})[0])) if known else packed
    )


def unpacked_weights(packed: Node, matrix: TensorType) -> Node:
    """As [column, term]."""
    _, panels, words, columns, k = packed.shape
    weights = build.reshape(build.permute(packed, (0, 2, 4, 1, 3)), (words * k, panels * columns))
    for axis, count in enumerate(matrix.shape):
        weights = build.take_slice(weights, axis, 0, count)
    return build.permute(build.cast(weights, matrix.dtype), (1, 0))
