"""Finds 16-bit integer arithmetic that reproduces a table of 256 codes exactly."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from qcompile.ir.types import U8, Array

_CODES = np.arange(256)
_MULTIPLIERS_TRIED = 9


@dataclass(frozen=True)
class Line:
    """`clamp((((code * 256 + fraction) * multiplier >> 16) + offset) >> shift, low, high)`."""

    fraction: int
    multiplier: int
    offset: int
    shift: int
    low: int
    high: int

    def unclamped(self) -> Array:
        """As the kernel computes it: the sum saturates at 16 bits, and the result at 8."""
        products = (_CODES * 256 + self.fraction) * self.multiplier >> 16
        return np.minimum(np.clip(products + self.offset, 0, 0xFFFF) >> self.shift, 255)


@lru_cache(maxsize=256)
def find_line(table: bytes) -> Line | None:
    """For a table from unsigned to unsigned codes. A result has been proved on all 256."""
    values = np.frombuffer(table, U8).astype(np.int64)
    low, high = int(values[0]), int(values[-1])
    if low >= high or (np.diff(values) < 0).any():
        return None
    # A real line must reach `floors` and stay under `ceilings`, except where the table clamps.
    floors = np.where(values > low, values, -np.inf)
    ceilings = np.where(values < high, values + 1, np.inf)
    later, earlier = np.tril_indices(256, -1)
    least = max(float(((floors[later] - ceilings[earlier]) / (later - earlier)).max()), 0)
    most = min(float(((ceilings[later] - floors[earlier]) / (later - earlier)).min()), least + 1)
    slope = (least + most) / 2
    if not least < most or slope >= 127:
        return None
    shift = min(8, int(np.floor(np.log2(255.99 / slope))))
    centre = round(slope * 2 ** (8 + shift))
    for distance in sorted(range(-(_MULTIPLIERS_TRIED // 2), _MULTIPLIERS_TRIED // 2 + 1), key=abs):
        multiplier = min(max(centre + distance, 1), 0xFFFF)
        products = (_CODES * 256 + _CODES[:, None]) * multiplier >> 16  # a row for each fraction
        offsets = (floors * 2**shift - products).max(axis=1)
        for fraction in np.flatnonzero(offsets < (ceilings * 2**shift - products).min(axis=1))[:1]:
            line = Line(int(fraction), multiplier, int(offsets[fraction]), shift, low, high)
            if (
                abs(line.offset) <= 0xFFFF
                and (np.clip(line.unclamped(), low, high) == values).all()
            ):
                return line
    return None
