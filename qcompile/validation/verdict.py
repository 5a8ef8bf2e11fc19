"""What validation found."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from qcompile.errors import InputError
from qcompile.report import format_table, printable
from qcompile.validation.probing.layers import Layer

NOTHING_COMPARED = "nothing was compared"
_MOST_SHOWN = 12


@dataclass
class Findings:
    """A `Validation` in the making."""

    differences: list[str] = field(default_factory=list)
    method: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Validation:
    """`ok` tells whether the accuracy contract holds. Printing it tells what differs, and where."""

    differences: tuple[str, ...]
    method: str
    notes: tuple[str, ...] = ()  # faults of the reference or the calibration, and overflows
    layers: tuple[Layer, ...] = ()
    warning: str = ""  # the gravest note, in a few words
    _reproduce: Callable[[str | os.PathLike[str]], None] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def has_reproducer(self) -> bool:
        return self._reproduce is not None

    @property
    def headline(self) -> str:
        is_unchecked = not self.ok and all(x.startswith(NOTHING_COMPARED) for x in self.differences)
        verdict = "ok" if self.ok else "UNCHECKED" if is_unchecked else "MISMATCH"
        warning = f", {'but' if self.ok else 'and'} {self.warning}" * bool(self.warning)
        count = len(self.notes)
        return verdict + warning + f" ({count} note{'s' * (count > 1)})" * bool(count)

    def __bool__(self) -> bool:
        return self.ok

    def __reduce__(self) -> tuple[object, ...]:
        return Validation, (self.differences, self.method, self.notes, self.layers, self.warning)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a zip file with the first op that diverges, its inputs and its right result."""
        if self._reproduce is None:
            raise InputError("no op diverged, so there is nothing to reproduce")
        self._reproduce(path)

    def __str__(self) -> str:
        lines = [f"{self.headline}: {self.method}"]
        for prefix, entries in (("", self.differences), ("note: ", self.notes)):
            lines += [f"  {prefix}{entry}" for entry in entries[:_MOST_SHOWN]]
            lines += [f"  ... and {len(entries) - _MOST_SHOWN} more"] * (len(entries) > _MOST_SHOWN)
        rows = [
            (
                x.module or x.location,
                x.op,
                f"{x.snr:.1f}",
                _shown(x.float_snr, ".1f"),
                _shown(x.clipped, ".2%"),
            )
            for x in self.layers
        ]
        table = format_table(("layer", "op", "dB", "dB to float", "clipped"), rows)
        return "\n\n".join(filter(None, ["\n".join(map(printable, lines)), table]))


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
