"""The native function of one launch, while it is being written."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import U8
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Index, Value
from qcompile.lowering.planning.kernel import Argument, Launch


class KernelFunction(ABC):
    """Everything that differs between equal layers is an argument, so they share their code."""

    def __init__(self, code: Code, intrinsics: Intrinsics) -> None:
        self.code, self.intrinsics = code, intrinsics
        self._arguments: dict[Argument, Value] = {}
        self._memories: dict[Node, Memory] = {}
        self._constants: dict[bytes, Node] = {}

    @abstractmethod
    def launch(self, pieces: Dim, work: Dim) -> Launch:
        """Ends the function."""

    @abstractmethod
    def report_bad_index(self, check: Node, index: Value, size: Index) -> None:
        """Only the first report of a call counts, so that its three words tell of one error."""

    @abstractmethod
    def _next_argument(self) -> Value: ...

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
