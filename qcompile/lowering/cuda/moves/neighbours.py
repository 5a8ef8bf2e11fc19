"""Computes an expression for a few neighbouring steps of a loop, with one access for each load."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from qcompile.ir.arithmetic import Loop
from qcompile.ir.types import BOOL, I32, U8, DType
from qcompile.lowering.codegen.values import U32, Value, register_dtype
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.fragments import CHUNK, WORD
from qcompile.lowering.loops.nests import stride
from qcompile.lowering.loops.scalar import Apply, Load, Scalar


def outermost(root: Scalar, is_wanted: Callable[[Scalar], bool]) -> list[Scalar]:
    """Of the parts that are always computed. A branch's side may be out of bounds."""
    seen, found, pending = set[str](), [], [root]
    while pending:
        if (scalar := pending.pop()).key not in seen:
            seen.add(scalar.key)
            if is_wanted(scalar):
                found.append(scalar)
            elif isinstance(scalar, Apply):
                pending += scalar.children
    return found


class Neighbours:
    def __init__(
        self, emitter: DeviceEmitter, loop: Loop, count: int, parts: Sequence[Scalar]
    ) -> None:
        """Those of the parts that are loads of neighbouring elements are read whole."""
        self._emitter, self._loop, self._count = emitter, loop, count
        self.loads = [
            x
            for x in {x.key: x for x in parts}.values()
            if isinstance(x, Load)
            and stride(x.offset, loop) == 1
            and x.dtype.itemsize <= WORD <= x.dtype.itemsize * count
        ]

    def fetch(self, start: Value) -> list[Value]:
        """Apart from `steps`, so that several fetches can be under way at once."""
        emitter, words = self._emitter, []
        with emitter.at(self._loop, start):
            for load in self.loads:
                memory, size = emitter.function.device_memory(load.buffer), load.dtype.itemsize
                first, total = emitter.index(load.offset * size), size * self._count
                for at in range(0, total, CHUNK):
                    words += memory.load_words(first + at, min(total, CHUNK) // WORD)
        return words

    def steps(self, start: Value, words: Sequence[Value]) -> Iterator[int]:
        """Sets the loop's coordinate to each in turn."""
        for at in range(self._count):
            with self._emitter.at(self._loop, start + at):
                first = 0
                for load in self.loads:
                    number, byte = divmod(first + at * load.dtype.itemsize, WORD)
                    self._emitter.provide(load, element_of(words[number] >> 8 * byte, load.dtype))
                    first += self._count * load.dtype.itemsize
                yield at


def element_of(bits: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return bits.to(U8) > 0
    return bits.bits_as(dtype) if dtype.itemsize == WORD else bits.to(register_dtype(dtype))


def as_words(values: Sequence[Value]) -> list[Value]:
    size = values[0].dtype.itemsize
    if size == WORD:
        return [value.bits_as(I32) for value in values]
    fields = [
        (x.to(U32) & (1 << 8 * size) - 1) << 8 * (at * size % WORD) for at, x in enumerate(values)
    ]
    each = WORD // size
    return [
        reduce(Value.__or__, fields[at : at + each]).to(I32) for at in range(0, len(fields), each)
    ]
