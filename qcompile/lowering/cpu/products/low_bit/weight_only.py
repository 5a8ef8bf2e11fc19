"""Float data by narrow weights, which are decoded in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import F32
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import Value, folded, unsigned_divided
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

_TALLEST_TILE, _TILES_IN_A_BAND = 6, 22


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


class SteadyRoute(WeightOnlyRoute):
    """Any number of rows take the steps that one does, and so each gets the same bits."""

    def pack(self, problem: Problem) -> Node:
        weights = problem.narrow
        layout = weights and self.layout(weights)
        assert weights and layout
        data, geometry = self.laid_out(problem, layout)
        operands = [data, problem.packed(weights, layout)]
        if layout.form.zero != layout.origin() or layout.form.offsets:
            groups = build.reshape(data, (data.shape[0], layout.groups, layout.group))
            sums = build.reduce("add", groups, [2])
            operands.append(
                problem.shared.conversions.setdefault((problem.data, groups.shape), sums)
            )
        return self.product(problem, geometry, layout, *operands)

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return _SteadyLoop(emitter, node, self.isa, variant)


class WeightOnlyLoop(StreamingLoop):
    direct_tiles: tuple[tuple[int, float], ...] = ((1, 3),)
    piece_terms = LARGEST_GROUP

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

    @property
    def chains(self) -> int:
        """How many sums take turns within a group, so that no multiply waits for another."""
        return max((8 if self.layout.group > 64 else 4) // self.kernel.vectors, 1)

    def group_sums(self, start: Value, own: Memory | None) -> Callable[[Value], Value]:
        """Of the row at this offset, by the group's number."""
        assert own is not None
        return lambda number: own.load(number * WORD, F32)

    def direct(self, block: Block, height: int) -> None:
        panels = partial(self.code.loop, self.code.opaque(block.panels))
        if height > 1:
            with panels() as panel, self.tiles_of(block, height) as (row, starts):
                sums = [self.group_sums(start, None) for start in starts]
                self.keep(self._tile(block, panel, self.data, starts, sums), block, row, panel)
            return
        with self.tiles_of(block, 1) as (row, (start,)):
            data, first, own = self._scaled_row(start)
            with panels() as panel:
                tile = self._tile(block, panel, data, [first], [self.group_sums(start, own)])
                self.keep(tile, block, row, panel)

    def _tile(
        self,
        block: Block,
        panel: Value,
        data: Memory,
        starts: list[Value],
        group_sums: list[Callable[[Value], Value]],
    ) -> Tile:
        """A lone row is scaled, so that its codes need no shift. Powers of two change no bit."""
        code, layout, kernel, decoding = self.code, self.layout, self.kernel, self.decoding
        header_bytes, vectors = self.group_bytes - layout.code_bytes, range(kernel.vectors)
        tile = [self.variables(kernel.vectors) for _ in starts]
        blocked = BlockedSums(code, [x for line in tile for x in line], self.groups, PRODUCT_BLOCK)
        with blocked.loop(code.opaque(self.groups)) as number:
            group = self.group_at(block, panel, number)
            start = self.progress(group)
            self.fetch_ahead(start, header_bytes)
            chains = [[self.variables(self.chains) for _ in vectors] for _ in starts]
            units = layout.group // layout.unit
            with code.loop(units if len(starts) == 1 else code.opaque(units)) as unit:
                size = decoding.unit_bytes
                self.fetch_ahead(start + (unit * size + header_bytes), size)
                terms = (number * layout.group + unit * layout.unit) * WORD
                for term in range(layout.unit):
                    read = partial(decoding.values, group, unit, term, in_place=len(starts) == 1)
                    weights = list(map(read, vectors))
                    for first, line in zip(starts, chains, strict=True):
                        x = data.load(first + terms + term * WORD, F32)
                        for each, vector in zip(line, weights, strict=True):
                            chain = each[term % self.chains]
                            chain.set(kernel.step(chain.get(), x, vector))
            for at in vectors:
                for totals, line, data_sum in zip(tile, chains, group_sums, strict=True):
                    sums = reduce(add, (chain.get() for chain in line[at]))
                    if decoding.zero != 0:
                        sums = kernel.step(sums, data_sum(number), 0.0 - decoding.zeros(group, at))
                    total = kernel.step(totals[at].get(), sums, decoding.scales(group, at))
                    if self.form.offsets:
                        total = kernel.step(total, data_sum(number), decoding.offsets(group, at))
                    totals[at].set(total)
        blocked.finish()
        return tile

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
    ) -> Iterator[Value]:
        code, size = self.code, self.layout.group
        starts = [start + first * (size * WORD) for start in starts]
        with code.loop(count) as group:
            yield group
            with code.loop(code.opaque(size // 2), group * size, 2) as pair:
                for term in (pair, pair + 1):
                    vectors = self.vectors(decoded, term * self.step_bytes)
                    self.step(tile, self.data, [start + term * WORD for start in starts], vectors)


class _SteadyLoop(WeightOnlyLoop):
    def __init__(
        self, emitter: CpuEmitter, node: Node, isa: InstructionSet, layout: Layout
    ) -> None:
        super().__init__(emitter, node, isa, layout)
        height = min((isa.registers - 4) // (self.chains * self.kernel.vectors), _TALLEST_TILE)
        self.direct_tiles = (1, 1), (height, math.inf)
        self.share_decoding(height, _TILES_IN_A_BAND)

    @property
    def chains(self) -> int:
        return max(4 // self.kernel.vectors, 1)

    def group_sums(self, start: Value, own: Memory | None) -> Callable[[Value], Value]:
        first = unsigned_divided(start, self.layout.group)
        return lambda number: self.tables[0].load(first + number * WORD, F32)
