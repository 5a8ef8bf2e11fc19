"""The interface between the lowering that all targets share and a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.lowering.codegen.emitter import Emitter
from qcompile.lowering.codegen.llvm import LlvmCode
from qcompile.lowering.codegen.memory import BufferWords
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.loops.expand import Expander
from qcompile.lowering.loops.nests import Nest
from qcompile.lowering.planning.kernel import Launch, LoweredKernel
from qcompile.runtime import frame
from qcompile.targets import Target, compiler_for


class Linker(ABC):
    def __init__(self) -> None:
        self.kernels: list[Launch] = []

    def add(self, kernel: Launch) -> None:
        self.kernels.append(kernel)

    @abstractmethod
    def link(self, entries: Mapping[str, Any]) -> bytes:
        """The shared library. The host's entry functions launch the kernels by number."""

    def built(self, number: int, launch: Launch) -> Launch | None:
        """After `link`: the launch with object files for its functions, if each has its own."""
        return None


class Backend(ABC):
    # For each `Op.lowering` that the back end supports, the function that writes such a kernel.
    lowerings: Mapping[str, Lowering]
    weight_table_slot = frame.WEIGHTS  # of the call table: where the host reads the weights' table

    def __init__(self, target: Target) -> None:
        self.target, self.compiler = target, compiler_for(target)

    @abstractmethod
    def prepare(self, graph: Graph) -> tuple[Graph, set[Node]]:
        """Restates each contraction by its route. Also gives the nodes that must be stored."""

    @abstractmethod
    def emitter(self) -> Emitter:
        """For a new kernel function."""

    @abstractmethod
    def pieces(self, steps: Dim) -> Dim:
        """Into how many pieces to cut a loop of cheap scalar steps."""

    @abstractmethod
    def write_nest(self, builder: KernelBuilder, whole: Nest, *, accumulate: bool = False) -> None:
        """Schedules the nest, as one launch that writes the kernel's result."""

    @abstractmethod
    def failure_address(self, call: BufferWords, call_address: Value) -> Value:
        """In the host's code: where kernels report a bad index."""

    @abstractmethod
    def read_word(self, code: LlvmCode, call: BufferWords, address: Value) -> Value:
        """In the host's code: an int64 that a kernel wrote."""

    @abstractmethod
    def linker(self) -> AbstractContextManager[Linker]:
        """For one program."""

    @abstractmethod
    def listing(self, number: int, kernel: Launch) -> tuple[str, str]:
        """A file suffix, and the kernel as assembly or source."""


@dataclass(frozen=True)
class KernelBuilder:
    """What a lowering works with, while it writes one kernel."""

    backend: Backend
    kernel: LoweredKernel
    expander: Expander
    typical: Substitution
    result: Node  # the kernel's node, or what lies within its margins

    def add(self, launch: Launch, *schedules: str) -> None:
        self.kernel.launches.append(launch)
        self.kernel.schedules += schedules


# Takes the node that anchors the kernel.
Lowering = Callable[[KernelBuilder, Node], None]
