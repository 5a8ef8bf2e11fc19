"""Launches that follow one another, as a list that `launch_list.h` reads.

As code, a large model's launches would take LLVM longer than all its kernels do.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from tvm.ir import StringImm

from qcompile.ir.types import U8
from qcompile.lowering.codegen.llvm import LlvmCode
from qcompile.lowering.codegen.memory import BufferWords
from qcompile.lowering.codegen.values import Value

_TABLE_BITS, _MOST_ITEM = 3, 2**28 - 1


class Table(IntEnum):
    CALL = 1
    SIZES = 2
    WEIGHTS = 3
    COMPUTED = 4


class Slot(NamedTuple):
    table: Table
    number: int


Term = int | Slot | Value
Sum = tuple[Term, Term]


class _Text(NamedTuple):
    expr: StringImm


class LaunchList:
    def __init__(self, code: LlvmCode, call: BufferWords, arguments: BufferWords) -> None:
        """`arguments` has room for those of any launch."""
        self._code, self._call, self._arguments = code, call, arguments
        self._items, self._count = list[int](), 0
        self._computed: dict[int | Value, int] = {}

    def add(
        self, number: int, timer: int, pieces: Term, arguments: Sequence[Sum], *, may_fail: bool
    ) -> None:
        self._items += number, timer, may_fail, self._item(pieces), len(arguments)
        self._items += (self._item(term) for pair in arguments for term in pair)
        self._count += 1

    def _item(self, term: Term) -> int:
        if isinstance(term, int) and 0 <= term <= _MOST_ITEM >> _TABLE_BITS:
            return term << _TABLE_BITS
        if not isinstance(term, Slot):
            term = Slot(Table.COMPUTED, self._computed.setdefault(term, len(self._computed)))
        return term.number << _TABLE_BITS | term.table

    def flush(self) -> None:
        """Emits the launches so far. Call it before any code that branches or reads their work."""
        if not self._count:
            return
        code, items = self._code, np.array([self._count, *self._items])
        assert items.max() <= _MOST_ITEM
        computed = code.stack_words(max(len(self._computed), 1))
        for value, slot in self._computed.items():
            computed.store(slot, value)
        text = (items[:, None] >> np.arange(0, 28, 7) & 127).astype(U8).tobytes().decode()
        operands = self._call, _Text(StringImm(text)), computed, self._arguments
        with code.when(code.extern("qcompile_launch_list", *operands) > 0):
            code.leave()
        self._items, self._count, self._computed = [], 0, {}
