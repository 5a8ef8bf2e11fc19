"""Writes rows in aligned vectors of 16 bytes, whatever their width and wherever they lie.

A team of threads shares each row. What lies before the row's first aligned vector, and after its
last, goes by elements. Operands are read in aligned vectors too, and shifted in registers.

Short rows cannot repay that work. If they are whole vectors, they count on their tensors to be
aligned, and go by elements where one is not.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import or_

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide, floor_divide, interval, maximum
from qcompile.ir.ops.elementwise import APPROXIMATE
from qcompile.ir.polynomial import Dim, Substitution, exact_quotient, product
from qcompile.ir.types import I32, I64, DType
from qcompile.lowering.codegen.memory import Words
from qcompile.lowering.codegen.nest_writer import NestWriter
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cuda.code import BLOCK_THREADS, DeviceMemory
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.fragments import CHUNK, MULTIPROCESSORS, WORD, narrow, pick_bytes
from qcompile.lowering.cuda.moves.neighbours import as_words, element_of
from qcompile.lowering.loops.nests import Nest, stride
from qcompile.lowering.loops.scalar import Apply, Branch, Load, Reduction, Scalar, Segment, walk

_MOST_VECTORS = 8  # that a thread reads before it needs the first
_MOST_UNROLLED_OPS = 128
_LINE_TEAM, _SECTOR_TEAM = 8, 2  # the fewest threads that cover a cache line, and a sector
_FEWEST_VECTORS = 3  # that repay a thread's set-up, if they need no shifts
_SHORT_ROW = _LINE_TEAM * _MOST_VECTORS  # vectors
_BUSY_THREADS = MULTIPROCESSORS * BLOCK_THREADS
LARGE_BYTES = _BUSY_THREADS * _MOST_VECTORS * CHUNK  # from here on, no thread need take fewer


class _Operand:
    """A load of neighbouring elements, from this thread's first vector on."""

    def __init__(self, emitter: DeviceEmitter, load: Load, count: int, shifts: bool) -> None:
        self.load, self._code, size = load, emitter.function.code, load.dtype.itemsize
        self._bytes, self._unit = size * count, min(size * count, CHUNK)
        address = emitter.function.argument(load.buffer) + emitter.index(load.offset * size)
        self._shifts, self.skipped = shifts, address.to(I32) & self._unit - 1
        self._aligned = address & -self._unit if shifts else address

    def fetch(self, vector: int, is_wanted: Value | None) -> Words:
        count, unit, code = self._bytes // WORD, self._unit // WORD, self._code
        words, address = code.registers(count + unit), self._aligned + vector * self._bytes
        skipped = self.skipped if self._shifts else code.constant(0, I32)
        tests = [] if is_wanted is None else [is_wanted]
        code.run(f"load_around<{count}, {unit}>", words, address, skipped, *tests)
        return words

    def shifted(self, fetched: Words) -> list[Value]:
        if not self._shifts:
            return [fetched.load(at) for at in range(self._bytes // WORD)]
        words = [fetched.load(at) for at in range((self._bytes + self._unit) // WORD)]
        for step in (2, 1):
            if step * WORD < self._unit:
                moves = (self.skipped & step * WORD) > 0
                words = [moves.select(b, a) for a, b in zip(words, words[step:], strict=False)]
        if self.load.dtype.itemsize == WORD:
            return words[:-1]
        bits = self.skipped * 8
        pairs = pairwise(words)
        return [self._code.extern("qc::word_within", low, high, bits) for low, high in pairs]

    def element(self, words: list[Value], at: int) -> Value:
        dtype = self.load.dtype
        number, byte = divmod(at * dtype.itemsize, WORD)
        word = words[number]
        bits = pick_bytes(word, 0, 0x4440 + byte) if dtype.itemsize == 1 else word >> 8 * byte
        return element_of(bits, dtype)


def _packed(values: list[Value]) -> list[Value]:
    if values[0].dtype.itemsize > 1:
        return as_words(values)
    words = [x.to(I32) for x in values]
    for selector in (0x40, 0x5410):
        words = [pick_bytes(a, b, selector) for a, b in zip(words[::2], words[1::2], strict=True)]
    return words


@dataclass(frozen=True)
class Runs:
    """How a nest is cut into vectors."""

    loads: list[Load]  # those of neighbouring elements
    team: int  # the threads that share a row
    each: int  # the vectors that each takes
    shifts: bool


def _is_whole_vectors(nest: Nest, loads: list[Load], count: int) -> bool:
    """Whether all rows are aligned if their tensors are."""
    inner = nest.loops[-1]
    offsets = [(nest.target, count)]
    offsets += ((x.offset, min(count, CHUNK // x.dtype.itemsize)) for x in loads)
    return exact_quotient(inner.extent, count) is not None and all(
        exact_quotient(offset - inner.value, unit) is not None for offset, unit in offsets
    )


def _shares(vectors: int, most: int, smallest: int) -> tuple[int, int]:
    wanted = max(min(most, vectors // smallest + 1), 1)
    team = 1 << (max(-(-vectors // wanted), min(vectors, smallest), 1) - 1).bit_length()
    team = min(team, BLOCK_THREADS)
    return team, max(min(wanted, -(-vectors // team)), 1)


def runs_of(nest: Nest, dtype: DType, typical: Substitution, size: int) -> Runs | None:
    """For a launch that writes about this many elements."""
    count = CHUNK // dtype.itemsize
    if not nest.loops or nest.ordered or count <= 2 or stride(nest.target, nest.loops[-1]) != 1:
        return None
    *rows, inner = nest.loops
    items = [x for x in walk(nest.value) if isinstance(x, Scalar) and inner in x.symbols]
    is_short = isinstance(inner.extent, int) and inner.extent < count
    if is_short or any(isinstance(x, Branch | Reduction | Segment) for x in items):
        return None
    loads = [x for x in items if isinstance(x, Load)]
    runs = [x for x in loads if stride(x.offset, inner) == 1 and x.dtype.itemsize <= WORD]
    read = sum(x.dtype.itemsize for x in loads) * count
    steps = sum(isinstance(x, Apply) for x in items) * count
    is_cheap = len(runs) == len(loads) and not any(
        isinstance(x, Apply) and isinstance(x.op, ops.Math) and x.op.function in APPROXIMATE
        for x in items
    )
    most = min(_MOST_VECTORS * CHUNK // max(read, CHUNK), _MOST_UNROLLED_OPS // max(steps, 1))
    most = min(most, size // count // _BUSY_THREADS) if is_cheap else 1
    row_count, vectors = product([x.extent for x in rows]), typical.integer(inner.extent) // count
    if isinstance(row_count, int):  # so only the length of its rows can give it that size
        vectors = max(vectors, int(min(size // row_count, interval(inner.extent)[1])) // count)
    is_brief = bool(rows) and interval(inner.extent)[1] < _SHORT_ROW * count
    shifts, smallest = not (is_brief and _is_whole_vectors(nest, runs, count)), _LINE_TEAM
    while not shifts and smallest > _SECTOR_TEAM and vectors < smallest * _FEWEST_VECTORS:
        smallest //= 2
    return Runs(runs, *_shares(vectors, most, smallest), shifts)


def by_vectors(writer: NestWriter, emitter: DeviceEmitter, runs: Runs) -> tuple[str, Dim]:
    *rows, inner = writer.nest.loops
    vectors = floor_divide(inner.extent, CHUNK // writer.result.dtype.itemsize)
    spans = writer.new_loop(maximum(ceil_divide(vectors, runs.team * runs.each), 1))
    # No thread divides by the extent of the first loop, and a symbolic one would be slow.
    loops = sorted([*rows, spans], key=lambda x: isinstance(x.extent, int))
    with emitter.across_grid(loops, runs.team):
        _write_span(writer, emitter, runs, spans)
    return "16 bytes for each thread", product([x.extent for x in loops]) * runs.team


def _write_span(writer: NestWriter, emitter: DeviceEmitter, runs: Runs, span: Loop) -> None:
    nest, code, size = writer.nest, emitter.function.code, writer.result.dtype.itemsize
    inner, count, team, each = nest.loops[-1], CHUNK // size, runs.team, runs.each
    counter = I32 if interval(inner.extent)[1] < 2**30 else I64
    with emitter.at(inner, 0):
        row = emitter.function.argument(writer.result) + emitter.index(nest.target * size)
    width, skew = emitter.index_value(inner.extent).to(counter), 0 - row.to(I32) & CHUNK - 1
    head = (skew >> size.bit_length() - 1).to(counter) if runs.shifts else width.like(0)
    head = head.at_most(width) if interval(inner.extent)[0] < count else head
    vectors = width - head >> count.bit_length() - 1
    member = emitter.function.thread.to(I32) & team - 1
    first = emitter.index_value(span.value).to(counter) * (team * each) + member.to(counter)
    start = (first * count + head).to(I64)
    left = narrow(code, (vectors - first).at_most(team * each))
    memory = DeviceMemory(code, row + start * size)
    with emitter.at(inner, start):
        operands = [_Operand(emitter, load, count, runs.shifts) for load in runs.loads]

    def computed(first: Value, words: list[list[Value]]) -> list[Value]:
        values = []
        for at in range(count):
            with emitter.at(inner, first + at):
                for operand, own in zip(operands, words, strict=True):
                    emitter.provide(operand.load, operand.element(own, at))
                values.append(emitter.value(nest.value))
        return _packed(values)

    # Every row has this many whole vectors, so a single span need not test for them.
    certain = (max(interval(inner.extent)[0], 0) - (count - 1) * runs.shifts) // count
    certain = certain if span.extent == 1 else 0
    tests = [None if at + team <= certain else left > at for at in range(0, team * each, team)]
    whole = vectors * count
    with ExitStack() as guards:
        if not runs.shifts:
            is_aligned = reduce(or_, (x.skipped for x in operands), skew).equals(0)
            whole = is_aligned.select(whole, 0)
            guards.enter_context(code.when(is_aligned))
            guards.enter_context(emitter.guarded())
        fetched = [[x.fetch(n * team, test) for x in operands] for n, test in enumerate(tests)]
        for number, test in enumerate(tests):
            if test is not None:
                guards.enter_context(code.when(test))
                guards.enter_context(emitter.guarded())
            words = [x.shifted(raw) for x, raw in zip(operands, fetched[number], strict=True)]
            if not (runs.loads and runs.loads[0] is nest.value):  # a plain copy needs no elements
                words = [computed(start + number * team * count, words)]
            memory.store_words(number * team * CHUNK, words[0], aligned=True)

    edges = emitter.index_value(span.value).equals(0).select((width - whole).to(I32), 0)
    with emitter.stepping(member, edges, team) as edge:
        at = edge.to(counter)
        with emitter.at(inner, (at < head).select(at, at + whole).to(I64)), emitter.guarded():
            writer.copy(1)
