"""Attention over pools of blocks, in which a row's bits depend on nothing but its own sequence.

A line is one head of one row. Its keys are taken in spans that start at fixed positions. Each span
has a softmax of its own, and the spans are merged in order. Vectors run across keys for the scores
and across columns for the sums, so every sum is a plain run of steps, however many lines share a
tile. A few rows give each span to another thread, and merge them in a second launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, choose, flat_index, floor_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, I32, I64, DType, TensorType, TupleType
from qcompile.lowering.attention.heads import inverse_with_sink, shift_for
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.functions import convert
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import U32, Index, Value, folded, unsigned_divided
from qcompile.lowering.cpu.attention.operands import FEWEST_LANES, FLOAT, larger, power
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.cpu.pieces import piece_count
from qcompile.lowering.loops.scalar import Provided
from qcompile.lowering.planning.kernel import Launch

SPAN = 256  # keys
_EXTRAS = 16  # after a line's sums: its top score, its total weight, and a cache line's rest
_TALLEST_TILE = 6  # lines
_ENOUGH_PIECES, _MOST_BAND_ROWS, _MOST_BAND_LINES = 48, 32, 96
_TERMS_PER_PIECE, _LINE = 1 << 14, 64
# Widening takes turns with the multiplies. So a tall band does it once, to the second-level cache.
_FEWEST_WIDENING_LINES, _MOST_WIDENED_BYTES = 42, 256 << 10


class _Source(NamedTuple):
    """Where tiles read a span. `start` gives the start of a key's block, counted in keys."""

    keys: Memory
    values: Memory
    dtype: DType
    start: Callable[[Value], Value]

    def read(self, pool: Memory, place: Value, lanes: int) -> Value:
        return convert(pool.load(place * self.dtype.itemsize, self.dtype, lanes), self.dtype, F32)


def _is_split(rows: Dim, groups: Dim) -> Dim:
    """Not negative if the rows are too few to share out."""
    return _ENOUGH_PIECES - 1 - rows * groups


@dataclass(frozen=True)
class SplitPagedAttention(ops.PagedAttention):
    """Its second result is scratch, for each span of a few rows."""

    def infer(self, *operands: TensorType) -> TensorType:
        result, table = super().infer(*operands), self.split(operands)[1][1]
        _, rows, groups, heads, width = result.shape
        spans = ceil_divide(table.shape[1] * operands[1].shape[3], SPAN)
        few = choose(_is_split(rows, groups), rows, 0)
        return TupleType.of(result, TensorType(F32, (few, groups, heads, spans, width + _EXTRAS)))


class _Lines:
    """What both launches do with the record of a line: its sums, its top score and its total."""

    def __init__(self, isa: InstructionSet, builder: KernelBuilder, node: Node) -> None:
        assert isinstance(node.op, SplitPagedAttention)
        self.op, self.emitter, self.lanes = (
            node.op,
            CpuEmitter(isa),
            max(isa.floats.n, FEWEST_LANES),
        )
        self.code, self.function, self.new_loop = (
            self.emitter.code,
            self.emitter.function,
            builder.expander.loop,
        )
        self.result, self.parts = builder.kernel.results
        self.row, self.group, self.head = map(self.new_loop, self.result.shape[1:4])
        self.heads, self.width = (int(str(x)) for x in self.result.shape[3:])
        self.pitch = (self.width + _EXTRAS) * FLOAT
        self.zero = self.code.constant(0, F32).spread(self.lanes)
        self._sink = None
        if self.op.has_sink:
            at = (0, *(0 if x.extent == 1 else x.value for x in (self.group, self.head)), 0, 0)
            self._sink = builder.expander.read(self.op.split(node.inputs)[0][-1], at)

    def columns(self) -> Iterator[Value]:
        """In bytes."""
        with self.code.loop(self.width // self.lanes, step=self.lanes * FLOAT) as column:
            yield column

    def clear(self, memory: Memory, at: Index) -> None:
        for column in self.columns():
            memory.store(column + at, self.zero)
        self.set_weights(memory, at, self.code.constant(-math.inf, F32), self.code.constant(0, F32))

    def set_weights(self, memory: Memory, at: Index, top: Value, total: Value) -> None:
        memory.store(at + self.width * FLOAT, top)
        memory.store(at + (self.width + 1) * FLOAT, total)

    def weights(self, memory: Memory, at: Index) -> tuple[Value, Value]:
        top, total = (memory.load(at + (self.width + x) * FLOAT, F32) for x in (0, 1))
        return top, total

    def merge(self, memory: Memory, at: Index, other: Memory, there: Index) -> None:
        """A span that the line does not see leaves its bits as they were."""
        (before, total), (own, more) = self.weights(memory, at), self.weights(other, there)
        shift = shift_for(top := larger(before, own))
        decay, share = power(before - shift).unfused(), power(own - shift).unfused()

        def merged(old: Value, new: Value) -> Value:
            return old.call("llvm.fmuladd", decay, (new * share).unfused())

        for column in self.columns():
            pair = (
                x.load(column + start, F32, self.lanes)
                for x, start in ((memory, at), (other, there))
            )
            memory.store(column + at, merged(*pair))
        self.set_weights(memory, at, top, merged(total, more))

    def place(self, tensor: Node, *rest: Dim) -> Value:
        """In bytes, of the current line."""
        at = (self.row.value, self.group.value, self.head.value, *rest)
        return self.emitter.index_value(flat_index(at, tensor.shape[-len(at) :]) * FLOAT)

    def finish(self, memory: Memory, at: Index) -> None:
        (top, total), start = self.weights(memory, at), self.place(self.result, 0)
        if self._sink is None:
            factor = 1.0 / total
        else:
            lead = self.emitter.value(self._sink) - top
            factor = inverse_with_sink(total, lead, power(lead), lambda x: 1.0 / x)
        factor = total.equals(0).select(0.0, factor) if self.op.safe else factor
        for column in self.columns():
            mixed = memory.load(column + at, F32, self.lanes) * factor
            mixed = (total > 0).select(mixed, self.zero) if self.op.clears_nan else mixed
            self.function.memory(self.result).store(start + column, mixed)


class _Spans(_Lines):
    def __init__(self, isa: InstructionSet, builder: KernelBuilder, node: Node) -> None:
        super().__init__(isa, builder, node)
        queries, keys, values, first, stop = node.inputs[:5]
        others, (owners, table, *scales) = self.op.split(node.inputs)
        self._groups, self._depth, self._block = (int(str(x)) for x in keys.shape[1:])
        self._keys, self._values, self._owners, self._table, *self._scales = map(
            self.function.memory, (keys, values, owners, table, *scales)
        )
        self._dtype, self._pages = keys.dtype, table.shape[1]
        length = max([self.op.length, *(int(str(x.shape[4])) for x in others if x.rank)])
        shape, expander = (*queries.shape[:4], length), builder.expander
        self._term, self._key = self.new_loop(self._depth), self.new_loop(length)
        loops = self.group, self.head, self.row, self._key
        at = (0, *(0 if loop.extent == 1 else loop.value for loop in loops))
        self._query = expander.read(queries, (*at[:4], self._term.value))
        self._reach = expander.read(first, at), expander.read(stop, at)
        products = ops.Broadcast(shape)(build.scalar(0, F32))
        self._products = Provided(F32, self.head.value + self.row.value + self._key.value)
        expander.provided[products] = self._products
        self._score = expander.compute(self.op.scoring(products, *self.op.without_sink(others)), at)

        self._vectors = max(isa.registers * isa.floats.n // (8 * self.lanes), 1)
        self._short_tile = -(-self.heads // -(-self.heads // _TALLEST_TILE))
        self._band_rows = min(max(_MOST_BAND_LINES // self.heads, 1), _MOST_BAND_ROWS)
        lines, scratch = self._band_rows * self.heads, self.function.scratch
        self._reaches, self._starts = scratch(lines * 16), scratch((2 * SPAN // self._block) * 8)
        self._queries, self._records = (
            scratch(lines * self._depth * FLOAT),
            scratch(lines * self.pitch),
        )
        self._scores = scratch(_TALLEST_TILE * SPAN * FLOAT)
        self._fresh = scratch(_TALLEST_TILE * self.pitch)  # the records of one span
        self._pool = _Source(self._keys, self._values, self._dtype, self._start)
        self._wide, sizes = None, [SPAN * x * FLOAT for x in (self._depth, self.width)]
        if self._dtype != F32 and sum(sizes) <= _MOST_WIDENED_BYTES:
            wide_keys, wide_values = map(scratch, sizes)
            self._wide = _Source(wide_keys, wide_values, F32, lambda key: key & -self._block)

    def launch(self, work: Dim) -> Launch:
        code, emitter, rows = self.code, self.emitter, self.row.extent
        is_split = _is_split(rows, self._groups)
        height = floor_divide(rows * self._groups, _ENOUGH_PIECES)
        height = minimum(maximum(height, 1), self._band_rows)
        band = self.new_loop(ceil_divide(rows, height))
        split = self.new_loop(choose(is_split, self.parts.shape[3], 1))
        with emitter.shared_out([self.group, split, band]), emitter.guarded():
            self._first_row = emitter.index_value(band.value * height)
            count = (emitter.index_value(rows) - self._first_row).at_most(emitter.index(height))
            splits, number = emitter.index_value(is_split) >= 0, emitter.index_value(split.value)
            spans = splits.select(number, 0), splits.select(number + 1, self.op.length)
            with code.loop(count * self.heads) as line, self._at(line):
                self._begin(line)
            for start, stop, owner in self._runs(count):
                self._attend(start * self.heads, stop * self.heads, owner, *spans)
            with code.loop(count * self.heads) as line, self._at(line):
                keep = partial(self._keep, line * self.pitch, split.value)
                code.either(splits, keep, partial(self.finish, self._records, line * self.pitch))
        keys = self._pages * self._block
        return self.function.launch(piece_count(work * keys * 2, _TERMS_PER_PIECE), work)

    @contextmanager
    def _at(self, line: Value) -> Iterator[None]:
        down = unsigned_divided(line, self.heads)
        with (
            self.emitter.at(self.row, self._first_row + down),
            self.emitter.at(self.head, line - down * self.heads),
        ):
            yield

    def _begin(self, line: Value) -> None:
        for at, end in enumerate(self._reach):
            self._reaches.store(line * 16 + 8 * at, self.emitter.value(end))
        lanes = math.gcd(self._depth, self.lanes)
        with self.code.loop(self._depth // lanes, step=lanes) as term:
            with self.emitter.at(self._term, term, lanes):
                query = self.emitter.value(self._query).spread(lanes)
            self._queries.store((line * self._depth + term) * FLOAT, query)
        self.clear(self._records, line * self.pitch)

    def _keep(self, at: Value, split: Dim) -> None:
        start = self.place(self.parts, split, 0)
        with self.code.loop(self.width // self.lanes + 1, step=self.lanes * FLOAT) as column:
            kept = self._records.load(at + column, F32, self.lanes)
            self.function.memory(self.parts).store(start + column, kept)

    def _runs(self, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Of the band's rows that have one owner."""
        code, start = self.code, Variable(self.code, self.code.constant(0))
        with code.loop(count) as row:
            owner, later = (
                self._owners.load((self._first_row + x) * 8, I64)
                for x in (row, (row + 1).at_most(count - 1))
            )
            with code.when(row.equals(count - 1) | ~owner.equals(later)), self.emitter.guarded():
                yield start.get(), row + 1, owner
                start.set(row + 1)

    def _seen_by(self, first: Value, stop: Value) -> tuple[Value, Value]:
        """The keys that any of these lines sees."""
        low, high = (Variable(self.code, self.code.constant(x)) for x in (self.op.length, 0))
        with self.code.loop(stop - first, first) as line:
            low.set(low.get().at_most(self._reaches.load(line * 16, I64)))
            high.set(high.get().at_least(self._reaches.load(line * 16 + 8, I64)))
        return low.get(), high.get()

    def _attend(self, first: Value, stop: Value, owner: Value, least: Value, most: Value) -> None:
        """These lines take their spans, from the `least` to before the `most`."""
        code, (low, high) = self.code, self._seen_by(first, stop)
        pages, each = self.emitter.index_value(self._pages), SPAN // self._block
        is_alone = (stop - first).equals(self.heads)
        height = is_alone.select(self._short_tile, _TALLEST_TILE)
        begin = unsigned_divided(low, SPAN).at_least(least)
        end = unsigned_divided(high + (SPAN - 1), SPAN).at_most(most)
        with code.loop(end - begin, begin) as span:
            with code.loop(2 * each) as at:  # the next span's too, to fetch ahead
                page = (span * each + at).at_most(pages - 1)
                block = self._table.load((owner * pages + page) * 8, I64)
                start = block * self._groups + self.emitter.index_value(self.group.value)
                self._starts.store(at * 8, start * self._block)
            is_tall = ~is_alone & (stop - first >= _FEWEST_WIDENING_LINES)
            is_wide = is_tall & (low <= span * SPAN) & (high > span * SPAN + SPAN)
            if self._wide:
                with code.when(is_wide):
                    self._widen(self._wide)
            with code.loop(unsigned_divided(stop - first + height - 1, height)) as tile:
                top = first + tile * height
                self._tile(top, (top + height).at_most(stop), span * SPAN, is_alone, is_wide)

    def _widen(self, wide: _Source) -> None:
        code, lanes = self.code, self.lanes
        pairs = (self._keys, wide.keys, self._depth), (self._values, wide.values, self.width)
        for pool, copy, terms in pairs:
            with code.loop(SPAN // self._block, step=self._block) as key:
                start = self._start(key) * terms
                with code.loop(self._block * terms // lanes, step=lanes) as at:
                    copy.store((key * terms + at) * FLOAT, self._pool.read(pool, start + at, lanes))

    def _tile(
        self, first: Value, stop: Value, origin: Value, is_alone: Value, is_wide: Value
    ) -> None:
        code, (low, high) = self.code, self._seen_by(first, stop)
        low, high = (low - origin).at_least(0), (high - origin).at_most(SPAN)

        def by_height(write: Callable[[_Source, int, bool], None]) -> None:
            tall = partial(write, self._pool, _TALLEST_TILE, False)
            if self._wide:
                wide = partial(write, self._wide, _TALLEST_TILE, False)
                tall = partial(code.either, is_wide, wide, tall)
            code.either(is_alone, partial(write, self._pool, self._short_tile, True), tall)

        with code.when(high > low), self.emitter.guarded():
            by_height(partial(self._multiply, first, stop, low, high))
            with code.loop(stop - first) as at, self._at(first + at):
                self._softmax(first + at, at, origin, low, high)
            by_height(partial(self._mix, stop - first, low, high))
            with code.loop(stop - first) as at:
                self.merge(self._records, (first + at) * self.pitch, self._fresh, at * self.pitch)

    def _start(self, key: Value, spans_on: int = 0) -> Value:
        """Where the block of a span's key starts, counted in keys of the pool."""
        place = unsigned_divided(key, self._block) + spans_on * SPAN // self._block
        return self._starts.load(place * 8, I64)

    def _fetch(self, pool: Memory, place: Value, count: int) -> None:
        for line in range(0, count * self._dtype.itemsize, _LINE):
            pool.prefetch(place * self._dtype.itemsize + line, level=2)

    def _add(self, sums: list[list[Variable]], factors: list[Value], vectors: list[Value]) -> None:
        for variables, factor in zip(sums, factors, strict=True):
            for variable, vector in zip(variables, vectors, strict=True):
                variable.set(factor.call("llvm.fmuladd", vector, variable.get()))

    def _multiply(
        self,
        first: Value,
        stop: Value,
        low: Value,
        high: Value,
        source: _Source,
        height: int,
        fetches: bool,
    ) -> None:
        """A lone row waits for memory, so it fetches its values while it reads its keys."""
        code, size = self.code, self._vectors * self.lanes
        lines = [(first + at).at_most(stop - 1) * (self._depth * FLOAT) for at in range(height)]
        begin, offsets = low & -size, range(0, size, self.lanes)
        with code.loop(unsigned_divided(high - begin + (size - 1), size), begin, size) as key:
            sums = [[Variable(code, self.zero) for _ in offsets] for _ in lines]
            start, held, within = self._start(key), source.start(key), key & self._block - 1
            for scales in self._scales:
                for line in range(0, size * FLOAT, _LINE):
                    scales.prefetch((self._start(key, 1) + within) * FLOAT + line, level=2)
            with code.loop(code.opaque(self._depth)) as term:
                if fetches:
                    ahead = (start + within) * self.width + term * (
                        size * self.width // self._depth
                    )
                    self._fetch(self._values, ahead, size * self.width // self._depth)
                place = held * self._depth + within + term * self._block
                factors = [self._queries.load(line + term * FLOAT, F32) for line in lines]
                keys = [source.read(source.keys, place + x, self.lanes) for x in offsets]
                self._add(sums, factors, keys)
            for at, variables in enumerate(sums):
                for offset, variable in zip(offsets, variables, strict=True):
                    self._scores.store((key + (at * SPAN + offset)) * FLOAT, variable.get())

    def _softmax(self, line: Value, at: Value, origin: Value, low: Value, high: Value) -> None:
        """Turns the line's products into weights, which are zero for keys that it cannot see."""
        code, lanes = self.code, self._vectors * self.lanes  # one vector would wait for itself
        begin = low & -lanes
        first, stop = (self._reaches.load(line * 16 + x, I64) for x in (0, 8))
        steps, count = code.vector(np.arange(lanes, dtype=I32)), (stop - first).at_least(0).to(U32)
        hidden = code.constant(-math.inf, F32).spread(lanes)
        zero = code.constant(0, F32).spread(lanes)
        best, total = Variable(code, hidden), Variable(code, zero)

        def vectors() -> Iterator[tuple[Value, Value, Value]]:
            with code.loop(
                unsigned_divided(high - begin + (lanes - 1), lanes), begin, lanes
            ) as key:
                is_seen = (steps + (origin + key - first).to(I32)).bits_as(U32) < count
                yield key, (at * SPAN + key) * FLOAT, is_seen

        def scaled(x: Value, role: int, key: Value) -> Value:
            if not self._scales:
                return x
            place = (self._start(key) + (key & self._block - 1)) * FLOAT
            return (x * self._scales[role].load(place, F32, lanes)).unfused()

        for key, place, is_seen in vectors():
            with self.emitter.at(self._key, origin + key, lanes):
                self.emitter.provide(
                    self._products, scaled(self._scores.load(place, F32, lanes), 0, key)
                )
                score = is_seen.select(self.emitter.value(self._score).spread(lanes), hidden)
            self._scores.store(place, score)
            best.set(larger(best.get(), score))
        shift = shift_for(top := folded(larger, best.get()))
        for key, place, is_seen in vectors():
            share = power(self._scores.load(place, F32, lanes) - shift).unfused()
            total.set(total.get() + share)
            weight = is_seen.select(scaled(share, 1, key), zero) if self._scales else share
            self._scores.store(place, weight)
        self.set_weights(self._fresh, at * self.pitch, top, folded(add, total.get()))

    def _mix(
        self, count: Value, low: Value, high: Value, source: _Source, height: int, fetches: bool
    ) -> None:
        code, size = self.code, self._vectors * self.lanes
        lines = [(count - 1).at_most(at) * (SPAN * FLOAT) for at in range(height)]

        def columns(first: Value, width: int) -> None:
            offsets, begin = range(0, width, self.lanes), low & -self._block
            sums = [[Variable(code, self.zero) for _ in offsets] for _ in lines]
            blocks = unsigned_divided(high - begin + (self._block - 1), self._block)
            with code.loop(blocks, begin, self._block) as block:
                start, ahead, least = (
                    source.start(block) - block,
                    self._start(block, 1) - block,
                    low.at_least(block),
                )
                with code.loop(
                    code.opaque(high.at_most(block + self._block) - least), least
                ) as key:
                    if fetches:
                        share = width * self._depth // self.width
                        done = unsigned_divided(first * self._depth, self.width)
                        self._fetch(self._keys, (ahead + key) * self._depth + done, share)
                    place = (start + key) * self.width + first
                    factors = [self._scores.load(line + key * FLOAT, F32) for line in lines]
                    values = [source.read(source.values, place + x, self.lanes) for x in offsets]
                    self._add(sums, factors, values)
            for at, variables in enumerate(sums):
                for offset, variable in zip(offsets, variables, strict=True):
                    self._fresh.store((first + offset) * FLOAT + at * self.pitch, variable.get())

        whole, rest = divmod(self.width, size)
        for turns, start, width in (whole, 0, size), (bool(rest), whole * size, rest):
            if turns:
                with code.loop(code.opaque(int(turns)), start, size) as first:
                    columns(first, width)


def _merge_spans(x: _Lines, work: Dim) -> Launch:
    parts, record = x.function.memory(x.parts), x.function.scratch(x.pitch)
    with x.emitter.shared_out([x.row, x.group, x.head]), x.emitter.guarded():
        x.clear(record, 0)
        with x.code.loop(x.emitter.index(x.parts.shape[3]), x.place(x.parts, 0, 0), x.pitch) as at:
            x.merge(record, 0, parts, at)
        x.finish(record, 0)
    return x.function.launch(piece_count(work * x.parts.shape[3]), work)


def lower_paged_attention(isa: InstructionSet, builder: KernelBuilder, node: Node) -> None:
    result = builder.kernel.results[0]
    builder.add(_Spans(isa, builder, node).launch(result.type.size), "attention in spans of blocks")
    few = choose(_is_split(*result.shape[1:3]), result.type.size, 0)
    builder.add(_merge_spans(_Lines(isa, builder, node), few))
