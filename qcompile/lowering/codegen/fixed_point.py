"""Finds 16-bit integer arithmetic that reproduces tables of 256 codes exactly."""

from __future__ import annotations

from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qcompile.ir.types import I64, U8, Array

_CODES = np.arange(256)
_STEEPEST, _HALVINGS = 127, 24
_NEARBY = (0, -1, 1, -2, 2, -3, 3, -4, 4)  # multipliers, around that of the best slope
_Number = TypeVar("_Number", covariant=True)


class Line(NamedTuple, Generic[_Number]):
    """`(((code * 256 + fraction) * multiplier >> 16) + raised - lowered) >> shift`.

    The sum saturates at 16 bits, and the result at 8.
    """

    fraction: _Number
    multiplier: _Number
    raised: _Number
    lowered: _Number
    shift: _Number


def results_of(line: Line[int] | Line[Array]) -> Array:
    """For each code, along the last axis."""
    fraction, multiplier, raised, lowered, shift = (np.asarray(x)[..., None] for x in line)
    products = (_CODES * 256 + fraction) * multiplier >> 16
    return np.minimum(np.clip(products + raised - lowered, 0, 0xFFFF) >> shift, 255)


def _best_slopes(floors: Array, ceilings: Array) -> Array:
    """The room between the limits is concave in the slope, so halving finds the most."""
    slopes, step = np.full((len(floors), 1), _STEEPEST / 2), _STEEPEST / 4
    for _ in range(_HALVINGS):
        line = slopes * _CODES
        lowest, highest = (floors - line).argmax(1), (ceilings - line).argmin(1)
        slopes, step = slopes + np.sign(lowest - highest)[:, None] * step, step / 2
    return slopes


def find_lines(tables: Array, low: int, high: int) -> Line[Array]:
    """For [table, code], from unsigned to unsigned codes, and results clamped to these limits.

    Each line has been proved on all 256 codes. Where there is none, the multiplier is zero.
    """
    values, found = tables.astype(I64), np.zeros((len(Line._fields), len(tables)), I64)
    # A real line must reach `floors` and stay under `ceilings`, except where the table clamps.
    floors = np.where(values > low, values, -(2.0**20))
    ceilings = np.where(values < high, values + 1, 2.0**20)
    slopes, left = _best_slopes(floors, ceilings), np.arange(len(tables))
    shifts = np.minimum(np.log2(255.99 / slopes), 8).astype(I64)
    for distance in _NEARBY:
        shift = shifts[left]
        multiplier = np.clip(np.rint(slopes[left] * (256 << shift)) + distance, 1, 0xFFFF)
        least = (floors[left] * (1 << 16 + shift) - multiplier * _CODES * 256).max(1)[:, None]
        # The fraction that, with a whole offset, comes closest above the least intercept.
        fraction = ((multiplier * _CODES - least) % 65536).argmin(1)[:, None]
        offset = np.ceil((least - multiplier * fraction) / 65536)
        raised, lowered = (np.clip(x, 0, 0xFFFF) for x in (offset, -offset))
        tried = np.stack([fraction, multiplier, raised, lowered, shift])[..., 0].astype(I64)
        is_exact = (np.clip(results_of(Line(*tried)), low, high) == values[left]).all(1)
        found[:, left[is_exact]], left = tried[:, is_exact], left[~is_exact]
        if not left.size:
            break
    return Line(*found)


@lru_cache(maxsize=256)
def find_line(table: bytes) -> Line[int] | None:
    """Its results are clamped to the table's first and last."""
    values = np.frombuffer(table, U8)
    line = Line(*(int(x[0]) for x in find_lines(values[None], table[0], table[-1])))
    return line if line.multiplier and table[0] < table[-1] else None
