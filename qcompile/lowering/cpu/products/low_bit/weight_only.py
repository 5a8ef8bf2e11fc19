"""Float data by narrow weights, which are decoded in registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from qcompile.ir.graph import Node
from qcompile.ir.types import F32
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import Value, folded
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.cpu.products.low_bit.decoding import Group
from qcompile.lowering.cpu.products.low_bit.streaming import StreamingLoop
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.products.geometry import Geometry, padded
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.weights.layout import LARGEST_GROUP, SMALLEST_GROUP, Layout, Order
from qcompile.lowering.weights.narrow import NarrowWeights


class WeightOnlyRoute(TiledRoute):
    smallest_group = SMALLEST_GROUP

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa, isa.floats)
        self.name, self.least_cost = "weight-only", 0.5

    def layout(self, weights: NarrowWeights) -> Layout | None:
        order = Order.TERMS if weights.form.codes.bits >= 8 else Order.QUADS
        return Layout.fitting(
            weights.form, weights.terms, self.kernel.columns, order, smallest=self.smallest_group
        )

    def accepts(self, problem: Problem) -> bool:
        return problem.narrow is not None and self.layout(problem.narrow) is not None

    def laid_out(self, problem: Problem, layout: Layout) -> tuple[Node, Geometry]:
        (rows, columns), terms = problem.node.shape, layout.groups * layout.group
        geometry = Geometry(F32, 1, (1, 0), ((rows, terms),), (), terms, columns, False)
        return padded(problem.data, 1, terms), geometry

    def pack(self, problem: Problem) -> Node:
        weights = problem.narrow
        layout = weights and self.layout(weights)
        assert weights and layout
        data, geometry = self.laid_out(problem, layout)
        return self.product(problem, geometry, layout, data, problem.packed(weights, layout))

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return WeightOnlyLoop(emitter, node, self.isa, variant)


class WeightOnlyLoop(StreamingLoop):
    most_single_rows, piece_terms = 3, LARGEST_GROUP

    def __init__(
        self, emitter: CpuEmitter, node: Node, isa: InstructionSet, layout: Layout
    ) -> None:
        super().__init__(emitter, node, isa.floats, layout)

    def _scaled_row(self, start: Value) -> tuple[Memory, Value, Memory]:
        """The row to multiply by, and its sum over each group."""
        code, size, unit = self.code, self.layout.group, self.layout.unit
        sums = self.emitter.function.scratch(self.groups * WORD)
        factors = [2.0 ** -self.decoding.left_shift(at) for at in range(unit)]
        if self.decoding.zero == 0 and not self.form.offsets and set(factors) == {1}:
            return self.data, start, sums
        scaled = self.emitter.function.scratch(self.groups * size * WORD)
        vector = code.vector(np.array(factors, F32))
        with code.loop(self.groups) as group:
            total = Variable(code, code.constant(0, F32).spread(unit))
            with code.loop(size // unit, group * (size * WORD), unit * WORD) as at:
                values = self.data.load(start + at, F32, unit)
                scaled.store(at, values * vector)
                total.set(total.get() + values)
            sums.store(group * WORD, folded(add, total.get()))
        return scaled, code.constant(0), sums

    def single_row(self, block: Block, row: Value) -> None:
        code, layout, kernel, decoding = self.code, self.layout, self.kernel, self.decoding
        data, first, group_sums = self._scaled_row(block.start_of(row))
        chains = max((8 if layout.group > 64 else 4) // kernel.vectors, 1)
        header_bytes = self.group_bytes - layout.code_bytes
        with code.loop(code.opaque(block.panels)) as panel:
            totals = self.variables(kernel.vectors)
            blocked = BlockedSums(code, totals, self.groups, PRODUCT_BLOCK)
            with blocked.loop(code.opaque(self.groups)) as number:
                group = self.group_at(block, panel, number)
                start = self.progress(group)
                self.fetch_ahead(start, header_bytes)
                partial = [self.variables(chains) for _ in totals]
                with code.loop(layout.group // layout.unit) as unit:
                    size = decoding.unit_bytes
                    self.fetch_ahead(start + (unit * size + header_bytes), size)
                    terms = first + (number * layout.group + unit * layout.unit) * WORD
                    for term in range(layout.unit):
                        x = data.load(terms + term * WORD, F32)
                        for at, chain in enumerate(each[term % chains] for each in partial):
                            weights = decoding.values(group, unit, term, at, in_place=True)
                            chain.set(kernel.step(chain.get(), x, weights))
                for at, (total, each) in enumerate(zip(totals, partial, strict=True)):
                    sums = reduce(add, (chain.get() for chain in each))
                    if decoding.zero != 0:
                        sums -= decoding.zeros(group, at) * group_sums.load(number * WORD, F32)
                    total.set(kernel.step(total.get(), sums, decoding.scales(group, at)))
                    if self.form.offsets:
                        data_sum = group_sums.load(number * WORD, F32)
                        total.set(kernel.step(total.get(), data_sum, decoding.offsets(group, at)))
            blocked.finish()
            self.keep([totals], block, row, panel)

    @property
    def decoded_bytes(self) -> int:
        return self.layout.group * self.step_bytes

    def weights_of(self, group: Group, vector: int) -> Callable[[Value, int], Value]:
        """Gives one term of a unit, for each column."""
        decoding = self.decoding
        scale, zero = decoding.scales(group, vector), decoding.zeros(group, vector)
        offset = decoding.offsets(group, vector) if self.form.offsets else None

        def weights(unit: Value, term: int) -> Value:
            steps = decoding.values(group, unit, term, vector) - zero
            return steps * scale if offset is None else steps.call("llvm.fmuladd", scale, offset)

        return weights

    def decode(self, group: Group, decoded: Memory, place: Value) -> None:
        layout = self.layout
        vectors = [self.weights_of(group, at) for at in range(self.kernel.vectors)]
        with self.code.loop(layout.group // layout.unit) as unit:
            first = place + unit * (layout.unit * self.step_bytes)
            for term in range(layout.unit):
                for at, weights in enumerate(vectors):
                    offset = term * self.step_bytes + at * self.kernel.n * WORD
                    decoded.store(first + offset, weights(unit, term))

    def multiply_decoded(
        self, tile: Tile, starts: list[Value], decoded: Memory, first: Value, count: Value
    ) -> None:
        starts = [start + first * (self.layout.group * WORD) for start in starts]
        with self.code.loop(count * (self.layout.group // 2), step=2) as pair:
            for term in (pair, pair + 1):
                vectors = self.vectors(decoded, term * self.step_bytes)
                self.step(tile, self.data, [start + term * WORD for start in starts], vectors)
