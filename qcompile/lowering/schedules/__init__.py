"""How a nest runs on a CPU."""

from collections.abc import Callable

from qcompile.lowering.schedules.elements import elements
from qcompile.lowering.schedules.job import Job
from qcompile.lowering.schedules.runs import interleave, vector_runs
from qcompile.lowering.schedules.transposes import gather_columns, transpose

# Best first. Each emits the job and describes itself, or declines with None and emits nothing.
SCHEDULES: list[Callable[[Job], str | None]] = [
    interleave,
    vector_runs,
    transpose,
    gather_columns,
    elements,
]
