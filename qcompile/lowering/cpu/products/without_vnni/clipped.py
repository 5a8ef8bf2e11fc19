"""Exact products of bytes where the multiply sums in 16 bits, at nearly its full speed.

Rows are copied to scratch memory. `staging` centres them, and clips the few codes that could make a
sum overflow. Then `clipped_tiles` multiplies them, and adds what was clipped off.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import I64, U8
from qcompile.lowering.codegen.values import Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import BytePairs, InstructionSet
from qcompile.lowering.cpu.products.register_tiles import BytePairRoute
from qcompile.lowering.cpu.products.tile_loop import Block, TileLoop
from qcompile.lowering.cpu.products.without_vnni import clipping
from qcompile.lowering.cpu.products.without_vnni.clipped_tiles import (
    ONE_ROW_PANELS,
    Arguments,
    routine,
)
from qcompile.lowering.cpu.products.without_vnni.clipping import CHUNK, SPAN, UNIT_STEPS
from qcompile.lowering.cpu.products.without_vnni.staging import RAW, SCRATCH_PLANES
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem

_MOST_TILES = 4
_SAMPLED_CHUNKS = 4
# With fewer columns, clipping a row takes too large a share of the time.
_FEWEST_COLUMNS = 48


class ClippedRoute(BytePairRoute):
    def __init__(self, isa: InstructionSet, pairs: BytePairs) -> None:
        super().__init__(isa, pairs)
        self.name, self.least_cost = f"{pairs.kernel.name} clipped bytes", 0.55

    def accepts(self, problem: Problem) -> bool:
        return (
            super().accepts(problem)
            and problem.typical(self.operands(problem).geometry.run) >= CHUNK
        )

    def cost(self, problem: Problem) -> float:
        columns = problem.typical(self.operands(problem).geometry.columns)
        return self.least_cost if columns >= _FEWEST_COLUMNS else math.inf

    def pack(self, problem: Problem) -> Node:
        data, _, geometry = self.operands(problem)
        tables = map(build.constant, clipping.arrange(self.panels(problem)))
        return self.product(problem, geometry, None, data, *tables)

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return ClippedLoop(emitter, node, self)


class ClippedLoop(TileLoop):
    fewest_block_columns, block_widening = 128, 2  # each block clips the rows anew

    def __init__(self, emitter: CpuEmitter, node: Node, route: ClippedRoute) -> None:
        super().__init__(emitter, node, route.kernel)
        self._pairs, self.name = route.pairs, route.name
        run, terms, words = self.geometry.run, self.geometry.words * WORD, node.inputs[1].shape[1]
        assert isinstance(run, int) and isinstance(terms, int) and isinstance(words, int)
        self._run, self._terms, self._words = run, terms, words
        self._pitch = clipping.pitch_of(words)
        # With a panel of weights, the staged rows stay in the first-level cache.
        room = route.isa.first_level_bytes * 3 // 8
        self.rows *= max(min(room // (self.rows * self._pitch), _MOST_TILES), 1)
        self._plane = (self.rows * self._pitch // SPAN + 2) * SPAN
        self._staged = emitter.function.scratch(SCRATCH_PLANES * self._plane)

    def multiply(self, block: Block) -> None:
        centre = self._centre(block.start_of(0))
        self._copy_rows(block, centre)
        totals, limits, bound = self.tables
        panel_bytes = self._words * self.step_bytes
        ahead = block.panels_after.at_most(block.most_panels) if block.fetching_tiles else 0
        arguments = Arguments(
            staged=self._staged.address(),
            plane=self._plane,
            pitch=self._pitch,
            rows=block.rows,
            centre=centre.to(I64),
            limits=limits.address(),
            period=self.emitter.index(self.node.inputs[3].type.nbytes),
            bound=bound.load(0, U8).to(I64),
            weights=self.weights.address(block.first_panel * panel_bytes),
            totals=totals.address(block.first_panel * self.step_bytes),
            units=self._words // UNIT_STEPS,
            panels=block.panels,
            sums=block.sums.address(),
            sums_pitch=block.most_panels * self.step_bytes,
            ahead=ahead * panel_bytes,
            first_tile=block.first_tile,
            fetching_shift=max(block.fetching_tiles.bit_length() - 1, 0),
        )

        def call(height: int) -> None:
            self.emitter.function.call(routine(self._pairs, height), *arguments)

        if self.often_has_one_row:
            self.lower_heights = [1]
            self.code.either(block.rows.equals(1), partial(call, 1), partial(call, self.tile_rows))
        else:
            call(self.tile_rows)
        if self.tile_rows == 1 and block.most_panels >= ONE_ROW_PANELS:
            self.tile_panels = ONE_ROW_PANELS

    def _centre(self, start: Value) -> Value:
        """Any code gives the exact result, and the mean is fastest."""
        count = min(self._run // CHUNK, _SAMPLED_CHUNKS)
        samples = [self.data.load(start + at * CHUNK, U8, CHUNK) for at in range(count)]
        sums = list(map(self._pairs.byte_sums, samples))
        first, *rest = sum(sums[1:], sums[0]).parts(1)
        return unsigned_divided(sum(rest, first), count * CHUNK).to(U8)

    def _copy_rows(self, block: Block, centre: Value) -> None:
        """Each row, and the last span, is filled up with the centre."""
        code, first = self.code, RAW * self._plane

        def copy(source: Value, target: Value) -> None:
            self._staged.store(target, self.data.load(source, U8, CHUNK))

        with code.loop(block.rows) as row:
            start, place = block.start_of(row), row * self._pitch + first
            for at in range(self._terms // CHUNK * CHUNK, self._pitch, CHUNK):
                self._staged.store(place + at, centre.spread(CHUNK))
            with self.walk(self.geometry.taps) as (tap, offset):
                source, target = start + offset, place + tap * self._run
                with code.loop(self._run // CHUNK, step=CHUNK) as chunk:
                    copy(source + chunk, target + chunk)
                if self._run % CHUNK:
                    copy(source + (self._run - CHUNK), target + (self._run - CHUNK))
        for at in range(0, SPAN - math.gcd(self._pitch, SPAN), CHUNK):
            self._staged.store(block.rows * self._pitch + (first + at), centre.spread(CHUNK))
