"""The inner loops of `grouped`: a group's integer sums, and then its scale."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from operator import add

from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I16, I32, U8, DType
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import Index, Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.products.low_bit.decoding import Group, whole_codes
from qcompile.lowering.cpu.products.low_bit.streaming import StreamingLoop
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.cpu.products.tile_loop import Block, Tile
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.weights.layout import QUAD, Layout


class GroupedLoop(StreamingLoop):
    direct_tiles: tuple[tuple[int, float], ...] = ((1, 1), (2, 2), (4, 8))
    piece_terms = 768

    def __init__(
        self,
        emitter: CpuEmitter,
        node: Node,
        route: TiledRoute,
        layout: Layout,
        is_symmetric: bool,
        has_data_scales: bool,
    ) -> None:
        whole = whole_codes(layout.form)
        assert whole is not None
        super().__init__(emitter, node, route.kernel, layout, whole)
        self._is_symmetric, self.is_scaled = is_symmetric, node.dtype == F32
        self.name = f"{route.name}, {self.form.title}" + ", symmetric" * is_symmetric
        self._words = self.tables.pop(0)
        self._data_scales = self.tables.pop(0) if has_data_scales else None
        self._offset_factors = self.tables.pop(0) if self.form.offsets else None
        self._dot = route.isa.dot
        self._largest, self._quads = whole.largest, layout.group // QUAD
        self._vectors = range(self.kernel.vectors)
        if self.kernel.n == 16 and not self._dot(whole.largest).widen:
            # The registers hold eight rows' sums, and four rows keep up with memory.
            self.direct_tiles = (1, 1), (4, 4), (8, 16)

    def _zero(self) -> Value:
        return self.code.constant(0, I32).spread(self.kernel.n)

    def codes(self, group: Group, vector: int) -> list[Value]:
        """Each quad of a group."""
        places = (divmod(at, self.layout.unit // QUAD) for at in range(self._quads))
        return [self.decoding.bytes(group, unit, quad, vector) for unit, quad in places]

    def factors(self, group: Group, vector: int) -> list[Value]:
        """Any scales, and then any offsets."""
        scales = [self.decoding.scales(group, vector)] if self.is_scaled else []
        return [*scales, self.decoding.offsets(group, vector)] if self.form.offsets else scales

    def _sum(self, sums: Value, pairs: list[tuple[Value, Value]], largest: int) -> Value:
        dot = self._dot(largest)
        for first in range(0, len(pairs), run := dot.most_steps or len(pairs)):
            unwidened = self._zero() if dot.widen else sums
            for weights, data in pairs[first : first + run]:
                unwidened = dot.step(unwidened, weights, data)
            sums = dot.widen(sums, unwidened) if dot.widen else unwidened
        return sums

    def _column_word(self, group: Group, vector: int, codes: list[Value]) -> Value:
        """Minus the zero point in the low half, and minus the sum of the codes in the high."""
        together, ones = min(max(127 // self._largest, 1), len(codes)), codes[0].like(1).bits_as(I8)
        runs = [reduce(add, codes[at : at + together]) for at in range(0, len(codes), together)]
        pairs = [(run, ones.spread(run.lanes)) for run in runs]
        sums = self._sum(self._zero(), pairs, self._largest * together)
        zeros = (0 - self.decoding.zeros(group, vector, I32)) & 0xFFFF
        return (zeros - (sums << 16)).bits_as(I16)

    def _data(self, offset: Value) -> Value:
        return self.word(self.data, offset).bits_as(I8)

    def add(self, total: Variable, sums: Value, factors: list[Value], entry: Value) -> None:
        if not factors:
            total.set(total.get() + sums.to(I32))
            return
        own = self._data_scales
        scales = factors[0] * own.load(entry, F32) if own else factors[0]
        total.set(sums.to(F32).call("llvm.fmuladd", scales, total.get()))
        if self._offset_factors:
            data_sum = self._offset_factors.load(entry, F32)
            total.set(factors[1].call("llvm.fmuladd", data_sum, total.get()))

    def _entry(self, start: Value) -> Value:
        """In the tables of the data, for the row at this offset."""
        return unsigned_divided(start, self.layout.group) * WORD

    def direct(self, block: Block, height: int) -> None:
        """It adds in the pieces that many rows do, so a row has the same bits either way."""
        code, together = self.code, self.piece_groups
        share = self.share_of(tiles := (block.rows + (height - 1)) / height)
        with (
            code.loop(code.opaque(block.panels)) as panel,
            self.tiles_of(block, height) as (row, starts),
            code.loop(code.opaque(-(-self.groups // together)), step=together) as first,
        ):
            tile = [self.variables(self.kernel.vectors) for _ in starts]
            entries = list(map(self._entry, starts))
            with code.loop(code.opaque((self.groups - first).at_most(together)), first) as number:
                group = self.group_at(block, panel, number)
                near = partial(self.fetch_ahead, self.progress(group), self.group_bytes)
                turn = unsigned_divided(row, height) * self.groups + number
                far = partial(self.fetch_next_panel, group.panel, turn, share)
                code.either(tiles > 1, far, near) if height > 2 else near()
                terms = [start + number * self.layout.group for start in starts]
                self._add_group(tile, group, terms, [x + number * WORD for x in entries])
            self.keep_piece(tile, block, row, panel, first)

    def _add_group(
        self, tile: Tile, group: Group, terms: list[Value], entries: list[Value]
    ) -> None:
        dot, unit = self._dot(self._largest), self.layout.unit // QUAD
        words = [self.word(self._words, entry) for entry in entries]
        sums = [[word.bits_as(I32) for _ in self._vectors] for word in words]
        if not self._is_symmetric:
            columns = [self._column_word(group, at, self.codes(group, at)) for at in self._vectors]
            sums = [[self.kernel.step(self._zero(), word, x) for x in columns] for word in words]
        for first in range(0, self._quads, run := dot.most_steps or self._quads):
            unwidened = [[self._zero() if dot.widen else x for x in line] for line in sums]
            for quad in range(first, min(first + run, self._quads)):
                codes = [
                    self.decoding.bytes(group, *divmod(quad, unit), at) for at in self._vectors
                ]
                for line, start in zip(unwidened, terms, strict=True):
                    data = self._data(start + quad * QUAD)
                    line[:] = (dot.step(x, w, data) for x, w in zip(line, codes, strict=True))
            if widen := dot.widen:
                unwidened = [list(map(widen, *pair)) for pair in zip(sums, unwidened, strict=True)]
            sums = unwidened
        for at in self._vectors:
            factors = self.factors(group, at)
            for totals, line, entry in zip(tile, sums, entries, strict=True):
                self.add(totals[at], line[at], factors, entry)

    @property
    def decoded_bytes(self) -> int:
        """Its quads, its columns' words, and their scales and any offsets."""
        return (self._quads + 2 + bool(self.form.offsets)) * self.step_bytes

    def _line(self, place: Value, line: Index, vector: int) -> Value:
        return place + line * self.step_bytes + vector * self.kernel.n * WORD

    def decode(self, group: Group, decoded: Memory, place: Value) -> None:
        for vector in self._vectors:
            codes = self.codes(group, vector)
            lines = dict(enumerate(codes))
            if not self._is_symmetric:
                lines[self._quads] = self._column_word(group, vector, codes)
            lines.update(enumerate(self.factors(group, vector), self._quads + 1))
            for line, value in lines.items():
                decoded.store(self._line(place, line, vector), value)

    def _lines(self, decoded: Memory, place: Value, line: Index, dtype: DType) -> list[Value]:
        count = self.kernel.n * WORD // dtype.itemsize
        return [decoded.load(self._line(place, line, at), dtype, count) for at in self._vectors]

    def _add_products(
        self, sums: list[Variable], decoded: Memory, place: Value, starts: list[Value]
    ) -> None:
        """Of one group, row by row."""
        code, dot, quads = self.code, self._dot(self._largest), self._quads
        run = next(n for n in range(dot.most_steps or quads, 0, -1) if quads % n == 0)
        pair = 2 - run % 2
        turns = code.opaque(run // pair)
        with code.loop(quads // run, step=run) as first:
            unwidened = self.variables(len(sums), I32) if dot.widen else sums
            with code.loop(turns, first, pair) as quad:
                for line in (quad + at for at in range(pair)):
                    weights, each = self._lines(decoded, place, line, U8), iter(unwidened)
                    for data in (self._data(start + line * QUAD) for start in starts):
                        for vector, variable in zip(weights, each, strict=False):
                            variable.set(dot.step(variable.get(), vector, data))
            if dot.widen:
                for total, variable in zip(sums, unwidened, strict=True):
                    total.set(dot.widen(total.get(), variable.get()))

    def multiply_decoded(
        self, tile: Tile, starts: list[Value], decoded: Memory, first: Value, count: Value
    ) -> Iterator[Value]:
        code, quads = self.code, self._quads
        firsts = [self._entry(start) + first * WORD for start in starts]
        # Partial sums need the registers until the group ends.
        starts_corrected = self._is_symmetric and not self._dot(self._largest).widen
        with code.loop(count) as group:
            yield group
            place, entries = group * self.decoded_bytes, [x + group * WORD for x in firsts]
            terms = [start + (first + group) * self.layout.group for start in starts]
            sums = self.variables(len(starts) * len(self._vectors), I32)
            if starts_corrected:
                for at, variable in enumerate(sums):
                    entry = entries[at // len(self._vectors)]
                    variable.set(self.word(self._words, entry).bits_as(I32))
            self._add_products(sums, decoded, place, terms)
            words, each = self._lines(decoded, place, quads, I16), iter(sums)
            lines = range(quads + 1, quads + 1 + self.is_scaled + bool(self.form.offsets))
            factors = [self._lines(decoded, place, line, F32) for line in lines]
            for totals, entry in zip(tile, entries, strict=True):
                own = self.word(self._words, entry)
                for at, total in enumerate(totals):
                    exact = next(each).get()
                    if not self._is_symmetric:
                        exact = self.kernel.step(exact, own, words[at])
                    elif not starts_corrected:
                        exact += own.bits_as(I32)
                    self.add(total, exact, [x[at] for x in factors], entry)
