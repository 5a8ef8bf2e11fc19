"""Finishes a run of sums: the elementwise ops that follow them, and the store."""

from __future__ import annotations

from qcompile.ir.arithmetic import Loop, flat_index, split_index
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import total
from qcompile.lowering.codegen.emitter import Emitter
from qcompile.lowering.codegen.iteration import in_vectors
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Index, Value
from qcompile.lowering.loops.expand import Expander
from qcompile.lowering.loops.scalar import Provided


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
            sums.dtype, total([loop.value for loop in loops])
        )
        self._value = expander.compute(result, split_index(self._place, result.shape))

    def finish(self, memory: Memory, start: Value, first_column: Index, count: Index) -> None:
        """The sums of `count` columns lie in `memory`, from element `start` on."""
        emitter, dtype = self._emitter, self._sums.dtype

        def store(lanes: int) -> None:
            place = start - first_column + emitter.index(self._column.value)
            self.store(memory.load(place * dtype.itemsize, dtype, lanes))

        lanes = emitter.function.intrinsics.epilogue_lanes * (
            2 if self._result.dtype.itemsize <= 2 else 1
        )
        in_vectors(emitter, self._column, first_column, count, lanes, store)

    def store(self, sums: Value) -> None:
        """For the emitter's current coordinates."""
        emitter = self._emitter
        emitter.provide(self._sums, sums)
        value = emitter.value(self._value).spread(sums.lanes)
        offset = emitter.index(self._place * self._result.dtype.itemsize)
        emitter.function.memory(self._result).store(offset, value)
