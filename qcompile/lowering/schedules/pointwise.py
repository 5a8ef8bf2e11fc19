"""Schedules for a nest, best first. The last takes one element at a time, and fits any nest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide, floor_divide, maximum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.lowering import functions
from qcompile.lowering.emit import Emitter, is_vectorizable, natural_lanes
from qcompile.lowering.nests import Nest, NewLoop, is_short, stride
from qcompile.lowering.scalar import Apply, Fetched, Reduction, Rewrite, Scalar, walk
from qcompile.lowering.schedules.loops import in_vectors, serially, shared_out
from qcompile.lowering.tir import Index, Value, shuffle

# Loops over at most this many elements stay within one thread.
_GRAIN = 4096
_ROWS_AT_ONCE = 8
_LANE_BYTES = 16


@dataclass(frozen=True)
class Job:
    """A nest to emit, and where its values go."""

    emitter: Emitter
    nest: Nest
    result: Node
    new_loop: NewLoop
    accumulate: bool = False

    @property
    def lanes(self) -> int:
        return natural_lanes(self.nest.value, self.emitter.routine.target.vector_bytes)

    def store(self, value: Value, target: Dim | None = None, skip: Index = 0) -> None:
        size = self.result.dtype.itemsize
        memory = self.emitter.routine.memory(self.result)
        offset = (
            self.emitter.index((self.nest.target if target is None else target) * size)
            + skip * size
        )
        if self.accumulate:
            value = functions.FUNCTIONS["add"](memory.load(offset, self.result.dtype), value)
        memory.store(offset, value)

    def copy(self, lanes: int) -> None:
        self.store(self.emitter.value(self.nest.value).spread(lanes))

    @contextmanager
    def over(self, loops: Sequence[Loop], elements: Dim) -> Iterator[None]:
        """Runs the outer loops, each step of which covers this many elements."""
        shared = [loop for loop in loops if loop not in self.nest.ordered]
        while shared and isinstance(grain := elements * shared[-1].extent, int) and grain <= _GRAIN:
            elements = grain
            shared.pop()
        with (
            shared_out(self.emitter, shared),
            serially(self.emitter, [x for x in loops if x not in shared]),
        ):
            yield

    @contextmanager
    def runs(
        self, outer: Sequence[Loop], inner: Loop, weight: int = 1
    ) -> Iterator[tuple[Index, Index]]:
        """Gives the start and length of each run of the inner loop; a long one is cut to share it."""
        chunk, emitter = max(4 * _GRAIN // weight, 64), self.emitter
        others = product([loop.extent for loop in outer if loop not in self.nest.ordered])
        is_brief = isinstance(inner.extent, int) and inner.extent < 2 * chunk
        if is_brief or (isinstance(others, int) and others >= 64):
            with self.over(outer, inner.extent * weight):
                yield 0, emitter.index(inner.extent)
            return
        chunks = self.new_loop(maximum(floor_divide(inner.extent, chunk), 1))
        with self.over(
            [*outer, chunks] if isinstance(inner.extent, int) else [chunks, *outer], 4 * _GRAIN
        ):
            start = emitter.code.value(emitter.index(chunks.value * chunk))
            rest = emitter.index(inner.extent) - start
            yield start, (rest < 2 * chunk).select(rest, chunk)


# Emits the job and returns its own description, or declines with None before emitting anything.
Schedule = Callable[[Job], str | None]


def _writes_runs(job: Job, loop: Loop, step: Dim = 1) -> bool:
    return (
        not job.accumulate
        and loop not in job.nest.ordered
        and stride(job.nest.target, loop) == step
    )


def _reduces(value: Scalar, loop: Loop) -> bool:
    return any(isinstance(item, Reduction) and loop in item.symbols for item in walk(value))


def interleave(job: Job) -> str | None:
    """A few streams woven into one: pixel shuffle, nearest upsampling, stacking on the last axis."""
    nest, emitter = job.nest, job.emitter
    if len(nest.loops) < 2:
        return None
    *outer, along, inner = nest.loops
    if not is_short(inner) or is_short(along) or _reduces(nest.value, inner):
        return None
    if not _writes_runs(job, inner) or not _writes_runs(job, along, inner.extent):
        return None
    assert isinstance(inner.extent, int)
    streams = [Rewrite({inner: at}).scalar(nest.value) for at in range(inner.extent)]
    if not all(is_vectorizable(stream, along) for stream in streams):
        return None

    def weave(lanes: int) -> None:
        vectors = [emitter.value(stream).spread(lanes) for stream in streams]
        picks = [stream * lanes + lane for lane in range(lanes) for stream in range(len(streams))]
        job.store(shuffle(vectors, picks), Rewrite({inner: 0})(nest.target))

    with job.runs(outer, along, len(streams)) as (start, count):
        in_vectors(emitter, along, start, count, job.lanes, weave)
    return f"interleave {len(streams)} streams"


def vector_runs(job: Job) -> str | None:
    """Whole runs move together, so a plain copy is the limit."""
    if not job.nest.loops:
        return None
    *outer, inner = job.nest.loops
    strides = (0, 1) if _reduces(job.nest.value, inner) else (0, 1, -1, 2, 3, 4)
    if not _writes_runs(job, inner) or not is_vectorizable(job.nest.value, inner, strides):
        return None
    with job.runs(outer, inner, reduction_steps(job.nest.value, inner)) as (start, count):
        in_vectors(job.emitter, inner, start, count, job.lanes, job.copy)
    return f"vector runs of {inner.extent}"


def transpose(job: Job) -> str | None:
    """Reads along one loop and writes along another, through a square of registers."""
    nest, emitter, size = job.nest, job.emitter, job.result.dtype.itemsize
    if len(nest.loops) < 2 or nest.ordered or size > 4:
        return None
    inner, side = nest.loops[-1], _LANE_BYTES // size
    along = next((x for x in reversed(nest.loops[:-1]) if _reads_along(nest.value, x)), None)
    if along is None or not _writes_runs(job, inner) or _reduces(nest.value, inner):
        return None
    wide = emitter.routine.target.vector_bytes // size
    lanes = wide if not isinstance(along.extent, int) or along.extent >= wide else side
    margins = (along.extent - lanes, inner.extent - side)
    if any(isinstance(margin, int) and margin < 0 for margin in margins):
        return None

    def tiles() -> None:
        rows, columns = (
            job.new_loop(ceil_divide(along.extent, lanes)),
            job.new_loop(ceil_divide(inner.extent, side)),
        )
        with (
            emitter.guarded(),
            job.over(
                [*(x for x in nest.loops[:-1] if x is not along), rows, columns], lanes * side
            ),
        ):
            row, column = (
                emitter.code.value(emitter.index(loop.value * step)).at_most(emitter.index(margin))
                for loop, step, margin in ((rows, lanes, margins[0]), (columns, side, margins[1]))
            )
            vectors = []
            with emitter.at(along, row, lanes):
                for at in range(side):
                    with emitter.at(inner, column + at):
                        vectors.append(emitter.value(nest.value).spread(lanes))
            for at, vector in enumerate(transposed(vectors)):
                for half, part in enumerate(vector.parts(side)):
                    with emitter.at(along, row + (half * side + at)), emitter.at(inner, column):
                        job.store(part)

    if all(isinstance(margin, int) for margin in margins):
        tiles()
    else:
        first, second = (emitter.code.value(emitter.index(margin)) >= 0 for margin in margins)
        emitter.code.either(first & second, tiles, lambda: elements(job))
    return f"transpose {lanes} x {side} tiles"


def _reads_along(value: Scalar, loop: Loop) -> bool:
    return loop in value.symbols and is_vectorizable(value, loop, (0, 1, -1))


def transposed(vectors: list[Value]) -> list[Value]:
    """Transposes the square in each 16-byte lane. Every shuffle is one unpack instruction."""
    side, lanes = len(vectors), vectors[0].lanes
    half = side // 2
    picks = [
        [
            source + lane + start + at
            for lane in range(0, lanes, side)
            for at in range(half)
            for source in (0, lanes)
        ]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        vectors = [
            shuffle([vectors[at], vectors[at + half]], each) for at in range(half) for each in picks
        ]
    return vectors


def elements(job: Job) -> str:
    nest, emitter = job.nest, job.emitter
    if not nest.loops or nest.loops[-1] in nest.ordered:
        with job.over(nest.loops, 1):
            job.copy(1)
        return "single elements"
    *outer, inner = nest.loops
    lanes = 8 if _writes_runs(job, inner) and _is_arithmetic(nest.value, inner) else 1
    rows = outer[-1] if outer and lanes == 1 and _shares_indices(job, outer[-1], inner) else None
    if rows is None:
        with job.runs(outer, inner, 4 * reduction_steps(nest.value, inner)) as (start, count):
            in_vectors(emitter, inner, start, count, lanes, job.copy)
        return "single elements"
    blocks = job.new_loop(ceil_divide(rows.extent, _ROWS_AT_ONCE))
    with job.runs([*outer[:-1], blocks], inner, 4 * _ROWS_AT_ONCE) as (start, count):
        first = emitter.code.value(emitter.index(blocks.value * _ROWS_AT_ONCE))
        first = first.at_most(emitter.index(rows.extent - _ROWS_AT_ONCE))
        with emitter.code.loop(count, start) as step, emitter.at(inner, step):
            for row in range(_ROWS_AT_ONCE):
                with emitter.at(rows, first + row):
                    job.copy(1)
    return f"single elements, {_ROWS_AT_ONCE} rows for each index"


def _is_arithmetic(value: Scalar, loop: Loop) -> bool:
    """Whether float math on the elements repays gathering them into vectors."""
    steps = (item for item in walk(value) if isinstance(item, Apply) and loop in item.symbols)
    return not _reduces(value, loop) and any(
        isinstance(step.op, ops.Quantize | ops.Dequantize) for step in steps
    )


def _shares_indices(job: Job, rows: Loop, inner: Loop) -> bool:
    indices = [
        item for item in walk(job.nest.value) if isinstance(item, Fetched) and inner in item.symbols
    ]
    enough = isinstance(rows.extent, int) and rows.extent >= _ROWS_AT_ONCE
    independent = not job.accumulate and not job.nest.ordered
    return (
        enough
        and independent
        and bool(indices)
        and all(rows not in index.symbols for index in indices)
    )


def reduction_steps(value: Scalar, loop: Loop) -> int:
    """About how many elements are read for each step of the loop."""
    sizes = (
        product(item.dims)
        for item in walk(value)
        if isinstance(item, Reduction) and loop in item.symbols
    )
    return max((size if isinstance(size, int) else 64 for size in sizes), default=1) or 1


SCHEDULES: list[Schedule] = [interleave, vector_runs, transpose, elements]
