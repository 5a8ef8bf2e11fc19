"""What validation asks of the source's own framework."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from qcompile.exporter.captured import Captured, SourceCall
from qcompile.ir.graph import Node
from qcompile.ir.types import Array
from qcompile.validation.outcome import Outcome


@dataclass(frozen=True)
class Whole:
    """The whole model's outcome."""

    name: str
    outcome: Outcome
    excuse: str = ""  # why it may be any distance from the right one


@dataclass(frozen=True)
class Answer:
    """The buffers of one op's results."""

    name: str
    buffers: list[Array]


class Reference(Protocol):
    name: str

    def ops(self, graph: Captured) -> tuple[Captured, Sequence[SourceCall]]:
        """The source's ops, and the capture that holds their translations."""

    def is_group(self, call: SourceCall) -> bool:
        """Whether it stands for many ops, between which small differences may grow."""

    def buffers(self, value: Any) -> list[Node]:
        """The nodes that hold an operand or a result."""

    def answers(self, call: SourceCall, operands: list[list[Array]]) -> Iterator[Answer]:
        """From each implementation that can be trusted on this op, the first choice first."""
