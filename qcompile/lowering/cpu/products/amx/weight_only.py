"""Float data by constant weights, as bfloat16 parts on a matrix unit. A few rows run without it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F32, I16, I32
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value, folded, shuffle
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet, MatrixUnit
from qcompile.lowering.cpu.products.amx.bfloat16_parts import (
    SMALL,
    Parts,
    is_moderate,
    parts_of,
    split_pair,
    split_rows,
)
from qcompile.lowering.cpu.products.amx.decoded_weights import (
    LINE,
    MatrixTiles,
    gap_after,
    in_each_byte,
    in_strips,
)
from qcompile.lowering.cpu.products.low_bit.decoding import Group
from qcompile.lowering.cpu.products.low_bit.weight_only import WeightOnlyLoop, WeightOnlyRoute
from qcompile.lowering.cpu.products.tile_loop import Block, TileLoop
from qcompile.lowering.products.geometry import padded
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.weights.layout import QUAD, Layout
from qcompile.lowering.weights.narrow import NarrowWeights

_FEW = int(WeightOnlyLoop.direct_tiles[0][1])
_STEP_TERMS = MatrixUnit.ROW_BYTES // BF16.itemsize
_FEWEST_TERMS = _FEWEST_COLUMNS = 64
_FEWEST_FLOAT_ROWS = 96  # for which splitting float32 weights into parts pays


class MatrixFloatRoute(WeightOnlyRoute):
    smallest_group = _STEP_TERMS

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.name, self.least_cost = "amx weight-only", 0.25

    def _weights(self, problem: Problem) -> NarrowWeights | None:
        if problem.known is None:
            return problem.narrow
        is_matrix = isinstance(problem.node.op, ops.MatMul) and problem.known.ndim == 2
        is_plain = problem.is_float and is_matrix and problem.known.size
        return NarrowWeights.plain(problem.known) if is_plain else None

    def accepts(self, problem: Problem) -> bool:
        weights, rows = self._weights(problem), problem.node.shape[0]
        if weights is None or (isinstance(rows, int) and rows <= _FEW):
            return False
        return self.layout(weights) is not None and is_moderate(weights)

    def cost(self, problem: Problem) -> float:
        rows, terms, columns = map(problem.typical, (problem.node.shape[0], *problem.weights.shape))
        is_small = terms < _FEWEST_TERMS or columns < _FEWEST_COLUMNS
        is_small = is_small or (problem.known is not None and rows < _FEWEST_FLOAT_ROWS)
        return math.inf if is_small else self.least_cost

    def pack(self, problem: Problem) -> Node:
        weights = self._weights(problem)
        layout = weights and self.layout(weights)
        assert weights and layout
        parts = parts_of(problem.data, weights, layout)
        data, geometry = self.laid_out(problem, layout)
        key = self, problem.data, geometry.run
        split = problem.shared.conversions.setdefault(key, _staged(data, parts.data))
        operands = data, problem.packed(weights, layout), split
        return self.product(problem, geometry, (layout, parts), *operands)

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return _Loop(emitter, node, self.isa, *variant)


def _staged(data: Node, parts: int) -> Node:
    """In whole strips, or with no rows at all in a call that has only a few."""
    rows = data.shape[0]
    split = split_rows(build.take_slice(data, 0, 0, choose(rows - _FEW - 1, rows, 0)), parts)
    length = split.shape[1]
    assert isinstance(length, int)
    length += gap_after(length * BF16.itemsize) // BF16.itemsize
    return padded(padded(split, 1, length), 0, in_strips(rows, _FEW, 0))


class _Loop(WeightOnlyLoop):
    def __init__(
        self, emitter: CpuEmitter, node: Node, isa: InstructionSet, layout: Layout, parts: Parts
    ) -> None:
        super().__init__(emitter, node, isa, layout)
        self.name = f"amx, {self.form.title}, {parts.data} by {parts.weights} parts"
        self._matrices, self._least_sum = _Tiles(self, parts), parts.least_sum

    def multiply(self, block: Block) -> None:
        code = self.code
        is_done = Variable(code, self.emitter.index_value(self.geometry.row_count) > _FEW)
        with code.when(is_done.get()):
            self._matrices.multiply(block)
            is_done.set(self._is_ordinary(block))
        with code.when(~is_done.get()):
            self.direct(block, 1)

    def _is_ordinary(self, block: Block) -> Value:
        """Infinity has no parts, and subnormal numbers are lost. Vectors redo such a block."""
        code, lanes = self.code, self.kernel.columns
        top = Variable(code, code.constant(0, I32).spread(lanes))
        with code.loop(block.rows) as row, code.loop(code.opaque(block.panels)) as panel:
            bits = block.sums.load(self.place(block, row, panel, 0), I32, lanes)
            top.set(top.get().at_least(bits & 0x7FFFFFFF))
        largest = folded(Value.at_least, top.get())
        low, high = np.array([self._least_sum, np.inf], F32).view(I32).tolist()
        return (largest >= low) & (largest < high)


class _Tiles(MatrixTiles):
    """Weights with offsets are decoded whole. The others are scaled after the unit's sums."""

    loop: _Loop

    def __init__(self, loop: _Loop, parts: Parts) -> None:
        super().__init__(loop, loop.node.inputs[-1], BF16, parts.data, parts.weights)
        self._parts = parts

    def factors(self, group: Group, vector: int) -> list[Value]:
        return [] if self.loop.form.offsets else [self.loop.decoding.scales(group, vector)]

    def decode(self, group: Group, number: Value) -> None:
        code, layout = self.code, self.loop.layout
        vectors = [self._pairs(group, at) for at in range(self.loop.kernel.vectors)]
        with code.loop(code.opaque(layout.group // layout.unit)) as unit:
            done = number * layout.group + unit * layout.unit
            step, pairs = done / _STEP_TERMS, (done & _STEP_TERMS - 1) >> 1
            first = step * (self._parts.weights * self.matrix_bytes) + pairs * LINE
            for vector, pairs_of in enumerate(vectors):
                for pair, words in enumerate(pairs_of(unit)):
                    for part, word in enumerate(words):
                        place = vector * self.vector_bytes + part * self.matrix_bytes + pair * LINE
                        self.weights.store(first + place, word)

    def _pairs(self, group: Group, vector: int) -> Callable[[Value], Iterator[list[Value]]]:
        """Gives, for each two terms of a unit, their parts."""
        loop, decoding = self.loop, self.loop.decoding
        zero = decoding.zeros(group, vector, I32 if self._parts.has_small_integers else F32)
        whole = loop.weights_of(group, vector) if loop.form.offsets else None

        def by_splitting(unit: Value) -> Iterator[list[Value]]:
            for first in range(0, loop.layout.unit, 2):
                even, odd = (
                    whole(unit, at) if whole else decoding.values(group, unit, at, vector) - zero
                    for at in (first, first + 1)
                )
                yield split_pair(even, odd, self._parts.weights)

        def from_table(unit: Value) -> Iterator[list[Value]]:
            table = self.code.vector(np.arange(-SMALL, SMALL, dtype=F32).astype(BF16).view(I16))
            shift = in_each_byte(SMALL - zero)
            for quad in range(loop.layout.unit // QUAD):
                places = decoding.bytes(group, unit, quad, vector) + shift
                for first in (0, 2):
                    picks = [at - at % QUAD + first + at // 2 % 2 for at in range(places.lanes)]
                    yield [self.unit.pick_parts(table, shuffle([places], picks).bits_as(I16))]

        return from_table if self._parts.has_small_integers else by_splitting

    def add(
        self,
        totals: list[Variable],
        sums: list[Value],
        row: Value,
        vector: Value,
        first: Value,
        group: Value,
    ) -> None:
        scales = 1.0 if self.loop.form.offsets else self.factor(group, vector)
        for total, each in zip(totals, sums, strict=True):
            total.set(each.call("llvm.fmuladd", scales, total.get()))
