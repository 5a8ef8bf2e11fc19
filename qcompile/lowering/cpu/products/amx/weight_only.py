"""Float data by constant weights, as bfloat16 parts on a matrix unit. A few rows run without it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F32, I16, I32, U8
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
from qcompile.lowering.cpu.products.low_bit.weight_only import WeightOnlyLoop, WeightOnlyRoute
from qcompile.lowering.cpu.products.tile_loop import Block, TileLoop
from qcompile.lowering.products.geometry import padded
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.weights import packing
from qcompile.lowering.weights.narrow import NarrowWeights
from qcompile.lowering.weights.packing import QUAD, Format

_FEW = WeightOnlyLoop.most_single_rows
_STEP_TERMS = MatrixUnit.ROW_BYTES // BF16.itemsize
_FEWEST_TERMS = _FEWEST_COLUMNS = 64
_FEWEST_FLOAT_ROWS = 96  # for which splitting float32 weights into parts pays


class MatrixFloatRoute(WeightOnlyRoute):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        self.name, self.least_cost = "amx weight-only", 0.25

    def _weights(self, problem: Problem) -> NarrowWeights | None:
        if problem.known is None:
            return problem.narrow
        is_matrix = isinstance(problem.node.op, ops.MatMul) and problem.known.ndim == 2
        return NarrowWeights(problem.known) if problem.is_float and is_matrix else None

    def accepts(self, problem: Problem) -> bool:
        weights, rows = self._weights(problem), problem.node.shape[0]
        if weights is None or not weights.codes.size or (isinstance(rows, int) and rows <= _FEW):
            return False
        fits = weights.period % _STEP_TERMS == 0 and len(weights.codes) <= packing.MOST_TERMS
        return fits and is_moderate(weights)

    def cost(self, problem: Problem) -> float:
        rows, terms, columns = map(problem.typical, (problem.node.shape[0], *problem.weights.shape))
        is_small = terms < _FEWEST_TERMS or columns < _FEWEST_COLUMNS
        is_small = is_small or (problem.known is not None and rows < _FEWEST_FLOAT_ROWS)
        return math.inf if is_small else self.least_cost

    def pack(self, problem: Problem) -> Node:
        weights = self._weights(problem)
        assert weights is not None
        packed = packing.pack(weights, self.kernel.columns, smallest=_STEP_TERMS)
        assert packed is not None
        parts, (data, geometry) = (
            parts_of(problem.data, weights, packed),
            self.laid_out(problem, packed),
        )
        key = self, problem.data, geometry.run
        split = problem.shared.conversions.setdefault(key, _staged(data, parts.data))
        operands = data, problem.constant_of(packed), split
        return self.product(problem, geometry, (packed.form, parts), *operands)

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
        self, emitter: CpuEmitter, node: Node, isa: InstructionSet, form: Format, parts: Parts
    ) -> None:
        super().__init__(emitter, node, isa, form)
        self.name = f"amx, {form}, {parts.data} by {parts.weights} parts"
        self._matrices, self._least_sum = _Tiles(self, parts), parts.least_sum

    def multiply(self, block: Block) -> None:
        code = self.code
        is_done = Variable(code, self.emitter.index_value(self.geometry.row_count) > _FEW)
        with code.when(is_done.get()):
            self._matrices.multiply(block)
            is_done.set(self._is_ordinary(block))
        with code.when(~is_done.get()):
            self.one_by_one(block)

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
    def __init__(self, loop: _Loop, parts: Parts) -> None:
        super().__init__(loop, loop.node.inputs[-1], BF16, parts.data, parts.weights)
        self._parts = parts

    def decode(self, start: Value, group: Value) -> None:
        loop, code, form = self.loop, self.code, self.loop.form
        zeros = [loop.zeros(start, at) for at in range(loop.kernel.vectors)]
        with code.loop(code.opaque(form.group // form.unit)) as number:
            unit, done = loop.unit_start(start, number), group * form.group + number * form.unit
            step, pairs = done / _STEP_TERMS, (done & _STEP_TERMS - 1) >> 1
            first = step * (self._parts.weights * self.matrix_bytes) + pairs * LINE
            for vector, zero in enumerate(zeros):
                for pair, words in enumerate(self._pairs(unit, vector, zero)):
                    for part, word in enumerate(words):
                        place = vector * self.vector_bytes + part * self.matrix_bytes + pair * LINE
                        self.weights.store(first + place, word)

    def _pairs(self, unit: Value, vector: int, zero: Value) -> Iterator[list[Value]]:
        """For each two terms of a unit, their parts."""
        loop = self.loop
        if not self._parts.has_small_integers:
            for term in range(0, loop.form.unit, 2):
                even, odd = (loop.values(unit, term + at, vector) - zero for at in (0, 1))
                yield split_pair(even, odd, self._parts.weights)
            return
        table = self.code.vector(np.arange(-SMALL, SMALL, dtype=F32).astype(BF16).view(I16))
        shift = in_each_byte(SMALL - zero.to(I32))
        for quad in range(loop.form.unit // QUAD):
            places = loop.quad(unit, quad, vector).bits_as(U8) + shift
            for first in (0, 2):
                picks = [at - at % QUAD + first + at // 2 % 2 for at in range(places.lanes)]
                yield [self.unit.pick_parts(table, shuffle([places], picks).bits_as(I16))]

    def add(
        self,
        totals: list[Variable],
        sums: list[Value],
        row: Value,
        vector: Value,
        first: Value,
        group: Value,
    ) -> None:
        scales = self.scales(group, vector)
        for total, each in zip(totals, sums, strict=True):
            total.set(each.call("llvm.fmuladd", scales, total.get()))
