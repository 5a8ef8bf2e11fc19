"""How a nest runs on a GPU: a warp for each row that is reduced, else a thread for 16 bytes."""

from __future__ import annotations

from functools import reduce

from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import BOOL, I32, U8, DType
from qcompile.lowering.codegen.emitter import is_vectorizable
from qcompile.lowering.codegen.iteration import serially
from qcompile.lowering.codegen.nest_writer import NestWriter
from qcompile.lowering.codegen.values import U32, Value, register_dtype
from qcompile.lowering.cuda.code import WARP
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.loops.nests import Nest, NewLoop, stride
from qcompile.lowering.loops.scalar import Branch, Load, Reduction, Segment, walk

ACCESS_BYTES = 16


def schedule(
    emitter: DeviceEmitter, nest: Nest, result: Node, new_loop: NewLoop, accumulate: bool
) -> tuple[str, Dim]:
    """Emits the nest. Gives a description, and the number of threads that it can use."""
    writer = NestWriter(emitter, nest, result, new_loop, accumulate)
    return (
        _by_warps(writer, emitter) or _by_accesses(writer, emitter) or _by_elements(writer, emitter)
    )


def _by_warps(writer: NestWriter, emitter: DeviceEmitter) -> tuple[str, Dim] | None:
    nest = writer.nest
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
    if not long or nest.ordered or writer.accumulate:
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
                writer.copy(1)
        else:
            value = emitter.value(nest.value)
            with (
                emitter.code.when((emitter.function.thread & WARP - 1).equals(0)),
                emitter.guarded(),
            ):
                writer.store(value)
    emitter.divergent = None
    return "a warp for each row", product([loop.extent for loop in rows]) * WARP


def _by_accesses(writer: NestWriter, emitter: DeviceEmitter) -> tuple[str, Dim] | None:
    nest, count = writer.nest, ACCESS_BYTES // writer.result.dtype.itemsize
    if (
        not nest.loops
        or nest.ordered
        or not count > 2
        or not writer.writes_runs(inner := nest.loops[-1])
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
    chunks, code = writer.new_loop(ceil_divide(inner.extent, count)), emitter.code

    def whole() -> None:
        with emitter.guarded():
            with emitter.at(inner, start):
                loaded = [_elements(emitter, load, count) for load in runs]
                place = emitter.index(nest.target * writer.result.dtype.itemsize)
            values = []
            for at in range(count):
                with emitter.at(inner, start + at):
                    for load, elements in zip(runs, loaded, strict=True):
                        emitter.provide(load, elements[at])
                    values.append(emitter.value(nest.value))
            emitter.function.device_memory(writer.result).store_words(place, _as_words(values))

    def rest() -> None:
        with code.loop(left, start) as step, emitter.at(inner, step):
            writer.copy(1)

    with emitter.across_grid([*nest.loops[:-1], chunks]):
        start = emitter.index_value(chunks.value * count)
        left = emitter.index(inner.extent) - start
        if isinstance(inner.extent, int) and inner.extent % count == 0:
            whole()
        else:
            code.either(left >= count, whole, rest)
    return "16 bytes for each thread", product([x.extent for x in (*nest.loops[:-1], chunks)])


def _elements(emitter: DeviceEmitter, load: Load, count: int) -> list[Value]:
    memory, size = emitter.function.device_memory(load.buffer), load.dtype.itemsize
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


def _by_elements(writer: NestWriter, emitter: DeviceEmitter) -> tuple[str, Dim]:
    """Writes that may meet one element stay in one thread, and in order."""
    free = [loop for loop in writer.nest.loops if loop not in writer.nest.ordered]
    with (
        emitter.across_grid(free),
        serially(emitter, [x for x in writer.nest.loops if x not in free]),
    ):
        writer.copy(1)
    return "an element for each thread", product([loop.extent for loop in free])
