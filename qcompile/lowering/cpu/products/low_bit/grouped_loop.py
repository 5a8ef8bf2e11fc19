"""The inner loops of `grouped`: a group's integer sums, and then its scale."""

from __future__ import annotations

from functools import reduce
from operator import add

from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I16, I32, U8, DType
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import Index, Value, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.products.low_bit.streaming import StreamingLoop
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.cpu.products.tile_loop import Block, Tile
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.weights.packing import QUAD, Format


class GroupedLoop(StreamingLoop):
    most_single_rows, piece_terms = 2, 768

    def __init__(
        self,
        emitter: CpuEmitter,
        node: Node,
        route: TiledRoute,
        form: Format,
        is_symmetric: bool = False,
    ) -> None:
        super().__init__(emitter, node, route.kernel, form)
        self._is_symmetric = is_symmetric
        self.name = f"{route.name}, {form}" + ", symmetric" * is_symmetric
        self._dot = route.isa.dot
        self._largest, self._quads = 2**form.bits - 1, form.group // QUAD
        self._vectors = range(self.kernel.vectors)

    def _zero(self) -> Value:
        return self.code.constant(0, I32).spread(self.kernel.n)

    def codes(self, start: Value, vector: int) -> list[Value]:
        """Each quad of a group."""
        each = self.form.unit // QUAD
        units = (self.unit_start(start, at) for at in range(self._quads // each))
        return [self.quad(unit, at, vector).bits_as(U8) for unit in units for at in range(each)]

    def _sum(self, sums: Value, pairs: list[tuple[Value, Value]], largest: int) -> Value:
        dot = self._dot(largest)
        for first in range(0, len(pairs), run := dot.most_steps or len(pairs)):
            partial = self._zero() if dot.widen else sums
            for weights, data in pairs[first : first + run]:
                partial = dot.step(partial, weights, data)
            sums = dot.widen(sums, partial) if dot.widen else partial
        return sums

    def _column_word(self, start: Value, vector: int, codes: list[Value]) -> Value:
        """Minus the zero point in the low half, and minus the sum of the codes in the high."""
        together, ones = min(max(127 // self._largest, 1), len(codes)), codes[0].like(1).bits_as(I8)
        runs = [reduce(add, codes[at : at + together]) for at in range(0, len(codes), together)]
        pairs = [(run, ones.spread(run.lanes)) for run in runs]
        sums = self._sum(self._zero(), pairs, self._largest * together)
        zeros = (0 - self.zeros(start, vector).to(I32)) & 0xFFFF
        return (zeros - (sums << 16)).bits_as(I16)

    def _data(self, offset: Value) -> Value:
        return self.word(self.data, offset).bits_as(I8)

    def add(self, total: Variable, sums: Value, scales: Value | None, entry: Value) -> None:
        if scales is None:
            total.set(total.get() + sums)
            return
        scales = scales * self.tables[1].load(entry, F32) if self.tables[1:] else scales
        total.set(sums.to(F32).call("llvm.fmuladd", scales, total.get()))

    def _entry(self, start: Value) -> Value:
        """In the tables of the data, for the row at this offset."""
        return unsigned_divided(start, self.form.group) * WORD

    def single_row(self, block: Block, row: Value) -> None:
        code, form, first = self.code, self.form, block.start_of(row)
        first_entry = self._entry(first)
        with code.loop(code.opaque(block.panels)) as panel:
            totals = self.variables(self.kernel.vectors)
            blocked = BlockedSums(code, totals, self.groups, PRODUCT_BLOCK)
            with blocked.loop(code.opaque(self.groups)) as group:
                start, entry = self.group_start(block, panel, group), first_entry + group * WORD
                self.fetch_ahead(start, self.group_bytes)
                terms = first + group * form.group
                data = [self._data(terms + at * QUAD) for at in range(self._quads)]
                for vector, total in enumerate(totals):
                    codes = self.codes(start, vector)
                    sums = self.word(self.tables[0], entry)
                    if not self._is_symmetric:
                        column_word = self._column_word(start, vector, codes)
                        sums = self.kernel.step(self._zero(), sums, column_word)
                    sums = sums.bits_as(I32)
                    sums = self._sum(sums, list(zip(codes, data, strict=True)), self._largest)
                    self.add(
                        total, sums, self.scales(start, vector) if form.is_scaled else None, entry
                    )
            blocked.finish()
            self.keep([totals], block, row, panel)

    @property
    def decoded_bytes(self) -> int:
        """Its quads, its columns' words and their scales."""
        return (self._quads + 2) * self.step_bytes

    def _line(self, place: Value, line: Index, vector: int) -> Value:
        return place + line * self.step_bytes + vector * self.kernel.n * WORD

    def decode(self, start: Value, decoded: Memory, place: Value) -> None:
        for vector in self._vectors:
            codes = self.codes(start, vector)
            lines = dict(enumerate(codes))
            if not self._is_symmetric:
                lines[self._quads] = self._column_word(start, vector, codes)
            if self.form.is_scaled:
                lines[self._quads + 1] = self.scales(start, vector)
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
            partial = self.variables(len(sums), I32) if dot.widen else sums
            with code.loop(turns, first, pair) as quad:
                for line in (quad + at for at in range(pair)):
                    weights, each = self._lines(decoded, place, line, U8), iter(partial)
                    for data in (self._data(start + line * QUAD) for start in starts):
                        for vector, variable in zip(weights, each, strict=False):
                            variable.set(dot.step(variable.get(), vector, data))
            if dot.widen:
                for total, variable in zip(sums, partial, strict=True):
                    total.set(dot.widen(total.get(), variable.get()))

    def multiply_decoded(
        self, tile: Tile, starts: list[Value], decoded: Memory, first: Value, count: Value
    ) -> None:
        code, quads = self.code, self._quads
        firsts = [self._entry(start) + first * WORD for start in starts]
        # Partial sums need the registers until the group ends.
        starts_corrected = self._is_symmetric and not self._dot(self._largest).widen
        with code.loop(count) as group:
            place, entries = group * self.decoded_bytes, [x + group * WORD for x in firsts]
            terms = [start + (first + group) * self.form.group for start in starts]
            sums = self.variables(len(starts) * len(self._vectors), I32)
            if starts_corrected:
                for at, variable in enumerate(sums):
                    entry = entries[at // len(self._vectors)]
                    variable.set(self.word(self.tables[0], entry).bits_as(I32))
            self._add_products(sums, decoded, place, terms)
            words, each = self._lines(decoded, place, quads, I16), iter(sums)
            scales = self._lines(decoded, place, quads + 1, F32) if self.form.is_scaled else None
            for totals, entry in zip(tile, entries, strict=True):
                own = self.word(self.tables[0], entry)
                for at, total in enumerate(totals):
                    exact = next(each).get()
                    if not self._is_symmetric:
                        exact = self.kernel.step(exact, own, words[at])
                    elif not starts_corrected:
                        exact += own.bits_as(I32)
                    self.add(total, exact, scales[at] if scales else None, entry)
