"""Finishes a run of sums: the elementwise ops that follow them, and the store."""

from __future__ import annotations

from qcompile.ir.arithmetic import Loop, flat_index, split_index
from qcompile.ir.graph import Node
from qcompile.lowering.emit import Emitter
from qcompile.lowering.expand import Expander
from qcompile.lowering.scalar import Provided
from qcompile.lowering.schedules.loops import in_vectors
from qcompile.lowering.tir import Index, Memory, Value


class Epilogue:
    def __init__(
        self,
        emitter: Emitter,
        expander: Expander,
        sums: Node,
        result: Node,
        loops: tuple[Loop, ...],
    ) -> None:
        """`result` is `sums` or an elementwise function of it. `loops` run over both in order."""
        self._emitter, self._result, self._column = emitter, result, loops[-1]
        at = tuple(0 if loop.extent == 1 else loop.value for loop in loops)
        self._place = flat_index(at, tuple(loop.extent for loop in loops))
        self._sums = expander.provided[sums] = Provided(
            sums.dtype, self._place + self._column.value
        )
        self._value = expander.compute(result, split_index(self._place, result.shape))

    def finish(self, memory: Memory, start: Value, first_column: Index, count: Index) -> None:
        """The sums of `count` columns lie in `memory`, from element `start` on."""
        emitter, size = self._emitter, self._result.dtype.itemsize

        def store(lanes: int) -> None:
            offset = (
                start - first_column + emitter.index(self._column.value)
            ) * self._sums.dtype.itemsize
            emitter.provide(self._sums, memory.load(offset, self._sums.dtype, lanes))
            value = emitter.value(self._value).spread(lanes)
            emitter.routine.memory(self._result).store(emitter.index(self._place * size), value)

        in_vectors(emitter, self._column, first_column, count, 32 if size <= 2 else 16, store)
