"""How a nest runs on a CPU."""

from collections.abc import Callable

from qcompile.lowering.cpu.schedules.elements import elements
from qcompile.lowering.cpu.schedules.runs import interleave, vector_runs
from qcompile.lowering.cpu.schedules.transposes import gather_columns, transpose
from qcompile.lowering.cpu.schedules.writer import CpuNestWriter

# Best first. Each emits the writer and describes itself, or declines with None and emits nothing.
SCHEDULES: list[Callable[[CpuNestWriter], str | None]] = [
    interleave,
    vector_runs,
    transpose,
    gather_columns,
    elements,
]
