"""How a nest runs on a GPU: a warp for each row that is reduced, else a thread for 16 bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import reduce

from qcompile.ir.arithmetic import Loop, ceil_divide
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import BOOL, I32, U8, DType
from qcompile.lowering import functions
from qcompile.lowering.cuda.code import BLOCK_THREADS, WARP, DeviceRoutine
from qcompile.lowering.emit import Emitter, is_vectorizable
from qcompile.lowering.nests import Nest, NewLoop, stride
from qcompile.lowering.scalar import Branch, Load, Reduction, Segment, walk
from qcompile.lowering.schedules.job import Job
from qcompile.lowering.schedules.loops import serially
from qcompile.lowering.tir import U32, Index, Value, Variable, register_dtype, unsigned_divided

ACCESS_BYTES = 16


class DeviceEmitter(Emitter):
    routine: DeviceRoutine

    def __init__(self, routine: DeviceRoutine) -> None:
        super().__init__(routine)
        # Loops whose coordinate differs within a warp; None where threads do not work in warps.
        self.divergent: set[Loop] | None = None

    def _is_uniform(self) -> bool:
        return self.divergent is not None and all(
            self.divergent.isdisjoint(x.loops) for x in self._scopes
        )

    def _reduction(self, reduction: Reduction) -> Value:
        code, combine = self.routine.code, functions.REDUCERS[reduction.function]
        result = Variable(
            code, code.constant(identity(reduction.function, reduction.dtype), reduction.dtype)
        )
        is_shared = self._is_uniform()
        with self.across_warp(reduction.loops) if is_shared else serially(self, reduction.loops):
            result.set(combine(result.get(), self.value(reduction.body)))
        total = result.get()
        for mask in (16, 8, 4, 2, 1) if is_shared else ():
            other = code.exchange(total, mask)
            # Both threads take the two in one order, so that all end with the same bits.
            is_first = (self.routine.thread & mask).equals(0)
            total = combine(is_first.select(total, other), is_first.select(other, total))
        return total

    @contextmanager
    def across_warp(self, loops: Sequence[Loop]) -> Iterator[None]:
        assert self.divergent is not None
        self.divergent.update(loops)
        # What the lanes share is hoisted to here, where the whole warp still runs together.
        steps = self.index_value(product([loop.extent for loop in loops]))
        with (
            self.routine.code.when(steps > 0),
            self.guarded(),
            self._spread(loops, self.routine.thread & WARP - 1, WARP, nullcontext()),
        ):
            yield

    @contextmanager
    def _spread(
        self, loops: Sequence[Loop], first: Value, step: Index, guard: AbstractContextManager[None]
    ) -> Iterator[None]:
        """Runs every `step`th step of the loops, taken as one long loop."""
        steps = self.index(product([loop.extent for loop in loops]))
        with (
            self.routine.code.strided(steps, first, step) as flat,
            guard,
            ExitStack() as stack,
        ):
            coordinates = []
            for loop in reversed(loops[1:]):
                extent = self.index(loop.extent)
                rest = unsigned_divided(flat, extent)
                coordinates.append(flat - rest * extent)
                flat = rest
            for loop, coordinate in zip(loops, [flat, *reversed(coordinates)], strict=False):
                stack.enter_context(self.at(loop, coordinate))
            yield

    @contextmanager
    def across_grid(self, loops: Sequence[Loop], threads: int = 1) -> Iterator[None]:
        """Each step takes this many neighbouring threads."""
        routine, per_block = self.routine, BLOCK_THREADS // threads
        with self._spread(
            loops,
            routine.piece * per_block + unsigned_divided(routine.thread, threads),
            routine.pieces * per_block,
            self.guarded(),
        ):
            yield


def schedule(
    emitter: DeviceEmitter, nest: Nest, result: Node, new_loop: NewLoop, accumulate: bool
) -> tuple[str, Dim]:
    """Emits the nest. Gives a description, and the number of threads that it can use."""
    job = Job(emitter, nest, result, new_loop, accumulate)
    return _by_warps(job, emitter) or _by_accesses(job, emitter) or _by_elements(job, emitter)


def _by_warps(job: Job, emitter: DeviceEmitter) -> tuple[str, Dim] | None:
    nest = job.nest
    long = [
        x
        for x in walk(nest.value)
        if isinstance(x, Reduction)
        and not (isinstance(steps := product(x.dims), int) and steps < WARP)
        and (
            is_vectorizable(x.body, x.loops[-1], (0, 1))
            or not nest.loops
            or not is_vectorizable(x.body, nest.loops[-1], (0, 1))
        )
    ]
    if not long or nest.ordered or job.accumulate:
        return None
    depends = frozenset().union(*(x.symbols for x in long))
    count = max((at + 1 for at, loop in enumerate(nest.loops) if loop in depends), default=0)
    rows, columns = nest.loops[:count], nest.loops[count:]
    if any(isinstance(x, Branch) and not x.symbols.isdisjoint(columns) for x in walk(nest.value)):
        return None
    emitter.divergent = set()
    with emitter.across_grid(rows, WARP):
        if columns:
            with emitter.across_warp(columns):
                job.copy(1)
        else:
            value = emitter.value(nest.value)
            with (
                emitter.code.when((emitter.routine.thread & WARP - 1).equals(0)),
                emitter.guarded(),
            ):
                job.store(value)
    emitter.divergent = None
    return "a warp for each row", product([loop.extent for loop in rows]) * WARP


def _by_accesses(job: Job, emitter: DeviceEmitter) -> tuple[str, Dim] | None:
    nest, count = job.nest, ACCESS_BYTES // job.result.dtype.itemsize
    if (
        not nest.loops
        or nest.ordered
        or not count > 2
        or not job.writes_runs(inner := nest.loops[-1])
    ):
        return None
    items = [x for x in walk(nest.value) if inner in x.symbols]
    is_short = isinstance(inner.extent, int) and inner.extent < count
    if is_short or any(isinstance(x, Branch | Reduction | Segment) for x in items):
        return None
    runs = [
        x
        for x in items
        if isinstance(x, Load) and stride(x.offset, inner) == 1 and x.dtype.itemsize <= 4
    ]
    chunks, code = job.new_loop(ceil_divide(inner.extent, count)), emitter.code

    def whole() -> None:
        with emitter.guarded():
            with emitter.at(inner, start):
                loaded = [_elements(emitter, load, count) for load in runs]
                place = emitter.index(nest.target * job.result.dtype.itemsize)
            values = []
            for at in range(count):
                with emitter.at(inner, start + at):
                    for load, elements in zip(runs, loaded, strict=True):
                        emitter.provide(load, elements[at])
                    values.append(emitter.value(nest.value))
            emitter.routine.device_memory(job.result).store_words(place, _as_words(values))

    def rest() -> None:
        with code.loop(left, start) as step, emitter.at(inner, step):
            job.copy(1)

    with emitter.across_grid([*nest.loops[:-1], chunks]):
        start = emitter.index_value(chunks.value * count)
        left = emitter.index(inner.extent) - start
        if isinstance(inner.extent, int) and inner.extent % count == 0:
            whole()
        else:
            code.either(left >= count, whole, rest)
    return "16 bytes for each thread", product([x.extent for x in (*nest.loops[:-1], chunks)])


def _elements(emitter: DeviceEmitter, load: Load, count: int) -> list[Value]:
    memory, size = emitter.routine.device_memory(load.buffer), load.dtype.itemsize
    first, total = emitter.index(load.offset * size), count * size
    words = [
        x
        for at in range(0, total, ACCESS_BYTES)
        for x in memory.load_words(first + at, min(total, ACCESS_BYTES) // 4)
    ]
    return [
        _from_bits(word >> 8 * byte, load.dtype) for word in words for byte in range(0, 4, size)
    ]


def _from_bits(word: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return word.to(U8) > 0
    return word.bits_as(dtype) if dtype.itemsize == 4 else word.to(register_dtype(dtype))


def _as_words(values: list[Value]) -> list[Value]:
    size = values[0].dtype.itemsize
    if size == 4:
        return [value.bits_as(I32) for value in values]
    fields = [
        (value.to(U32) & (1 << 8 * size) - 1) << 8 * (at * size % 4)
        for at, value in enumerate(values)
    ]
    each = 4 // size
    return [
        reduce(Value.__or__, fields[at : at + each]).to(I32) for at in range(0, len(fields), each)
    ]


def _by_elements(job: Job, emitter: DeviceEmitter) -> tuple[str, Dim]:
    """Writes that may meet one element stay in one thread, and in order."""
    free = [loop for loop in job.nest.loops if loop not in job.nest.ordered]
    with emitter.across_grid(free), serially(emitter, [x for x in job.nest.loops if x not in free]):
        job.copy(1)
    return "an element for each thread", product([loop.extent for loop in free])
