"""Float data by narrow weights, which are decoded in registers."""

from __future__ import annotations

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
from qcompile.lowering.cpu.products.low_bit.streaming import StreamingLoop
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.products.geometry import Geometry, padded
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.weights import packing
from qcompile.lowering.weights.packing import LARGEST_GROUP, Format, Packed


class WeightOnlyRoute(TiledRoute):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa, isa.floats)
        self.name, self.least_cost = "weight-only", 0.5

    def _packed(self, problem: Problem) -> Packed | None:
        if (weights := problem.narrow) is None:
            return None
        return problem.once(self, lambda: packing.pack(weights, self.kernel.columns))

    def accepts(self, problem: Problem) -> bool:
        return self._packed(problem) is not None

    def laid_out(self, problem: Problem, packed: Packed) -> tuple[Node, Geometry]:
        (rows, columns), terms = problem.node.shape, packed.words.shape[1] * packed.form.group
        geometry = Geometry(F32, 1, (1, 0), ((rows, terms),), (), terms, columns, False)
        return padded(problem.data, 1, terms), geometry

    def pack(self, problem: Problem) -> Node:
        packed = self._packed(problem)
        assert packed is not None
        data, geometry = self.laid_out(problem, packed)
        return self.product(problem, geometry, packed.form, data, problem.constant_of(packed))

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return WeightOnlyLoop(emitter, node, self.isa, variant)


class WeightOnlyLoop(StreamingLoop):
    most_single_rows, piece_terms = 3, LARGEST_GROUP

    def __init__(self, emitter: CpuEmitter, node: Node, isa: InstructionSet, form: Format) -> None:
        super().__init__(emitter, node, isa.floats, form)

    def _scaled_row(self, start: Value) -> tuple[Memory, Value, Memory]:
        """The row to multiply by, and its sum over each group."""
        code, form = self.code, self.form
        sums = self.emitter.function.scratch(self.groups * WORD)
        factors = [2.0 ** -self._shift(at) if self._stays(at) else 1 for at in range(form.unit)]
        if form.zero == 0 and set(factors) == {1}:
            return self.data, start, sums
        scaled = self.emitter.function.scratch(self.groups * form.group * WORD)
        vector = code.vector(np.array(factors, F32))
        with code.loop(self.groups) as group:
            total = Variable(code, code.constant(0, F32).spread(form.unit))
            first = group * (form.group * WORD)
            with code.loop(form.group // form.unit, first, form.unit * WORD) as at:
                values = self.data.load(start + at, F32, form.unit)
                scaled.store(at, values * vector)
                total.set(total.get() + values)
            sums.store(group * WORD, folded(add, total.get()))
        return scaled, code.constant(0), sums

    def single_row(self, block: Block, row: Value) -> None:
        code, form, kernel = self.code, self.form, self.kernel
        data, first, group_sums = self._scaled_row(block.start_of(row))
        chains = max((8 if form.group > 64 else 4) // kernel.vectors, 1)
        with code.loop(code.opaque(block.panels)) as panel:
            totals = self.variables(kernel.vectors)
            blocked = BlockedSums(code, totals, self.groups, PRODUCT_BLOCK)
            with blocked.loop(code.opaque(self.groups)) as group:
                start = self.group_start(block, panel, group)
                self.fetch_ahead(start, form.header_words * self.step_bytes)
                partial = [self.variables(chains) for _ in totals]
                with code.loop(form.group // form.unit) as step:
                    unit = self.unit_start(start, step)
                    self.fetch_ahead(unit, self.unit_bytes)
                    terms = first + (group * form.group + step * form.unit) * WORD
                    for term in range(form.unit):
                        x = data.load(terms + term * WORD, F32)
                        for at, chain in enumerate(each[term % chains] for each in partial):
                            weights = self.values(unit, term, at, in_place=True)
                            chain.set(kernel.step(chain.get(), x, weights))
                for at, (total, each) in enumerate(zip(totals, partial, strict=True)):
                    sums = reduce(add, (chain.get() for chain in each))
                    if form.zero != 0:
                        sums = sums - self.zeros(start, at) * group_sums.load(group * WORD, F32)
                    total.set(kernel.step(total.get(), sums, self.scales(start, at)))
            blocked.finish()
            self.keep([totals], block, row, panel)

    @property
    def decoded_bytes(self) -> int:
        return self.form.group * self.step_bytes

    def decode(self, start: Value, decoded: Memory, place: Value) -> None:
        form, vectors = self.form, range(self.kernel.vectors)
        parameters = [(self.scales(start, at), self.zeros(start, at)) for at in vectors]
        with self.code.loop(form.group // form.unit) as step:
            unit, first = self.unit_start(start, step), place + step * (form.unit * self.step_bytes)
            for term in range(form.unit):
                for at, (scale, zero) in enumerate(parameters):
                    offset = term * self.step_bytes + at * self.kernel.n * WORD
                    decoded.store(first + offset, (self.values(unit, term, at) - zero) * scale)

    def multiply_decoded(
        self, tile: Tile, starts: list[Value], decoded: Memory, first: Value, count: Value
    ) -> None:
        starts = [start + first * (self.form.group * WORD) for start in starts]
        with self.code.loop(count * (self.form.group // 2), step=2) as pair:
            for term in (pair, pair + 1):
                vectors = self.vectors(decoded, term * self.step_bytes)
                self.step(tile, self.data, [start + term * WORD for start in starts], vectors)
