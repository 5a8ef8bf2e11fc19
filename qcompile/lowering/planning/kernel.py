"""A kernel once it is lowered: its launches, and what they take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim


@dataclass(frozen=True)
class CheckNumber:
    """The number under which the failure of this index check is reported."""

    check: Node


@dataclass(frozen=True)
class CallFrame:
    """The address of the call's frame, where failures are reported."""


@dataclass(frozen=True)
class ThreadScratch:
    """The address of the first thread's scratch memory, or the distance to the next thread's."""

    part: Literal["address", "stride"]


# A node stands for the address of its memory.
Argument = Node | Dim | CheckNumber | CallFrame | ThreadScratch


@dataclass(frozen=True, eq=False)
class Routine:
    """A function of integers that kernels call by name. A program has one copy of it."""

    name: str
    function: Any
    processor: Any = None  # to generate it for, in place of the target's


@dataclass(frozen=True)
class Launch:
    """The function runs once for each piece, in any order: on any thread, or as a GPU's blocks."""

    function: Any  # TIR, or the bytes of its object file if an earlier build made it
    arguments: tuple[Argument, ...]
    pieces: Dim
    work: Dim  # nothing is launched where this is zero
    scratch_bytes: int = 0  # for each thread
    routines: tuple[Routine, ...] = ()  # that the function calls


@dataclass(eq=False)
class LoweredKernel:
    """Its launches run in order."""

    node: Node  # the last of `fused`
    results: Sequence[Node]  # what it writes: the node, or each of the node's results
    fused: list[Node]
    launches: list[Launch] = field(default_factory=list)
    schedules: list[str] = field(default_factory=list)
    checks: list[Node] = field(default_factory=list)
