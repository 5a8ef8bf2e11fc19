"""One native function under construction, and the launch that will call it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import U8
from qcompile.lowering.tir import Code, Index, Memory, Value, Words
from qcompile.runtime import frame
from qcompile.targets import Target


@dataclass(frozen=True)
class CheckNumber:
    """The number under which the failure of this index check is reported."""

    check: Node


@dataclass(frozen=True)
class CallFrame:
    """The address of the call's frame, where failures are reported."""


# A node stands for the address of its memory.
Argument = Node | Dim | CheckNumber | CallFrame


@dataclass(frozen=True)
class Launch:
    """`function(arguments, piece, pieces)` runs once for each piece, in any order, on any
    thread.
    """

    function: Any
    arguments: tuple[Argument, ...]
    pieces: Dim
    work: Dim  # nothing is launched where this is zero


class Routine:
    """Everything that differs between equal layers is an argument, so they share their code."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._begin()
        self._arguments: dict[Argument, Value] = {}
        self._memories: dict[Node, Memory] = {}
        self._call: Words | None = None
        self._constants: dict[bytes, Node] = {}

    def _begin(self) -> None:
        self.code = Code()
        self._table = self.code.words_at(self.code.integer_parameter())
        self.piece = self.code.integer_parameter()
        self.pieces = self.code.integer_parameter()

    def _next_argument(self) -> Value:
        return self._table.load(len(self._arguments))

    def argument(self, argument: Argument) -> Value:
        if argument not in self._arguments:
            with self.code.writing_to(self.code.top):
                self._arguments[argument] = self._next_argument()
        return self._arguments[argument]

    def memory(self, buffer: Node) -> Memory:
        if buffer not in self._memories:
            with self.code.writing_to(self.code.top):
                self._memories[buffer] = self.code.memory_at(self.argument(buffer))
        return self._memories[buffer]

    def constant(self, data: bytes) -> Node:
        if data not in self._constants:
            self._constants[data] = build.constant(np.frombuffer(data, U8))
        return self._constants[data]

    def report_bad_index(self, check: Node, index: Value, size: Index) -> None:
        if self._call is None:
            with self.code.writing_to(self.code.top):
                self._call = self.code.words_at(self.argument(CallFrame()))
        self._call.store(frame.STATUS, self.argument(CheckNumber(check)))
        self._call.store(frame.BAD_INDEX, index)
        self._call.store(frame.BAD_AXIS_SIZE, size)

    def launch(self, pieces: Dim, work: Dim) -> Launch:
        return Launch(self.code.function(), tuple(self._arguments), pieces, work)
