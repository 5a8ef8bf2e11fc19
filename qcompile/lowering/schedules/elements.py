"""The schedule that fits any nest: one element at a time."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide
from qcompile.lowering.scalar import Apply, Fetched, Scalar, walk
from qcompile.lowering.schedules.job import Job, reduces, reduction_steps
from qcompile.lowering.schedules.loops import in_vectors

_ROWS_AT_ONCE = 8


def elements(job: Job) -> str:
    nest = job.nest
    if not nest.loops or nest.loops[-1] in nest.ordered:
        with job.over(nest.loops, 1):
            job.copy(1)
        return "single elements"
    *outer, inner = nest.loops
    lanes = 8 if job.writes_runs(inner) and _is_arithmetic(nest.value, inner) else 1

    def plain() -> None:
        with job.runs(outer, inner, 4 * reduction_steps(nest.value, inner)) as (start, count):
            unroll = 8 if lanes == 1 and not reduces(nest.value, inner) else 1
            in_vectors(job.emitter, inner, start, count, lanes, job.copy, unroll)

    if lanes > 1 or not outer or not _shares_indices(job, outer[-1], inner):
        plain()
        return "single elements"
    job.where_it_fits([outer[-1].extent - _ROWS_AT_ONCE], lambda: _rows_at_once(job), plain)
    return f"single elements, {_ROWS_AT_ONCE} rows for each index"


def _rows_at_once(job: Job) -> None:
    *outer, rows, inner = job.nest.loops
    emitter, blocks = job.emitter, job.new_loop(ceil_divide(rows.extent, _ROWS_AT_ONCE))
    with job.runs([*outer, blocks], inner, 4 * _ROWS_AT_ONCE) as (start, count):
        first = job.block_start(blocks, _ROWS_AT_ONCE, rows)
        with emitter.code.loop(count, start) as step, emitter.at(inner, step):
            for row in range(_ROWS_AT_ONCE):
                with emitter.at(rows, first + row):
                    job.copy(1)


def _is_arithmetic(value: Scalar, loop: Loop) -> bool:
    """Whether float math on the elements repays gathering them into vectors."""
    steps = (item.op for item in walk(value) if isinstance(item, Apply) and loop in item.symbols)
    return not reduces(value, loop) and any(
        isinstance(op, ops.Quantize | ops.Dequantize) for op in steps
    )


def _shares_indices(job: Job, rows: Loop, inner: Loop) -> bool:
    indices = [x for x in walk(job.nest.value) if isinstance(x, Fetched) and inner in x.symbols]
    enough = not isinstance(rows.extent, int) or rows.extent >= _ROWS_AT_ONCE
    independent = not job.accumulate and not job.nest.ordered
    return enough and independent and bool(indices) and all(rows not in x.symbols for x in indices)
