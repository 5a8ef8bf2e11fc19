"""The schedule that fits any nest: one element at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide
from qcompile.lowering.codegen import tables
from qcompile.lowering.codegen.iteration import in_vectors
from qcompile.lowering.cpu.schedules.writer import CpuNestWriter, reduces, reduction_steps
from qcompile.lowering.loops.nests import stride
from qcompile.lowering.loops.scalar import Apply, Fetched, Load, Scalar, walk

_ROWS_AT_ONCE = _LANES = 8
_PREFETCH_BYTES = 2048


def elements(writer: CpuNestWriter) -> str:
    nest = writer.nest
    if not nest.loops or nest.loops[-1] in nest.ordered:
        with writer.over(nest.loops, 1):
            writer.copy(1)
        return "single elements"
    *outer, inner = nest.loops
    is_arithmetic = writer.writes_runs(inner) and _is_arithmetic(nest.value, inner)
    is_rescaled = writer.writes_runs(inner) and _rescales_along_a_line(writer, inner)
    lanes = _LANES if is_arithmetic or is_rescaled else 1

    def plain() -> None:
        with writer.runs(outer, inner, 4 * reduction_steps(nest.value, inner)) as (start, count):
            unroll = writer.unrolled(8, inner) if lanes == 1 else 1
            copy = _fetching_indices(writer, inner, unroll)
            in_vectors(writer.emitter, inner, start, count, lanes, copy, unroll)

    if is_arithmetic or not outer or not _shares_indices(writer, outer[-1], inner):
        plain()
        return "single elements" + ", joined into vectors" * (lanes > 1)
    writer.where_it_fits([outer[-1].extent - _ROWS_AT_ONCE], lambda: _rows_at_once(writer), plain)
    return f"single elements, {_ROWS_AT_ONCE} rows for each index"


def _fetching_indices(writer: CpuNestWriter, inner: Loop, unroll: int) -> Callable[[int], None]:
    """Indices are most of the bytes, and the hardware's own fetching stops at each page."""
    indices = (x for _, index in writer.indexed_loads() for x in walk(index.scalar))
    streams = [x for x in indices if isinstance(x, Load) and stride(x.offset, inner) == 1]
    steps = itertools.cycle(range(unroll))

    def copy(lanes: int) -> None:
        for load in () if next(steps) else streams:
            ahead = writer.index(load.offset * load.dtype.itemsize + _PREFETCH_BYTES)
            writer.emitter.function.memory(load.buffer).prefetch(ahead)
        writer.copy(lanes)

    return copy


def _rows_at_once(writer: CpuNestWriter) -> None:
    *outer, rows, inner = writer.nest.loops
    emitter, blocks = writer.emitter, writer.new_loop(ceil_divide(rows.extent, _ROWS_AT_ONCE))
    with writer.runs([*outer, blocks], inner, 4 * _ROWS_AT_ONCE) as (start, count):
        first = writer.block_start(blocks, _ROWS_AT_ONCE, rows)
        with emitter.code.loop(count, start) as step, emitter.at(inner, step):
            for row in range(_ROWS_AT_ONCE):
                with emitter.at(rows, first + row):
                    writer.copy(1)


def _is_arithmetic(value: Scalar, loop: Loop) -> bool:
    """Whether float math on the elements repays gathering them into vectors."""
    steps = (item.op for item in walk(value) if isinstance(item, Apply) and loop in item.symbols)
    return not reduces(value, loop) and any(
        isinstance(op, ops.Quantize | ops.Dequantize) for op in steps
    )


def _rescales_along_a_line(writer: CpuNestWriter, loop: Loop) -> bool:
    """A few vector instructions then replace a read of the table for each code."""
    value, intrinsics = writer.nest.value, writer.emitter.function.intrinsics
    return (
        isinstance(value, Apply)
        and isinstance(value.op, ops.Lookup)
        and not reduces(value, loop)
        and not tables.method(value.op, value.children[0].dtype, intrinsics).endswith("table")
    )


def _shares_indices(writer: CpuNestWriter, rows: Loop, inner: Loop) -> bool:
    indices = [x for x in walk(writer.nest.value) if isinstance(x, Fetched) and inner in x.symbols]
    enough = not isinstance(rows.extent, int) or rows.extent >= _ROWS_AT_ONCE
    independent = not writer.accumulate and not writer.nest.ordered
    return enough and independent and bool(indices) and all(rows not in x.symbols for x in indices)
