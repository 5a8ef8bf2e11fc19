"""Computes a row's terms once, where they are reduced and then used again, as a softmax's are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from qcompile.ir.arithmetic import Loop, interval
from qcompile.ir.types import TensorType
from qcompile.lowering.codegen.iteration import in_vectors
from qcompile.lowering.cpu.schedules.writer import CpuNestWriter
from qcompile.lowering.loops.scalar import (
    Load,
    Reduction,
    Replacing,
    Rewrite,
    Scalar,
    long_formulas,
    walk,
)

# Every thread gets room for a row. A longer one computes its terms twice.
_LONGEST_ROW, _LONGEST_SYMBOLIC_ROW = 1 << 16, 1 << 13


def repeated_terms(value: Scalar, inner: Loop) -> Reduction | None:
    """A reduction of the row, whose costly terms the innermost loop would compute again."""
    if interval(inner.extent)[0] > _LONGEST_ROW:
        return None
    keys = {x.key for x in walk(value)}
    of_rows = (x for x in walk(value) if isinstance(x, Reduction) and inner not in x.symbols)
    for reduction in (x for x in of_rows if x.dims == (inner.extent,)):
        term = _term(reduction, inner)
        if term.key in keys and long_formulas(term, inner):
            return reduction
    return None


def _term(reduction: Reduction, inner: Loop) -> Scalar:
    return Rewrite({reduction.loops[0]: inner.value}).scalar(reduction.body)


def with_row_kept(
    writer: CpuNestWriter, reduction: Reduction, write: Callable[[CpuNestWriter], None]
) -> None:
    """Puts the terms in scratch memory, and gives `write` a nest that reads them from there."""
    emitter, inner = writer.emitter, writer.nest.loops[-1]
    term = _term(reduction, inner)
    room = inner.extent if isinstance(inner.extent, int) else _LONGEST_SYMBOLIC_ROW
    row = emitter.function.scratch_tensor(TensorType(term.dtype, (room,)))
    places = {term: inner, reduction.body: reduction.loops[0]}
    loads = Replacing({x.key: Load(row, "kept", loop.value) for x, loop in places.items()})

    def keep(lanes: int) -> None:
        place = writer.index(inner.value * term.dtype.itemsize)
        emitter.function.memory(row).store(place, emitter.value(term).spread(lanes))

    def once() -> None:
        in_vectors(emitter, inner, 0, emitter.index(inner.extent), writer.lanes, keep)
        with emitter.guarded():  # the loads do not say which row they belong to
            write(replace(writer, nest=replace(writer.nest, value=loads.scalar(writer.nest.value))))

    writer.where_it_fits([room - inner.extent], once, lambda: write(writer))
