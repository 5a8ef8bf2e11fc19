"""Float data by weights of 8 or 4 bits, which are decoded in registers.

A few rows read each weight once, straight from memory. More rows share a piece of decoded weights
that stays in the first-level cache.
"""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

import numpy as np

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I32, Array
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import U32, Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet, Microkernel
from qcompile.lowering.cpu.products.tile_loop import Block, TileLoop
from qcompile.lowering.cpu.products.tiled import TiledRoute
from qcompile.lowering.products import low_bit
from qcompile.lowering.products.geometry import Geometry, padded
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.low_bit import LARGEST_GROUP, OCTET, Format
from qcompile.lowering.products.problem import Problem

_MOST_SINGLE_ROWS = 3
_MOST_TILES = 22
_PREFETCH_BYTES = 2048
_LINE = 64
# A masked nibble is left where it is, as 16^n times its value, and its data is scaled instead.
_NIBBLE_WEIGHTS = np.array([16.0**-n for n in range(OCTET - 1)] + [1.0], F32)


class WeightOnlyRoute(TiledRoute):
    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa, isa.floats)
        self.name, self.least_cost = "weight-only", 0.5

    def _packed(self, problem: Problem) -> tuple[Format, Array] | None:
        return problem.once(self, lambda: low_bit.pack(problem.weights, self.kernel.columns))

    def accepts(self, problem: Problem) -> bool:
        return problem.has_unpacked_floats and self._packed(problem) is not None

    def pack(self, problem: Problem) -> Node:
        packed = self._packed(problem)
        assert packed is not None
        (form, words), (rows, columns) = packed, problem.node.shape
        terms = words.shape[1] * form.group
        geometry = Geometry(F32, 1, (1, 0), ((rows, terms),), (), terms, columns, False)
        return self.product(
            problem, geometry, form, padded(problem.data, 1, terms), build.constant(words)
        )

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return WeightOnlyLoop(emitter, node, self.kernel, variant)


class WeightOnlyLoop(TileLoop):
    streams_weights = True

    def __init__(self, emitter: CpuEmitter, node: Node, kernel: Microkernel, form: Format) -> None:
        super().__init__(emitter, node, kernel)
        groups, row_count, self.name = node.inputs[1].shape[1], self.geometry.row_count, str(form)
        assert isinstance(groups, int)
        self._form, self._groups, self._row_count = form, groups, row_count
        self._group_bytes = form.group_words * self.step_bytes
        self._octet_bytes = OCTET * self.kernel.columns * form.bits // 8
        tiles = -(-row_count // self.rows) if isinstance(row_count, int) else _MOST_TILES
        self.rows *= -(-tiles // -(-tiles // _MOST_TILES))

    def multiply(self, block: Block) -> None:
        def one_by_one() -> None:
            with self.code.loop(block.rows) as row:
                self._single_row(block, row)

        if not isinstance(self._row_count, int):
            self.code.either(
                block.rows <= _MOST_SINGLE_ROWS, one_by_one, lambda: self._tiles(block)
            )
        elif self._row_count <= _MOST_SINGLE_ROWS:
            one_by_one()
        else:
            self._tiles(block)

    def _group_start(self, block: Block, panel: Value, group: Value) -> Value:
        return ((block.first_panel + panel) * self._groups + group) * self._group_bytes

    def _parameters(self, start: Value) -> list[tuple[Value, Value]]:
        """The scales and zero points of each vector."""
        zeros = (
            self.vectors(self.weights, start + self.step_bytes) if self._form.zero is None else None
        )
        return [
            (scale, zeros[at] if zeros else scale.like(self._form.zero or 0.0))
            for at, scale in enumerate(self.vectors(self.weights, start))
        ]

    def _codes(self, octet: Value, term: int, vector: int, *, in_place: bool) -> Value:
        lanes = self.kernel.n
        if self._form.bits == 8:
            return self.weights.load(
                octet + term * self.kernel.columns + vector * lanes, I8, lanes
            ).to(F32)
        word = self.weights.load(octet + vector * lanes * WORD, U32, lanes)
        stays = in_place and term < OCTET - 1
        return (word & 15 << 4 * term if stays else word >> 4 * term & 15).bits_as(I32).to(F32)

    def _scaled_row(self, start: Value) -> tuple[Memory, Value, Memory]:
        """The row to multiply by, and its sum over each group."""
        code, form = self.code, self._form
        sums = self.emitter.function.scratch(self._groups * WORD)
        if form.bits == 8 and form.zero == 0:
            return self.data, start, sums
        scaled = self.emitter.function.scratch(self._groups * form.group * WORD)
        factors = code.vector(_NIBBLE_WEIGHTS if form.bits == 4 else np.ones(OCTET, F32))
        with code.loop(self._groups) as group:
            total = Variable(code, code.constant(0, F32).spread(OCTET))
            with code.loop(form.group // OCTET, group * (form.group * WORD), OCTET * WORD) as at:
                values = self.data.load(start + at, F32, OCTET)
                scaled.store(at, values * factors)
                total.set(total.get() + values)
            folded = total.get()
            while folded.lanes > 1:
                folded = add(*folded.parts(folded.lanes // 2))
            sums.store(group * WORD, folded)
        return scaled, code.constant(0), sums

    def _single_row(self, block: Block, row: Value) -> None:
        code, form, kernel = self.code, self._form, self.kernel
        data, first, group_sums = self._scaled_row(block.start_of(row))
        zero = code.constant(0, F32).spread(kernel.n)
        chains = max((8 if form.group > 64 else 4) // kernel.vectors, 1)
        with code.loop(block.panels) as panel:
            totals = [Variable(code, zero) for _ in range(kernel.vectors)]
            blocked = BlockedSums(code, totals, self._groups, PRODUCT_BLOCK)
            with blocked.loop(self.emitter.function.argument(self._groups)) as group:
                start = self._group_start(block, panel, group)
                self.weights.prefetch(start + _PREFETCH_BYTES)
                partial = [[Variable(code, zero) for _ in range(chains)] for _ in totals]
                with code.loop(form.group // OCTET) as step:
                    octet = start + step * self._octet_bytes + form.header_words * self.step_bytes
                    for line in range(0, self._octet_bytes, _LINE):
                        self.weights.prefetch(octet + line + _PREFETCH_BYTES)
                    for term in range(OCTET):
                        x = data.load(
                            first + (group * form.group + step * OCTET + term) * WORD, F32
                        )
                        for at, chain in enumerate(each[term % chains] for each in partial):
                            chain.set(
                                kernel.step(
                                    chain.get(), x, self._codes(octet, term, at, in_place=True)
                                )
                            )
                for total, each, (scale, offset) in zip(
                    totals, partial, self._parameters(start), strict=True
                ):
                    sums = reduce(add, (chain.get() for chain in each))
                    if form.zero != 0:
                        sums = sums - offset * group_sums.load(group * WORD, F32)
                    total.set(kernel.step(total.get(), sums, scale))
            blocked.finish()
            self.keep([totals], block, row, panel)

    def _tiles(self, block: Block) -> None:
        code, form = self.code, self._form
        together = LARGEST_GROUP // form.group
        decoded = self.emitter.function.scratch(together * form.group * self.step_bytes)
        tiles = (block.rows + (self.tile_rows - 1)) / self.tile_rows
        with (
            code.loop(-(-self._groups // together), step=together) as first,
            code.loop(block.panels) as panel,
        ):
            count = (self._groups - first).at_most(together)
            self._decode(self._group_start(block, panel, first), count, decoded)
            with code.loop(tiles, step=self.tile_rows) as row:
                starts = [
                    block.start_of(row + at) + first * (form.group * WORD)
                    for at in range(self.tile_rows)
                ]
                zero = code.constant(0, F32).spread(self.kernel.n)
                tile = [[Variable(code, zero) for _ in range(self.kernel.vectors)] for _ in starts]
                with code.loop(count * (form.group // 2), step=2) as pair:
                    for term in (pair, pair + 1):
                        vectors = self.vectors(decoded, term * self.step_bytes)
                        self.step(
                            tile, self.data, [start + term * WORD for start in starts], vectors
                        )
                # Added last, so that no running total is longer than one piece of weights.
                with code.when(first > 0):
                    for at, variables in enumerate(tile):
                        earlier = self.vectors(block.sums, self.place(block, row + at, panel, 0))
                        for variable, sums in zip(variables, earlier, strict=True):
                            variable.set(variable.get() + sums)
                self.keep(tile, block, row, panel)

    def _decode(self, first: Value, groups: Value, decoded: Memory) -> None:
        code, form = self.code, self._form
        with code.loop(groups) as group:
            start = first + group * self._group_bytes
            parameters = self._parameters(start)
            with code.loop(form.group // OCTET) as step:
                octet = start + step * self._octet_bytes + form.header_words * self.step_bytes
                self.weights.prefetch(octet + self._groups * self._group_bytes, level=2)
                for term in range(OCTET):
                    place = (group * form.group + step * OCTET + term) * self.step_bytes
                    for at, (scale, zero) in enumerate(parameters):
                        weights = (self._codes(octet, term, at, in_place=False) - zero) * scale
                        decoded.store(place + at * self.kernel.n * WORD, weights)
