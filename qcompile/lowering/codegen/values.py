"""Values in TVM's low-level TIR, in SSA form and with explicit vectors.

TVM's own operators fold `x * 0` and regroup sums, and its buffers assume alignment. Here
every operation is emitted as written, and all memory is bytes at any address.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
from tvm import tirx
from tvm.ir import PrimType

from qcompile.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, U8, U16, Array, DType, is_float

U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
I128: DType = np.dtype("V16")  # NumPy has no such integer
_SLOTS = 64


def register_dtype(dtype: DType) -> DType:
    """16-bit floats are carried as their bits."""
    return U16 if dtype in (F16, BF16) else dtype


@cache
def tir_type(dtype: DType, lanes: int) -> Any:
    name = "int128" if dtype == I128 else dtype.name
    return PrimType(name if lanes == 1 else f"{name}x{lanes}")


@cache
def immediate(value: int, dtype: DType = I64) -> Any:
    return tirx.IntImm(tir_type(dtype, 1), value)


class Value:
    """A scalar or a vector. Numbers and scalars widen to match the other operand."""

    def __init__(self, code: ValueBuilder, expr: Any, dtype: DType, lanes: int = 1) -> None:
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
        return self.code.bind(tirx.Cast(tir_type(dtype, self.lanes), self.expr), dtype, self.lanes)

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

    def hidden(self) -> Value:
        """An integer whose origin LLVM cannot see, and so cannot regroup."""
        return self.bits_as(F64 if self.lanes == 1 else F32).unfused().bits_as(self.dtype)


Operand = Value | int | float
Index = Value | int


def matched(*values: Value) -> list[Value]:
    lanes = max(value.lanes for value in values)
    return [value.spread(lanes) for value in values]


def shuffle(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    indices = [immediate(pick, I32) for pick in picks]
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


def added_across(vectors: list[Value]) -> Value:
    """Lane n is the sum of the nth of eight vectors. Only the last shuffles cross 16-byte lanes."""
    within = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    across = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    for picks in (within, within, across):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(pair, picks[0]) + shuffle(pair, picks[1]) for pair in pairs]
    return vectors[0]


def folded(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """All its lanes, combined by halves."""
    while vector.lanes > 1:
        vector = combine(*vector.parts(vector.lanes // 2))
    return vector


class HasExpr(Protocol):
    @property
    def expr(self) -> Any: ...


class ValueBuilder(ABC):
    """Names values. Statements go to the end of `block`."""

    int64_wraps_in = U64  # a type in which arithmetic on int64 has no undefined overflow

    def __init__(self) -> None:
        self.block: list[Any] = []
        self._declarations: list[Any] = []
        self._slots: dict[tuple[DType, int], tuple[Any, int]] = {}

    @abstractmethod
    def reinterpret(self, value: Value, dtype: DType) -> Value: ...

    @abstractmethod
    def intrinsic(self, name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
        """Intrinsics go by LLVM's names on every target."""

    @abstractmethod
    def from_half(self, bits: Value) -> Value: ...

    @abstractmethod
    def to_half(self, value: Value) -> Value: ...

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
            buffer, used = local_buffer(_SLOTS, tir_type(dtype, lanes)), 0
            self._declarations.append(tirx.AllocBuffer(buffer))
        self._slots[dtype, lanes] = buffer, used + 1
        self.add(tirx.BufferStore(buffer, expr, [immediate(used, I32)]))
        return Value(self, tirx.BufferLoad(buffer, [immediate(used, I32)]), dtype, lanes)

    def constant(self, number: float, dtype: DType = I64) -> Value:
        if is_float(dtype):
            return Value(self, tirx.FloatImm(tir_type(dtype, 1), float(dtype.type(number))), dtype)
        return Value(self, immediate(int(number), dtype), dtype)

    def vector(self, values: Array) -> Value:
        return joined([self.constant(value, values.dtype) for value in values.tolist()])

    def value(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def extern(self, name: str, *operands: HasExpr, dtype: DType = I32) -> Value:
        return self.bind(tirx.call_extern(dtype.name, name, *(x.expr for x in operands)), dtype)


def local_buffer(length: int, element: Any) -> Any:
    return tirx.decl_buffer((length,), element, "v", scope="local", layout=None)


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
