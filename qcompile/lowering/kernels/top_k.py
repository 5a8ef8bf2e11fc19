"""The best elements of each row, kept in a heap in the row's own results.

The heap's root is the worst element kept. Few of a long row's elements beat it, so whole vectors
are compared with it first, and most are passed over at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from qcompile.ir import ops
from qcompile.ir.arithmetic import flat_index, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import F32, I32, I64, U8, is_float, limits
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.emitter import Emitter, is_vectorizable
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import U64, Index, Value, unsigned_divided

# A piece should hold about this many cheap steps for each element that passes through the heap.
_STEPS_PER_INSERTION = 32


class _Entry(NamedTuple):
    value: Value
    position: Value


def _key(value: Value) -> Value:
    """An integer in the same order as the values, with NaN above all and one zero."""
    if not is_float(value.dtype):
        return value
    whole = I32 if value.dtype == F32 else I64
    most, bits = limits(whole)[1], value.bits_as(whole)
    size = bits & most
    return value.equals(value).select((bits < 0).select(0 - size, size), most)


class _Heap:
    def __init__(
        self, emitter: Emitter, results: Sequence[Node], start: Value, largest: bool
    ) -> None:
        self._code, self._start, self._largest = emitter.code, start, largest
        self._values, self._positions = map(emitter.function.memory, results)
        self._dtype = results[0].dtype

    def read(self, slot: Index) -> _Entry:
        at = self._start + slot
        return _Entry(
            self._values.load(at * self._dtype.itemsize, self._dtype),
            self._positions.load(at * I64.itemsize, I64),
        )

    def write(self, slot: Index, entry: _Entry) -> None:
        at = self._start + slot
        self._values.store(at * self._dtype.itemsize, entry.value)
        self._positions.store(at * I64.itemsize, entry.position)

    def is_worse(self, a: _Entry, b: _Entry) -> Value:
        ours, theirs = _key(a.value), _key(b.value)
        is_behind = ours < theirs if self._largest else ours > theirs
        return is_behind | (ours.equals(theirs) & (a.position > b.position))

    def may_enter(self, values: Value) -> Value:
        """Whether any lane might beat the root. NaN passes, and is judged one by one."""
        root = self.read(0).value
        passes = (~(values <= root if self._largest else values >= root)).to(U8)
        return reduce(Value.__or__, passes.bits_as(U64).parts(1)) > 0

    def sift(self, entry: _Entry, first: Index, size: Value) -> None:
        """Puts the entry in the slot `first`, or as far below it as it belongs."""
        code = self._code
        slot = Variable(code, code.value(first))
        going = Variable(code, slot.get() * 2 + 1 < size)
        with code.while_(going):
            left = slot.get() * 2 + 1
            right = (left + 1).at_most(size - 1)
            number = self.is_worse(self.read(right), self.read(left)).select(right, left)
            child = self.read(number)

            def descend() -> None:
                self.write(slot.get(), child)
                slot.set(number)
                going.set(number * 2 + 1 < size)

            code.either(self.is_worse(child, entry), descend, lambda: going.set(code.constant(0)))
        self.write(slot.get(), entry)


def lower_top_k(builder: KernelBuilder, node: Node) -> None:
    op, (operand,), expander = node.op, node.inputs, builder.expander
    assert isinstance(op, ops.TopK)
    size, length = builder.kernel.results[0].type.size, operand.shape[-1]
    if size == 0:
        return
    emitter, (rows, at), column = (
        builder.backend.emitter(),
        expander.loops(operand.shape[:-1]),
        expander.loop(length),
    )
    code, element = emitter.code, expander.read(operand, (*at, column.value))
    lanes = emitter.function.intrinsics.vector_bytes
    lanes = lanes if lanes >= 8 and is_vectorizable(element, column) else 1

    def entry_at(position: Value) -> _Entry:
        with emitter.at(column, position):
            return _Entry(emitter.value(element), position)

    def offer(first: Value, steps: Index) -> None:
        with code.loop(steps, first) as position:
            entry = entry_at(position)
            with code.when(heap.is_worse(heap.read(0), entry)):
                heap.sift(entry, 0, count)

    with emitter.shared_out(rows):
        count = emitter.index_value(op.count)
        start = emitter.index_value(flat_index(at, operand.shape[:-1]) * op.count)
        heap = _Heap(emitter, builder.kernel.results, start, op.largest)
        with code.loop(count) as slot:
            heap.write(slot, entry_at(slot))
        with code.loop(count >> 1, (count >> 1) - 1, -1) as slot:
            heap.sift(heap.read(slot), slot, count)
        first, end = count, emitter.index_value(length)
        if lanes > 1:
            vectors = unsigned_divided(end - first, lanes)
            with code.loop(vectors, first, lanes) as position:
                with emitter.at(column, position, lanes):
                    values = emitter.value(element).spread(lanes)
                with code.when(heap.may_enter(values)):
                    offer(position, emitter.function.argument(lanes))
            first += vectors * lanes
        offer(first, end - first)
        with code.loop(count - 1, count - 1, -1) as last:
            entry = heap.read(last)
            heap.write(last, heap.read(0))
            heap.sift(entry, 0, last)

    row_count = product(operand.shape[:-1])
    pieces = builder.backend.pieces(operand.type.size + size * _STEPS_PER_INSERTION)
    schedule = "a heap for each row" + (
        f", screened {lanes} elements at a time" if lanes > 1 else ""
    )
    builder.add(emitter.function.launch(minimum(pieces, row_count), size), schedule)
