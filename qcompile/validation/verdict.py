"""What validation found."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from qcompile.errors import InputError
from qcompile.report import format_table, printable
from qcompile.validation.layers import Layer

_MOST_SHOWN = 12


@dataclass(frozen=True)
class Validation:
    """`ok` tells whether the accuracy contract holds. Printing it tells what differs, and where."""

    differences: tuple[str, ...]
    method: str
    notes: tuple[str, ...] = ()  # faults of the reference or the calibration, and overflows
    layers: tuple[Layer, ...] = ()
    _reproduce: Callable[[str | os.PathLike[str]], None] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __reduce__(self) -> tuple[object, ...]:
        return Validation, (self.differences, self.method, self.notes, self.layers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a zip file with the first op that diverges, its inputs and its right result."""
        if self._reproduce is None:
            raise InputError("no op diverged, so there is nothing to reproduce")
        self._reproduce(path)

    def __str__(self) -> str:
        lines = [f"{'ok' if self.ok else 'MISMATCH'}: {self.method}"]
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
