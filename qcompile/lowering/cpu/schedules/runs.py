"""Schedules that read and write whole vectors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from qcompile.ir.arithmetic import Loop, minimum
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import I64
from qcompile.lowering.codegen.emitter import VECTOR_STRIDES, is_vectorizable
from qcompile.lowering.codegen.iteration import in_vectors
from qcompile.lowering.codegen.values import Index, shuffle
from qcompile.lowering.cpu.emitter import REDUCTION_LANES
from qcompile.lowering.cpu.schedules.kept_rows import repeated_terms, with_row_kept
from qcompile.lowering.cpu.schedules.writer import (
    CpuNestWriter,
    reduces,
    reduction_steps,
)
from qcompile.lowering.loops.nests import is_short, stride
from qcompile.lowering.loops.scalar import Load, Reduction, Rewrite, Scalar, walk

# In a longer row, the hardware sees the stream and fetches ahead by itself.
_LONGEST_PREFETCHED_ROW = 4096
_PREFETCH_DISTANCE_BYTES = 3072
_SHORTEST_BLOCK, _LINE_BYTES = 8192, 64


def interleave(writer: CpuNestWriter) -> str | None:
    """A few streams woven into one: pixel shuffle, nearest upsampling, stacking on the last
    axis.
    """
    nest, emitter = writer.nest, writer.emitter
    if len(nest.loops) < 2:
        return None
    *outer, along, inner = nest.loops
    if not is_short(inner) or is_short(along) or reduces(nest.value, inner):
        return None
    if not writer.writes_runs(inner) or not writer.writes_runs(along, inner.extent):
        return None
    assert isinstance(inner.extent, int)
    streams = [Rewrite({inner: at}).scalar(nest.value) for at in range(inner.extent)]
    if not all(is_vectorizable(stream, along) for stream in streams):
        return None

    def weave(lanes: int) -> None:
        vectors = [emitter.value(stream).spread(lanes) for stream in streams]
        picks = [stream * lanes + lane for lane in range(lanes) for stream in range(len(streams))]
        writer.store(shuffle(vectors, picks), Rewrite({inner: 0})(nest.target))

    with writer.runs(outer, along, len(streams)) as (start, count):
        in_vectors(emitter, along, start, count, writer.lanes, weave)
    return f"interleave {len(streams)} streams"


def vector_runs(writer: CpuNestWriter) -> str | None:
    """Whole runs move together, so a plain copy is the limit."""
    if not writer.nest.loops:
        return None
    *outer, inner = writer.nest.loops
    strides = (0, 1) if reduces(writer.nest.value, inner) else VECTOR_STRIDES
    if not writer.writes_runs(inner) or not is_vectorizable(writer.nest.value, inner, strides):
        return None
    if is_short(inner) and _reduces_in_lanes(writer.nest.value, inner):
        return None
    with writer.runs(outer, inner, reduction_steps(writer.nest.value, inner)) as (start, count):
        by_vectors = partial(_by_vectors, start=start, count=count)
        if _is_long_copy(writer, inner):
            _copy_block(writer, inner, start, count, partial(by_vectors, writer))
            return f"vector runs of {inner.extent}, or block copies"
        if repeated := repeated_terms(writer.nest.value, inner):
            with_row_kept(writer, repeated, by_vectors)
            return f"vector runs of {inner.extent}, with their terms kept"
        by_vectors(writer)
    return f"vector runs of {inner.extent}"


def _by_vectors(writer: CpuNestWriter, start: Index, count: Index) -> None:
    emitter, (*outer, inner) = writer.emitter, writer.nest.loops
    ahead = _rows_ahead(writer, outer[-1], inner) if outer else []

    def copy(lanes: int) -> None:
        for load, offset in ahead:
            emitter.function.memory(load.buffer).prefetch(
                writer.index(offset * load.dtype.itemsize)
            )
        writer.copy(lanes)

    unroll, least = writer.unrolled(2, inner), writer.shortest_run(inner)
    in_vectors(emitter, inner, start, count, writer.lanes, copy, unroll, least)


def _is_long_copy(writer: CpuNestWriter, inner: Loop) -> bool:
    value = writer.nest.value
    return (
        isinstance(value, Load)
        and stride(value.offset, inner) == 1
        and writer.typical.integer(inner.extent) * value.dtype.itemsize >= _SHORTEST_BLOCK
    )


def _copy_block(
    writer: CpuNestWriter, inner: Loop, start: Index, count: Index, otherwise: Callable[[], None]
) -> None:
    """The C library can write whole cache lines without reading them first."""
    emitter, load, code = writer.emitter, writer.nest.value, writer.emitter.code
    assert isinstance(load, Load)
    size = code.value(count) * load.dtype.itemsize
    with emitter.at(inner, code.value(start)):
        target, source = (
            emitter.function.memory(node).address(writer.index(place * load.dtype.itemsize))
            for node, place in ((writer.result, writer.nest.target), (load.buffer, load.offset))
        )
    # On some processors it is many times slower where the two are not aligned alike.
    suits = (size >= _SHORTEST_BLOCK) & ((target ^ source) & _LINE_BYTES - 1).equals(0)
    code.either(suits, lambda: code.extern("memcpy", target, source, size, dtype=I64), otherwise)


def _reduces_in_lanes(value: Scalar, loop: Loop) -> bool:
    """Whether each reduction fills vectors along its own axis."""
    reductions = [x for x in walk(value) if isinstance(x, Reduction) and loop in x.symbols]
    return bool(reductions) and all(
        is_vectorizable(x.body, last := x.loops[-1], (0, 1))
        and (not isinstance(last.extent, int) or last.extent >= REDUCTION_LANES)
        for x in reductions
    )


def _rows_ahead(writer: CpuNestWriter, rows: Loop, inner: Loop) -> list[tuple[Load, Dim]]:
    """What to prefetch: no hardware can guess where the next index leads."""
    found = []
    for load, index in writer.indexed_loads():
        row = inner.extent * load.dtype.itemsize if isinstance(inner.extent, int) else 512
        if (
            rows in index.symbols
            and stride(load.offset, inner) == 1
            and row <= _LONGEST_PREFETCHED_ROW
        ):
            steps = min(max(_PREFETCH_DISTANCE_BYTES // row, 1), 16)
            found.append(
                (load, Rewrite({rows: minimum(rows.value + steps, rows.extent - 1)})(load.offset))
            )
    return found
