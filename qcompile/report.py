"""What the compiler did to a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Chain:
    """A dequantize, move, quantize chain. `reason` says why it did not fold, if it did not."""

    ops: tuple[str, ...]
    location: str
    reason: str | None = None

    def __str__(self) -> str:
        return " -> ".join(self.ops)


@dataclass(frozen=True)
class Kernel:
    """A piece of generated code: the ops fused into it, and the schedule that runs them."""

    name: str
    schedule: str
    result: str
    place: str = ""  # the layer, or else the source line, of its main op
    operands: tuple[int, ...] = field(default=(), repr=False)  # the kernels whose results it reads
    sources: tuple[str, ...] = field(default=(), repr=False)  # the source ops that it computes

    def __str__(self) -> str:
        return f"{self.name}: {self.schedule}"


@dataclass(frozen=True)
class Report:
    """`arena_bytes` is the scratch memory of one call, at the sizes of the example inputs."""

    folded: list[Chain]
    unfolded: list[Chain]
    kernels: list[Kernel]
    arena_bytes: int
    diagnostics: tuple[str, ...] = ()  # observers and scales that look wrong

    def __str__(self) -> str:
        chains = [("folded", str(chain), chain.location) for chain in self.folded]
        chains += [(f"unfolded: {c.reason}", str(c), c.location) for c in self.unfolded]
        kernels = [(kernel.name, kernel.result, kernel.schedule) for kernel in self.kernels]
        tables = [
            format_table(("chain", "ops", "source"), chains),
            format_table(("kernel", "result", "schedule"), kernels),
            f"arena: {self.arena_bytes:,} bytes",
            "\n".join(printable(f"warning: {line}") for line in self.diagnostics),
        ]
        return "\n\n".join(filter(None, tables))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines)


def printable(text: str) -> str:
    """Names come from the user's model, and must not steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
