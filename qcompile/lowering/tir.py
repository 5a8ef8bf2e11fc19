"""Writes TVM's low-level TIR in SSA form, with explicit vectors.

TVM's own operators fold `x * 0` and regroup sums, and its buffers assume alignment. Here
every operation is emitted as written, and all memory is bytes at any address.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import PointerType, PrimType

from qcompile.ir.types import BF16, BOOL, F16, F32, I32, I64, U8, U16, Array, DType, is_float

U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
_ENDLESS = 2**62
_SLOTS = 64


def register_dtype(dtype: DType) -> DType:
    """16-bit floats are carried as their bits."""
    return U16 if dtype in (F16, BF16) else dtype


@cache
def _type(dtype: DType, lanes: int) -> Any:
    return PrimType(dtype.name if lanes == 1 else f"{dtype.name}x{lanes}")


@cache
def _immediate(value: int, dtype: DType = I64) -> Any:
    return tirx.IntImm(dtype.name, value)


class Value:
    """A scalar or a vector. Numbers and scalars widen to match the other operand."""

    def __init__(self, code: Code, expr: Any, dtype: DType, lanes: int = 1) -> None:
        self.code, self.expr, self.dtype, self.lanes = code, expr, dtype, lanes

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        return Value(self.code, tirx.Broadcast(self.expr, lanes), self.dtype, lanes)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype)

    def _binary(
        self, node: Any, other: Operand, result: DType | None = None, swap: bool = False
    ) -> Value:
        a, b = matched(self, self.like(other))
        assert a.dtype == b.dtype, f"{a.dtype} against {b.dtype}"
        a, b = (b, a) if swap else (a, b)
        return self.code.bind(node(a.expr, b.expr), result or a.dtype, a.lanes)

    def __add__(self, other: Operand) -> Value:
        return self if self._is_integer(other, 0) else self._binary(tirx.Add, other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary(tirx.Sub, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._binary(tirx.Sub, other, swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self if self._is_integer(other, 1) else self._binary(tirx.Mul, other)

    def __truediv__(self, other: Operand) -> Value:
        """Truncates integers."""
        return self._binary(tirx.Div, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary(tirx.Div, other, swap=True)

    def __radd__(self, other: Operand) -> Value:
        return self + other

    def __rmul__(self, other: Operand) -> Value:
        return self * other

    def __and__(self, other: Operand) -> Value:
        return self._binary(tirx.And if self.dtype == BOOL else tirx.BitwiseAnd, other)

    def __or__(self, other: Operand) -> Value:
        return self._binary(tirx.Or if self.dtype == BOOL else tirx.BitwiseOr, other)

    def __xor__(self, other: Operand) -> Value:
        if self.dtype == BOOL:
            return (self.to(U8) ^ self.like(other).to(U8)) > 0
        return self._binary(tirx.BitwiseXor, other)

    def __invert__(self) -> Value:
        node = tirx.Not if self.dtype == BOOL else tirx.BitwiseNot
        return self.code.bind(node(self.expr), self.dtype, self.lanes)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(tirx.LShift, other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(tirx.RShift, other)

    def __lt__(self, other: Operand) -> Value:
        return self._binary(tirx.LT, other, BOOL)

    def __le__(self, other: Operand) -> Value:
        return self._binary(tirx.LE, other, BOOL)

    def __gt__(self, other: Operand) -> Value:
        return self._binary(tirx.GT, other, BOOL)

    def __ge__(self, other: Operand) -> Value:
        return self._binary(tirx.GE, other, BOOL)

    def __bool__(self) -> bool:
        raise TypeError("a value of the generated code is not known while generating it")

    def _is_integer(self, other: Operand, number: int) -> bool:
        return isinstance(other, int) and other == number and not is_float(self.dtype)

    def equals(self, other: Operand) -> Value:
        return self._binary(tirx.EQ, other, BOOL)

    def select(self, then: Operand, otherwise: Operand) -> Value:
        """Plain integers on both sides give int64."""
        model = next((x for x in (then, otherwise) if isinstance(x, Value)), self.code.constant(0))
        test, a, b = matched(self, model.like(then), model.like(otherwise))
        return self.code.bind(tirx.Select(test.expr, a.expr, b.expr), a.dtype, a.lanes)

    def at_least(self, limit: Operand) -> Value:
        """NaN stays NaN."""
        return (self < limit).select(self.like(limit), self)

    def at_most(self, limit: Operand) -> Value:
        """NaN stays NaN."""
        return (self > limit).select(self.like(limit), self)

    def to(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.code.bind(tirx.Cast(_type(dtype, self.lanes), self.expr), dtype, self.lanes)

    def bits_as(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return self.code.reinterpret(self, dtype)

    def part(self, start: int, count: int) -> Value:
        return self if count == self.lanes else shuffle([self], range(start, start + count))

    def parts(self, count: int) -> list[Value]:
        return [self.part(start, count) for start in range(0, self.lanes, count)]

    def call(
        self, intrinsic: str, *others: Operand, dtype: DType | None = None, lanes: int = 0
    ) -> Value:
        """A pure LLVM intrinsic. Without `lanes`, the operands are widened to match."""
        operands = [self, *map(self.like, others)]
        operands = operands if lanes else matched(*operands)
        dtype, lanes = dtype or self.dtype, lanes or operands[0].lanes
        return self.code.intrinsic(intrinsic, operands, dtype, lanes)

    def unfused(self) -> Value:
        """LLVM would otherwise fuse this product into a later sum, and round once instead of
        twice.
        """
        return self.call("llvm.arithmetic.fence")


Operand = Value | int | float
Index = Value | int


def matched(*values: Value) -> list[Value]:
    lanes = max(value.lanes for value in values)
    return [value.spread(lanes) for value in values]


def shuffle(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    indices = [_immediate(pick, I32) for pick in picks]
    first = vectors[0]
    # TVM takes no more picks than it is given lanes.
    vectors = [*vectors] * -(-len(picks) // sum(vector.lanes for vector in vectors))
    return first.code.bind(
        tirx.Shuffle([v.expr for v in vectors], indices), first.dtype, len(picks)
    )


def joined(vectors: Sequence[Value]) -> Value:
    return (
        vectors[0] if len(vectors) == 1 else shuffle(vectors, range(sum(v.lanes for v in vectors)))
    )


class Memory:
    """Offsets are in bytes. Two `Memory` objects must not overlap, unless neither is written."""

    def __init__(self, code: Code, buffer: Any) -> None:
        self._code, self._buffer = code, buffer

    def _span(self, offset: Index, size: int) -> list[Any]:
        start = self._code.value(offset).expr
        return [start if size == 1 else tirx.Ramp(start, _immediate(1), size)]

    def load(self, offset: Index, dtype: DType, lanes: int = 1) -> Value:
        size = dtype.itemsize * lanes
        raw = self._code.bind(tirx.BufferLoad(self._buffer, self._span(offset, size)), U8, size)
        return raw > 0 if dtype == BOOL else raw.bits_as(register_dtype(dtype))

    def store(self, offset: Index, value: Value) -> None:
        raw = value.to(U8) if value.dtype == BOOL else value.bits_as(U8)
        self._code.add(tirx.BufferStore(self._buffer, raw.expr, self._span(offset, raw.lanes)))

    def pointer(self, offset: Index = 0) -> Any:
        return tirx.address_of(tirx.BufferLoad(self._buffer, self._span(offset, 1)))

    def prefetch(self, offset: Index, level: int = 1) -> None:
        read, keep_close, data = (_immediate(flag, I32) for flag in (0, 4 - level, 1))
        call = tirx.call_llvm_intrin(
            "void", "llvm.prefetch", self.pointer(offset), read, keep_close, data
        )
        self._code.add(tirx.Evaluate(call))


class Words:
    """An aligned table of words. On a CPU, addresses must be read from one of these."""

    def __init__(self, code: Code, buffer: Any, dtype: DType = I64) -> None:
        self._code, self._buffer, self._dtype = code, buffer, dtype

    def load(self, slot: Index) -> Value:
        return self._code.bind(
            tirx.BufferLoad(self._buffer, [self._code.value(slot).expr]), self._dtype
        )

    def store(self, slot: Index, value: Index) -> None:
        word, place = self._code.value(value), self._code.value(slot)
        self._code.add(tirx.BufferStore(self._buffer, word.expr, [place.expr]))

    def pointer(self) -> Any:
        return tirx.address_of(tirx.BufferLoad(self._buffer, [_immediate(0)]))


class Variable:
    """A value that may change. It lives in a register."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._code, self._dtype, self._lanes = code, initial.dtype, initial.lanes
        self._stored = U8 if initial.dtype == BOOL else initial.dtype
        self._buffer = _local(1, _type(self._stored, self._lanes))
        code.add(tirx.AllocBuffer(self._buffer))
        self.set(initial)

    def get(self) -> Value:
        load = tirx.BufferLoad(self._buffer, [_immediate(0, I32)])
        value = self._code.bind(load, self._stored, self._lanes)
        return value > 0 if self._dtype == BOOL else value

    def set(self, value: Value) -> None:
        stored = value.to(self._stored).spread(self._lanes)
        self._code.add(tirx.BufferStore(self._buffer, stored.expr, [_immediate(0, I32)]))


class Code:
    """One function. Statements go to the end of `block`."""

    def __init__(self) -> None:
        self.block: list[Any] = []
        self.top = self.block
        self._parameters: list[Any] = []
        self._declarations: list[Any] = []
        self._slots: dict[tuple[DType, int], tuple[Any, int]] = {}

    def add(self, statement: Any) -> None:
        self.block.append(statement)

    def bind(self, expr: Any, dtype: DType, lanes: int = 1) -> Value:
        """Names a value, by way of a stack slot that LLVM turns into a register.

        TVM's own `Bind` runs a simplifier that fails on vector comparisons, and leaves debug
        information that LLVM rejects. A comparison is cheap to repeat, so it goes unnamed.
        """
        if dtype == BOOL:
            return Value(self, expr, dtype, lanes)
        buffer, used = self._slots.get((dtype, lanes), (None, _SLOTS))
        if used == _SLOTS:
            buffer, used = _local(_SLOTS, _type(dtype, lanes)), 0
            self._declarations.append(tirx.AllocBuffer(buffer))
        self._slots[dtype, lanes] = buffer, used + 1
        self.add(tirx.BufferStore(buffer, expr, [_immediate(used, I32)]))
        return Value(self, tirx.BufferLoad(buffer, [_immediate(used, I32)]), dtype, lanes)

    def constant(self, number: float, dtype: DType = I64) -> Value:
        if is_float(dtype):
            return Value(self, tirx.FloatImm(dtype.name, float(dtype.type(number))), dtype)
        return Value(self, _immediate(int(number), dtype), dtype)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if isinstance(value.expr, tirx.IntImm):  # TVM takes a literal zero for a null pointer
            value = self.bind(value.expr, value.dtype)
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self.bind(
            tirx.call_intrin(_type(dtype, lanes), "tirx.reinterpret", value.expr), dtype, lanes
        )

    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        exprs = (operand.expr for operand in operands)
        return self.bind(
            tirx.call_llvm_pure_intrin(_type(dtype, lanes), name, *exprs), dtype, lanes
        )

    def from_half(self, bits: Value) -> Value:
        return bits.bits_as(F16).to(F32)

    def to_half(self, value: Value) -> Value:
        return value.to(F16).bits_as(U16)

    def vector(self, values: Array) -> Value:
        return joined([self.constant(value, values.dtype) for value in values.tolist()])

    def value(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def integer_parameter(self) -> Value:
        self._parameters.append(tirx.Var("n", "int64"))
        return Value(self, self._parameters[-1], I64)

    def memory_at(self, address: Value) -> Memory:
        return Memory(self, self._buffer_at(address, U8))

    def words_at(self, address: Value) -> Words:
        return Words(self, self._buffer_at(address, I64))

    def _buffer_at(self, address: Value, dtype: DType) -> Any:
        pointer = tirx.Var("p", PointerType(_type(dtype, 1)))
        handle = tirx.reinterpret("handle", address.to(U64).expr)
        self.add(tirx.Bind(pointer, tirx.reinterpret(pointer.ty, handle)))
        buffer = tirx.decl_buffer(
            (_immediate(_ENDLESS),),
            dtype.name,
            "m",
            data=pointer,
            data_alignment=dtype.itemsize,
            layout=None,
        )
        self.add(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def stack_words(self, count: int, dtype: DType = I64) -> Words:
        buffer = _local(count, _type(dtype, 1))
        self.add(tirx.AllocBuffer(buffer))
        return Words(self, buffer, dtype)

    def stack(self, size: int) -> Memory:
        buffer = tirx.decl_buffer(
            (_immediate(size),), "uint8", "s", scope="local", data_alignment=64, layout=None
        )
        self.add(tirx.AllocBuffer(buffer))
        memory = Memory(self, buffer)
        # Keeps the block in memory: LLVM 22 makes invalid code when it merges vector stores to one.
        memory.prefetch(0)
        return memory

    def extern(self, name: str, *operands: Value | Words, dtype: DType = I32) -> Value:
        exprs = (x.pointer() if isinstance(x, Words) else x.expr for x in operands)
        return self.bind(tirx.call_extern(dtype.name, name, *exprs), dtype)

    @contextmanager
    def writing_to(self, block: list[Any]) -> Iterator[list[Any]]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    @contextmanager
    def loop(self, count: Index, start: Index = 0, step: int = 1) -> Iterator[Value]:
        """`start`, `start + step`, ..., `count` times; not at all if that is negative."""
        counter = tirx.Var("i", "int64")
        with self.writing_to([]) as body:
            yield Value(self, counter, I64) * step + start
        self.add(
            tirx.For(
                counter, _immediate(0), self.value(count).expr, tirx.ForKind.SERIAL, _sequence(body)
            )
        )

    @contextmanager
    def when(self, test: Value) -> Iterator[None]:
        with self.writing_to([]) as body:
            yield
        self.add(tirx.IfThenElse(test.expr, _sequence(body), None))

    def either(
        self, test: Value, then: Callable[[], object], otherwise: Callable[[], object]
    ) -> None:
        bodies = []
        for write in (then, otherwise):
            with self.writing_to([]) as body:
                write()
            bodies.append(_sequence(body))
        self.add(tirx.IfThenElse(test.expr, *bodies))

    def leave(self) -> None:
        self.add(tirx.Return(_immediate(0, I32)))

    def function(self, *, returns: bool = True) -> Any:
        if not returns:
            return tirx.PrimFunc(self._parameters, _sequence([*self._declarations, *self.top]))
        body = _sequence([*self._declarations, *self.top, tirx.Return(_immediate(0, I32))])
        return tirx.PrimFunc(self._parameters, body, _type(I32, 1))


def _local(length: int, element: Any) -> Any:
    return tirx.decl_buffer((length,), element, "v", scope="local", layout=None)


def _sequence(statements: list[Any]) -> Any:
    if len(statements) < 2:
        return statements[0] if statements else tirx.Evaluate(_immediate(0, I32))
    return tirx.SeqStmt(statements)


def floor_divided(dividend: Value, divisor: Operand) -> Value:
    quotient = dividend / divisor
    if dividend.dtype.kind == "u":
        return quotient
    rest = dividend - quotient * divisor
    inexact_and_negative = ~rest.equals(0) & ((rest ^ divisor) < 0)
    return inexact_and_negative.select(quotient - 1, quotient)


def unsigned_divided(dividend: Value, divisor: Index) -> Value:
    """For operands that are not negative, where it is cheaper."""
    wide = divisor.bits_as(U64) if isinstance(divisor, Value) else divisor
    return (dividend.bits_as(U64) / wide).bits_as(I64)
