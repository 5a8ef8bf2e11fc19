"""Exact byte products on AVX2, at the speed of seven-bit data.

Most codes of a tensor lie in a window of 128 values. Rows are copied to scratch memory and clipped
to that window, so that several steps add up in 16 bits; see `clipping`. What was clipped off is
added afterwards: element by element if there is little of it, else in a second pass.
"""

from __future__ import annotations

import math
from typing import Any

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import I16, I32, I64, U8
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import U32, Index, Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import BytePairs, InstructionSet
from qcompile.lowering.cpu.products import clipping
from qcompile.lowering.cpu.products.tile_loop import Block, TileLoop
from qcompile.lowering.cpu.products.tiled import BytePairRoute
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem

_MOST_TILES = 4
_SAMPLED_CHUNKS = 4


CHUNK = 32  # the bytes whose outliers one 32-bit mask lists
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
        group = clipping.best_group(self.sample(problem), self.pairs)
        tables = map(build.constant, clipping.arrange(self.panels(problem), group))
        return self.product(problem, geometry, group, data, *tables)

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return ClippedLoop(emitter, node, self, variant)


class ClippedLoop(TileLoop):
    fewest_block_columns = 128  # each block clips the rows anew

    def __init__(self, emitter: CpuEmitter, node: Node, route: ClippedRoute, group: int) -> None:
        """`group` is how many steps are added in 16 bits."""
        super().__init__(emitter, node, route.kernel)
        self._pairs, self._group, self.name = (
            route.pairs,
            group,
            f"{route.name} in groups of {group}",
        )
        run, terms, words = self.geometry.run, self.geometry.words * WORD, node.inputs[1].shape[1]
        assert isinstance(run, int) and isinstance(terms, int) and isinstance(words, int)
        self._run, self._terms, self._words = run, terms, words
        self._pitch = -(-words * WORD // CHUNK) * CHUNK
        # With a panel of weights, the staged rows stay in the first-level cache.
        room = route.isa.first_level_bytes * 3 // 8
        self.rows *= max(min(room // (self.rows * self._pitch), _MOST_TILES), 1)
        self._size = self.rows * self._pitch
        # The clipped rows, what was clipped off them, and the rows as they were.
        self._staged = emitter.function.scratch(3 * self._size)
        self._outliers = emitter.function.scratch(self._size // CHUNK * 2 * WORD)

    def multiply(self, block: Block) -> None:
        code = self.code
        base = self._window(block.start_of(0))
        self._copy_rows(block, base)
        chunks, count = self._clip(block, base)
        budget = block.rows * block.panels * (self._words * self._pairs.step_cost // self.tile_rows)
        is_dense = (
            count * (block.panels * self._pairs.adding_cost + self._pairs.finding_cost) > budget
        )
        with code.when(is_dense), code.loop(block.rows * (self._pitch // CHUNK), step=CHUNK) as at:
            whole, low = (self._staged.load(at + part * self._size, U8, CHUNK) for part in (2, 0))
            self._staged.store(at + self._size, whole - low)
        passes, shift = is_dense.select(2, 1), is_dense.select(0, base.to(I64)).to(I32)
        tiles = unsigned_divided(block.rows + (self.tile_rows - 2), self.tile_rows)
        with code.loop(code.opaque(block.panels)) as panel:
            with code.loop(tiles, step=self.tile_rows) as row:
                self._tile(block, panel, row, self.tile_rows, passes, shift)
            with code.when(tiles * self.tile_rows < block.rows):
                self._tile(block, panel, block.rows - 1, 1, passes, shift)
        self._add_outliers(block, is_dense.select(0, chunks), base)

    def _window(self, start: Value) -> Value:
        """Its lowest code. Any gives the exact result, and one around the mean is fastest."""
        count = min(self._run // CHUNK, _SAMPLED_CHUNKS)
        samples = [self.data.load(start + at * CHUNK, U8, CHUNK) for at in range(count)]
        sums = list(map(self._pairs.byte_sums, samples))
        first, *rest = sum(sums[1:], sums[0]).parts(1)
        return (
            (unsigned_divided(sum(rest, first), count * CHUNK) - 64).at_least(0).at_most(128).to(U8)
        )

    def _copy_rows(self, block: Block, base: Value) -> None:
        def copy(source: Value, target: Value) -> None:
            self._staged.store(target, self.data.load(source, U8, CHUNK))

        with self.code.loop(block.rows) as row:
            start, place = block.start_of(row), row * self._pitch + 2 * self._size
            for at in range(self._terms // CHUNK * CHUNK, self._pitch, CHUNK):
                self._staged.store(place + at, base.spread(CHUNK))
            with self.walk(self.geometry.taps) as (tap, offset):
                source, target = start + offset, place + tap * self._run
                with self.code.loop(self._run // CHUNK, step=CHUNK) as chunk:
                    copy(source + chunk, target + chunk)
                if self._run % CHUNK:
                    copy(source + (self._run - CHUNK), target + (self._run - CHUNK))

    def _clip(self, block: Block, base: Value) -> tuple[Value, Value]:
        """Lists the chunks that have outliers. Gives the number of those, and of outliers."""
        code = self.code
        chunks, count = Variable(code, code.constant(0)), Variable(code, code.constant(0))
        with code.loop(block.rows * (self._pitch // CHUNK), step=CHUNK) as at:
            codes = self._staged.load(at + 2 * self._size, U8, CHUNK)
            self._staged.store(at, codes.call("llvm.usub.sat", base).at_most(127))
            mask = self._pairs.sign_bits(codes - base)
            self._outliers.store(chunks.get() * (2 * WORD), mask)
            self._outliers.store(chunks.get() * (2 * WORD) + WORD, at.to(I32))
            chunks.set(chunks.get() + (mask > 0).to(I64))
            count.set(count.get() + mask.call("llvm.ctpop").to(I64))
        return chunks.get(), count.get()

    def _tile(
        self, block: Block, panel: Value, row: Value, rows: int, passes: Value, shift: Value
    ) -> None:
        code, kernel, size = self.code, self.kernel, self.step_bytes
        totals, extras, extra_words, first_extras = self.tables
        number = block.first_panel + panel
        initial = [
            totals.load(number * size + at * kernel.n * WORD, I32, kernel.n) * shift
            for at in range(kernel.vectors)
        ]
        tile = [[Variable(code, vector) for vector in initial] for _ in range(rows)]
        first, starts = (
            number * (self._words * size),
            [(row + at) * self._pitch for at in range(rows)],
        )
        prefetch = block.prefetcher(
            self.weights,
            first,
            code.constant(self._words * size),
            unsigned_divided(row, self.tile_rows),
        )
        # An argument, or LLVM would unroll the loop whole and then spill its weights.
        groups = code.opaque(self._words // self._group)
        with (
            code.loop(passes, step=self._size) as part,
            code.loop(groups, step=self._group) as word,
        ):
            prefetch(word * size)
            pairs: dict[tuple[int, int], Value] = {}
            for step in range(self._group):
                vectors = self.vectors(self.weights, first + (word + step) * size)
                for at, start in enumerate(starts):
                    data = self.word(self._staged, start + part + (word + step) * WORD)
                    for column, vector in enumerate(vectors):
                        products = self._pairs.multiply(data, vector)
                        pairs[at, column] = products + pairs.get((at, column), 0)
            for (at, column), value in pairs.items():
                tile[at][column].set(self._pairs.widen(tile[at][column].get(), value, 1))
        begin, end = (first_extras.load((number + at) * WORD, I32).to(I64) for at in (0, 1))
        with code.loop(end - begin, begin) as extra:
            offset = extra_words.load(extra * WORD, I32).to(I64) * WORD + 2 * self._size
            self.step(
                tile,
                self._staged,
                [start + offset for start in starts],
                self.vectors(extras, extra * size),
            )
        self.keep(tile, block, row, panel)

    def _add_outliers(self, block: Block, chunks: Index, base: Value) -> None:
        code, lanes = self.code, self.kernel.n
        panels = code.opaque(block.panels) if isinstance(block.panels, int) else block.panels
        with code.loop(chunks, step=2 * WORD) as entry:
            mask = Variable(code, self._outliers.load(entry, U32).to(I64))
            first = self._outliers.load(entry + WORD, I32).to(I64)
            with code.loop(mask.get().call("llvm.ctpop")):
                bits = mask.get()
                mask.set(bits & bits - 1)
                at = first + ((bits ^ bits - 1) >> 1).call("llvm.ctpop")
                whole, low = (
                    self._staged.load(at + part * self._size, U8).to(I64) for part in (2, 0)
                )
                excess, row = whole - low - base.to(I64), unsigned_divided(at, self._pitch)
                term, sign = at - row * self._pitch, (excess < 0).select(-1, 1)
                data = (excess * sign << (term & 3) * 8).to(I32).spread(lanes).bits_as(U8)
                signs = sign.to(I16).spread(2 * lanes)
                with code.loop(panels) as panel:
                    word = (block.first_panel + panel) * self._words + (term >> 2)
                    for column, vector in enumerate(
                        self.vectors(self.weights, word * self.step_bytes)
                    ):
                        place = self.place(block, row, panel, column)
                        sums = block.sums.load(place, I32, lanes)
                        block.sums.store(
                            place,
                            self._pairs.widen(sums, self._pairs.multiply(data, vector), signs),
                        )
