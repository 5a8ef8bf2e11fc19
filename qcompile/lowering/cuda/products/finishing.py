"""The end of a product's tile: its sums pass through shared memory to the epilogue.

Whichever threads held the sums, neighbouring threads then take neighbouring columns, so that the
epilogue's loads and stores coalesce.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from operator import add

from qcompile.ir.arithmetic import Loop
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import exact_quotient
from qcompile.ir.types import I64
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cuda.code import BLOCK_THREADS
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.fragments import WORD, Lanes, rolled_loop
from qcompile.lowering.cuda.moves.neighbours import Neighbours, as_words, outermost
from qcompile.lowering.cuda.shared_memory import Shared
from qcompile.lowering.loops.scalar import Load, Scalar
from qcompile.lowering.products.epilogue import Epilogue

_MOST_EARLY_WORDS = 16


class Slab(Epilogue):
    """Some rows of a tile. Where several warps shared each sum, each has a part of its own."""

    def __init__(
        self,
        emitter: DeviceEmitter,
        builder: KernelBuilder,
        sums: Node,
        loops: tuple[Loop, ...],
        row: Loop,
        shape: tuple[int, int, int],
    ) -> None:
        super().__init__(emitter, builder, sums, loops)
        self._device, self._row, self._shared = emitter, row, Shared(emitter.function.code)
        self._parts, self.rows, self._columns = shape
        self.bytes = self._parts * self.rows * self._columns * WORD
        is_wide = exact_quotient(self._column.extent, 4) is not None
        self._count = 4 if is_wide and builder.result.dtype.itemsize <= WORD else 1

    def _offset(self, row: Value, column: Value) -> Value:
        """Four rows that are neighbours, or are two apart, start in different banks."""
        half = (row >> 2) ^ row if self._columns > 16 else row >> 2
        return ((row * self._columns + column) * WORD) ^ ((half & 1) << 6 | (row & 2) << 4)

    def put(
        self, row: Value, column: Value, sums: Sequence[Value], down: int = 0, along: int = 0
    ) -> None:
        """Rows count on through the parts."""
        near = self._offset(row + down % 8, column + along % 32)
        far = (down - down % 8) * self._columns + along - along % 32
        self._shared.store(near + far * WORD, sums)

    def write(self, top: Value, left: Value) -> None:
        """Stores what was put. The caller must pass a barrier before it next writes there."""
        emitter, code, count = self._device, self._device.function.code, self._count
        thread, across = Lanes(emitter.function).thread, self._columns // count
        first, step = thread >> across.bit_length() - 1, BLOCK_THREADS // across
        place = (thread & across - 1) * count
        column, turns = left + place.to(I64), -(-self.rows // step)
        height = (
            (emitter.index_value(self._row.extent) - top)
            .at_most(self.rows)
            .at_least(0)
            .to(first.dtype)
        )
        is_inside = (column < emitter.index(self._column.extent)) & (first < height)
        code.barrier()
        with code.when(is_inside), emitter.guarded():
            steady = self._steady(column)
            parts = outermost(self._value, lambda x: isinstance(x, Load) or self._is_steady(x))
            varying = [x for x in parts if not self._is_steady(x)]
            neighbours = Neighbours(emitter, self._column, count, varying)

            def fetch(row: Value) -> list[Value]:
                with emitter.at(self._row, top + row.to(I64)):
                    return neighbours.fetch(column)

            # A residual's narrow loads all start now, as one at a time they would mostly wait.
            words = sum(x.dtype.itemsize for x in neighbours.loads) * count // WORD
            is_early = 0 < words * turns <= _MOST_EARLY_WORDS
            rows = ((first + at * step).at_most(height - 1) for at in range(turns * is_early))
            queue = [[Variable(code, x) for x in fetch(row)] for row in rows]
            with rolled_loop(code, (height - first + (step - 1)) >> step.bit_length() - 1) as turn:
                row = first + turn * step
                loaded = [x.get() for x in queue[0]] if queue else fetch(row)
                for earlier, later in pairwise(queue):
                    for a, b in zip(earlier, later, strict=True):
                        a.set(b.get())
                sums, values = self._take(row, place), []
                with emitter.at(self._row, top + row.to(I64)):
                    for at in neighbours.steps(column, loaded):
                        for scalar, value in (*steady[at], (self._sums, sums[at])):
                            emitter.provide(scalar, value)
                        values.append(emitter.value(self._value))
                    self._store(column, values)

    def _is_steady(self, scalar: Scalar) -> bool:
        return self._row not in scalar.symbols

    def _steady(self, column: Value) -> list[list[tuple[Scalar, Value]]]:
        """For each of a thread's columns, what is the same in every row."""
        parts = [x for x in outermost(self._value, self._is_steady) if self._column in x.symbols]
        loads = [x for part in parts for x in outermost(part, lambda x: isinstance(x, Load))]
        neighbours = Neighbours(self._device, self._column, self._count, loads)
        return [
            [(x, self._device.value(x)) for x in parts]
            for _ in neighbours.steps(column, neighbours.fetch(column))
        ]

    def _take(self, row: Value, column: Value) -> list[Value]:
        first, size = self._offset(row, column), self.bytes // self._parts
        parts = (self._shared.load(first + at * size, self._count) for at in range(self._parts))
        return [
            reduce(add, (x.bits_as(self._sums.dtype) for x in each))
            for each in zip(*parts, strict=True)
        ]

    def _store(self, column: Value, values: Sequence[Value]) -> None:
        memory = self._device.function.device_memory(self._result)
        with self._device.at(self._column, column):
            offset = self._device.index(self._place * self._result.dtype.itemsize)
        if len(values) == 1:
            memory.store(offset, values[0])
        else:
            memory.store_words(offset, as_words(values))
