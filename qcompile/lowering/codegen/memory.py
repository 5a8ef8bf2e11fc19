"""Places that generated code reads and writes: memory, tables of words and variables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from tvm import tirx

from qcompile.ir.types import BOOL, I32, I64, U8, DType
from qcompile.lowering.codegen.values import (
    Index,
    Value,
    ValueBuilder,
    immediate,
    local_buffer,
    tir_type,
)


class Memory(ABC):
    """Offsets are in bytes. Two `Memory` objects must not overlap, unless neither is written."""

    @abstractmethod
    def load(self, offset: Index, dtype: DType, lanes: int = 1) -> Value: ...

    @abstractmethod
    def store(self, offset: Index, value: Value) -> None: ...

    @abstractmethod
    def prefetch(self, offset: Index, level: int = 1) -> None:
        """A hint, which may do nothing."""

    def pointer(self, offset: Index = 0) -> Any:
        """For an intrinsic that takes an address."""
        raise NotImplementedError

    def address(self, offset: Index = 0) -> Value:
        """As an integer, for a routine."""
        raise NotImplementedError


class Words(ABC):
    """An aligned table of words. On a CPU, addresses must be read from one of these."""

    @abstractmethod
    def load(self, slot: Index) -> Value: ...

    @abstractmethod
    def store(self, slot: Index, value: Index) -> None: ...


class BufferWords(Words):
    def __init__(self, code: ValueBuilder, buffer: Any, dtype: DType = I64) -> None:
        self._code, self._buffer, self._dtype = code, buffer, dtype

    def load(self, slot: Index) -> Value:
        return self._code.bind(
            tirx.BufferLoad(self._buffer, [self._code.value(slot).expr]), self._dtype
        )

    def store(self, slot: Index, value: Index) -> None:
        word, place = self._code.value(value), self._code.value(slot)
        self._code.add(tirx.BufferStore(self._buffer, word.expr, [place.expr]))

    @property
    def expr(self) -> Any:
        """Its address."""
        return tirx.address_of(tirx.BufferLoad(self._buffer, [immediate(0)]))


class Variable:
    """A value that may change. It lives in a register."""

    def __init__(self, code: ValueBuilder, initial: Value) -> None:
        self._code, self.dtype, self.lanes = code, initial.dtype, initial.lanes
        self._stored = U8 if initial.dtype == BOOL else initial.dtype
        self._buffer = local_buffer(1, tir_type(self._stored, self.lanes))
        code.add(tirx.AllocBuffer(self._buffer))
        self.set(initial)

    def get(self) -> Value:
        load = tirx.BufferLoad(self._buffer, [immediate(0, I32)])
        value = self._code.bind(load, self._stored, self.lanes)
        return value > 0 if self.dtype == BOOL else value

    def is_set(self) -> Any:
        """An expression that reads the variable anew each time that it is evaluated."""
        return tirx.NE(tirx.BufferLoad(self._buffer, [immediate(0, I32)]), immediate(0, U8))

    def set(self, value: Value) -> None:
        stored = value.to(self._stored).spread(self.lanes)
        self._code.add(tirx.BufferStore(self._buffer, stored.expr, [immediate(0, I32)]))
