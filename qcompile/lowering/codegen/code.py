"""TIR statements: one function under construction."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from tvm import tirx

from qcompile.ir.types import I32, I64, DType
from qcompile.lowering.codegen.memory import BufferWords, Memory, Variable, Words
from qcompile.lowering.codegen.values import (
    Index,
    Value,
    ValueBuilder,
    immediate,
    local_buffer,
    tir_type,
)


class Code(ValueBuilder):
    # The device's names for elementary functions of float32, where those of the CPU do not suit it.
    own_functions: Mapping[str, str] = MappingProxyType({})

    def __init__(self) -> None:
        super().__init__()
        self.top = self.block
        self._parameters: list[Any] = []

    @abstractmethod
    def memory_at(self, address: Value) -> Memory: ...

    @abstractmethod
    def words_at(self, address: Value) -> Words: ...

    def integer_parameter(self) -> Value:
        self._parameters.append(tirx.Var("n", "int64"))
        return Value(self, self._parameters[-1], I64)

    def stack_words(self, count: int, dtype: DType = I64) -> BufferWords:
        buffer = local_buffer(count, tir_type(dtype, 1))
        self.add(tirx.AllocBuffer(buffer))
        return BufferWords(self, buffer, dtype)

    def opaque(self, count: Index) -> Index:
        """For the count of a loop that must not be unrolled."""
        return count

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
                counter, immediate(0), self.value(count).expr, tirx.ForKind.SERIAL, _sequence(body)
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

    @contextmanager
    def while_(self, going: Variable) -> Iterator[None]:
        """Repeats the block for as long as the boolean variable is true."""
        with self.writing_to([]) as body:
            yield
        self.add(tirx.While(going.is_set(), _sequence(body)))

    def leave(self) -> None:
        self.add(tirx.Return(immediate(0, I32)))

    def function(self, *, returns: bool = True) -> Any:
        if not returns:
            return tirx.PrimFunc(self._parameters, _sequence([*self._declarations, *self.top]))
        body = _sequence([*self._declarations, *self.top, tirx.Return(immediate(0, I32))])
        return tirx.PrimFunc(self._parameters, body, tir_type(I32, 1))


def _sequence(statements: list[Any]) -> Any:
    if len(statements) < 2:
        return statements[0] if statements else tirx.Evaluate(immediate(0, I32))
    return tirx.SeqStmt(statements)
