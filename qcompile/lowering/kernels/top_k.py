"""The best elements of each row.

An element and its position become an entry: integers that are greater where the element is better.
A few entries are kept sorted in registers, and more in a heap. Little of a long row beats the worst
entry kept, so whole vectors are compared with that first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index, minimum
from qcompile.ir.graph import Node
from qcompile.ir.ops.selection import LONGEST_ROW
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import I32, I64, U8, is_float, limits
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.emitter import Emitter, is_vectorizable
from qcompile.lowering.codegen.functions import FUNCTIONS
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.values import U64, Index, Value, folded, unsigned_divided
from qcompile.lowering.loops.scalar import Scalar, truth

_MOST_IN_REGISTERS, _MOST_SCREENED = 12, 32
_BYTES_TO_BITS = 0x0102040810204080  # the product's top byte has the lowest bit of each
# Early in a row most elements are kept, and testing each first would only mispredict.
_UNTESTED = 64
# The cost of keeping one element, in cheap scalar steps.
_STEPS_PER_ENTRY = 32
# The elements in each group, between which a first pass saves more insertions than it costs.
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 1024

# One word, with the key above the position; or two words, for a key of 64 bits.
Entry = list[Value]


def _key(value: Value, largest: bool) -> Value:
    """An int32 or an int64. NaN is above every number, and the two zeros are equal."""
    whole = I64 if value.dtype.itemsize == 8 else I32
    if is_float(value.dtype):
        most, bits = limits(whole)[1], value.bits_as(whole)
        value = value.equals(value).select((bits < 0).select(0 - (bits & most), bits), most)
    return value.to(whole) if largest else ~value.to(whole)


def _entry(key: Value, position: Value) -> Entry:
    earliness = LONGEST_ROW - position
    return [key, earliness] if key.dtype == I64 else [key.to(I64) << 32 | earliness]


def _is_below(a: Entry, b: Entry) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] < b[1]))


class _Registers:
    """Best first. An insertion has no branch."""

    name = "sorted in registers"

    def __init__(self, code: Code, count: int) -> None:
        self._words = [Variable(code, code.constant(limits(I64)[0])) for _ in range(count)]

    def worst(self) -> Entry:
        return [self._words[-1].get()]

    def insert(self, entry: Entry) -> None:
        (word,) = entry
        for kept in self._words:
            other = kept.get()
            kept.set(other.at_least(word))
            word = other.at_most(word)

    def drain(self, take: Callable[[Index, Entry], None]) -> None:
        for slot, word in enumerate(self._words):
            take(slot, [word.get()])


class _Heap:
    """It lies in the row's own results, with the worst entry at its root."""

    name = "in a heap"

    def __init__(self, code: Code, memories: Sequence[Memory], start: Value, count: Value) -> None:
        self._code, self._memories, self._start, self._count = code, memories, start, count

    def _read(self, slot: Index) -> Entry:
        return [memory.load((self._start + slot) * 8, I64) for memory in self._memories]

    def _write(self, slot: Index, entry: Entry) -> None:
        for memory, word in zip(self._memories, entry, strict=True):
            memory.store((self._start + slot) * 8, word)

    def fill(self, entry_at: Callable[[Value], Entry]) -> None:
        with self._code.loop(self._count, self._count - 1, -1) as slot:
            self._sift(entry_at(slot), slot, self._count)

    def worst(self) -> Entry:
        return self._read(0)

    def insert(self, entry: Entry) -> None:
        self._sift(entry, 0, self._count)

    def drain(self, take: Callable[[Index, Entry], None]) -> None:
        with self._code.loop(self._count, self._count - 1, -1) as last:
            worst = self.worst()
            self._sift(self._read(last), 0, last)
            take(last, worst)

    def _sift(self, entry: Entry, first: Index, size: Value) -> None:
        """Puts the entry in the slot `first`, or as far below it as it belongs."""
        code = self._code
        slot = Variable(code, code.value(first))
        going = Variable(code, slot.get() * 2 + 1 < size)
        with code.while_(going):
            left = slot.get() * 2 + 1
            right = (left + 1).at_most(size - 1)
            # Arithmetic, since LLVM would turn a choice into a branch that cannot be predicted.
            number = left + _is_below(self._read(right), self._read(left)).to(I64)
            child = self._read(number)

            def descend() -> None:
                self._write(slot.get(), child)
                slot.set(number)
                going.set(number * 2 + 1 < size)

            code.either(_is_below(child, entry), descend, lambda: going.set(code.constant(0)))
        self._write(slot.get(), entry)


def _set_bytes(code: Code, words: Sequence[Value]) -> Iterator[Value]:
    """Loops over the places of the bytes that are 1, and not 0."""
    products = (FUNCTIONS["mul"](x.bits_as(I64), code.constant(_BYTES_TO_BITS)) for x in words)
    bits = (x.bits_as(U64) >> 56 << 8 * at for at, x in enumerate(products))
    left = Variable(code, reduce(Value.__or__, bits))
    going = Variable(code, left.get() > 0)
    with code.while_(going):
        below = left.get() - 1
        yield (below & ~left.get()).call("llvm.ctpop").to(I64)
        left.set(left.get() & below)
        going.set(left.get() > 0)


class _Row:
    def __init__(self, emitter: Emitter, element: Scalar, column: Loop, largest: bool) -> None:
        self._emitter, self._element, self._column, self._largest = (
            emitter,
            element,
            column,
            largest,
        )
        lanes = min(emitter.function.intrinsics.vector_bytes, _MOST_SCREENED)
        self.lanes = lanes if lanes >= 8 and is_vectorizable(element, column) else 1

    def values(self, position: Value, lanes: int = 1) -> Value:
        with self._emitter.at(self._column, position, lanes):
            return self._emitter.value(self._element).spread(lanes)

    def entry(self, position: Value) -> Entry:
        return _entry(_key(self.values(position), self._largest), position)

    def keys(self, position: Value) -> Value:
        return _key(self.values(position, self.lanes), self._largest)

    def margins(self, count: Dim) -> list[Dim]:
        """Finding a bar repays where none is negative."""
        length, groups = self._column.extent, 2 * count
        return [
            count - self.lanes,
            length - groups * _FEWEST_ROUNDS,
            groups * _MOST_ROUNDS - length,
        ]

    def bar(self, room: Memory, start: Value, wanted: Dim) -> Value:
        """A key that at least `wanted` elements beat, and few more. It borrows 8 bytes for each.

        The row is dealt into twice as many groups, and bisection finds the middle of their bests.
        """
        code, lanes, index = self._emitter.code, self.lanes, self._emitter.index_value
        length, count, vectors = (
            index(self._column.extent),
            index(wanted),
            index(wanted * 2) / lanes,
        )
        bar = Variable(code, code.constant(limits(I32)[0] - 1))
        repays = reduce(Value.__and__, (index(x) >= 0 for x in self.margins(wanted)))
        with code.when(repays), self._emitter.guarded():
            with code.loop(vectors, step=lanes) as group:
                best = Variable(code, code.constant(limits(I32)[0], I32).spread(lanes))
                with code.loop(length / (vectors * lanes)) as turn:
                    best.set(best.get().at_least(self.keys(turn * vectors * lanes + group)))
                room.store(start + group * 4, best.get())
            with code.loop(code.opaque(32), 31, -1) as bit:
                raised = bar.get() + (code.constant(1) << bit)
                above = Variable(code, code.constant(0, I32).spread(lanes))
                with code.loop(vectors, start, lanes * 4) as place:
                    above.set(above.get() + (room.load(place, I32, lanes) > raised.to(I32)).to(I32))
                bar.set((folded(add, above.get()).to(I64) >= count).select(raised, bar.get()))
        return bar.get()

    def offer(self, kept: _Registers | _Heap, first: Value, bar: Value | None) -> None:
        """Offers the elements from this one on, or at least those that beat the bar."""
        code, end = self._emitter.code, self._emitter.index_value(self._column.extent)

        def offer_one(position: Value) -> None:
            entry = self.entry(position)
            with code.when(_is_below(kept.worst(), entry)):
                kept.insert(entry)

        if self.lanes > 1:
            vectors = unsigned_divided(end - first, self.lanes)
            with code.loop(vectors, first, self.lanes) as position:
                keys, worst = self.keys(position), kept.worst()[0]
                worst = worst if keys.dtype == I64 else worst >> 32
                beats = (keys > (worst if bar is None else worst.at_least(bar)).to(keys.dtype)).to(
                    U8
                )
                words = beats.bits_as(U64).parts(1)
                with code.when(reduce(Value.__or__, words) > 0):
                    for lane in _set_bytes(code, words):
                        offer_one(position + lane)
            first += vectors * self.lanes
        with code.loop(end - first, first) as position:
            offer_one(position)


def lower_top_k(builder: KernelBuilder, node: Node) -> None:
    op, (operand,), expander = node.op, node.inputs, builder.expander
    assert isinstance(op, ops.TopK)
    size, width = builder.kernel.results[0].type.size, operand.dtype.itemsize
    if size == 0:
        return
    emitter, outer = builder.backend.emitter(), operand.shape[:-1]
    code, (rows, at), column = emitter.code, expander.loops(outer), expander.loop(operand.shape[-1])
    row = _Row(emitter, expander.read(operand, (*at, column.value)), column, op.largest)
    values, positions = map(emitter.function.memory, builder.kernel.results)

    def take(slot: Index, entry: Entry) -> None:
        position = LONGEST_ROW - (entry[-1] & LONGEST_ROW)
        positions.store((start + slot) * 8, position)
        values.store((start + slot) * width, row.values(position))

    with emitter.shared_out(rows):
        start = emitter.index_value(flat_index(at, outer) * op.count)
        kept: _Registers | _Heap
        bar = None
        if isinstance(op.count, int) and op.count <= _MOST_IN_REGISTERS and width < 8:
            kept, seen = (
                _Registers(code, op.count),
                emitter.index_value(column.extent).at_most(_UNTESTED),
            )
            with code.loop(seen) as position:
                kept.insert(row.entry(position))
        else:
            seen = emitter.index_value(op.count)
            if (
                row.lanes > 1
                and width < 8
                and not any(truth(-1 - x) for x in row.margins(op.count))
            ):
                bar = row.bar(positions, start * 8, op.count)
            kept = _Heap(code, [values, positions][width < 8 :], start, seen)
            kept.fill(row.entry)
        row.offer(kept, seen, bar)
        kept.drain(take)

    pieces = builder.backend.pieces(operand.type.size + size * _STEPS_PER_ENTRY)
    screened = f", screened {row.lanes} elements at a time" * (row.lanes > 1)
    screened += ", above a bar" * (bar is not None)
    launch = emitter.function.launch(minimum(pieces, product(outer)), size)
    builder.add(launch, f"the best of each row, {kept.name}{screened}")
