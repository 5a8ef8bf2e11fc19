"""How large the data may be, for a run of byte products to add up in 16 bits.

A 16-bit lane sums two terms of each step. By Cauchy and Schwarz, its sum over a run of steps is at
most the root of two energies multiplied: the sum of the squares of its weights, and that of its
data. The weights' energies are known, so each run has a limit on the data's.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from qcompile.ir.types import I32, U8, U16, Array

UNIT_STEPS, UNIT_BYTES = 4, 16  # the shortest run, and its data in one row
LEVELS = 3  # a run at level n has 2^n units
CHUNK, SPAN = 32, 128  # the data in one vector, and the data whose units' energies fill one
WEIGHT_OFFSET = 128  # makes the weights unsigned
LARGEST_PAIR = 128  # two codes whose sum is within this cannot saturate a step
_LARGEST_SUM = 32767
_MOST_ENERGY = 0xFFFE  # a measured energy saturates just above this


class Arranged(NamedTuple):
    weights: Array  # [panel, word, byte], unsigned and padded to whole units
    totals: Array  # [panel, column]: the sum of the weights
    limits: Array  # [span, level, unit, lane]: for the run that holds the unit
    bound: Array  # codes of at most this size are within the limit of every unit


def pitch_of(words: int) -> int:
    """The bytes of a staged row. Rows may share a span."""
    terms = words * UNIT_BYTES // UNIT_STEPS
    return terms + -terms % CHUNK


def _limits(energies: Array) -> Array:
    """From [unit, column, lane], to [span, level, unit, lane] for as many rows as fill spans."""
    units, levels = len(energies), []
    for level in range(LEVELS):
        if units % (1 << level):  # rows are never cut into such runs
            levels.append(np.zeros((units, 2), int))
            continue
        energies = energies[::2] + energies[1::2] if level else energies
        most = np.maximum(energies.max(1), 1)
        levels.append(np.minimum(_LARGEST_SUM**2 // most, _MOST_ENERGY).repeat(1 << level, 0))
    rows = np.tile(np.stack(levels), (1, SPAN // math.gcd(units * UNIT_BYTES, SPAN), 1))
    spans = rows.reshape(LEVELS, -1, SPAN // UNIT_BYTES, 2).swapaxes(0, 1)
    return np.ascontiguousarray(spans, U16)


def arrange(panels: Array) -> Arranged:
    """`panels` is int8, [panel, word, byte]: in each word, four weights for each column."""
    count, words, width = panels.shape
    weights = np.pad(panels, ((0, 0), (0, -words % UNIT_STEPS), (0, 0)))
    steps = weights.reshape(count, -1, UNIT_STEPS, width)
    squares = np.square(steps, dtype=np.int16).sum(2, I32).swapaxes(0, 1)
    energies = np.zeros((pitch_of(words) // UNIT_BYTES, count, width // 2), I32)
    np.add(squares[..., ::2], squares[..., 1::2], out=energies[: len(squares)])
    limits = _limits(energies.reshape(len(energies), -1, 2))
    bound = min(int(np.sqrt(limits[:, 0].min() / (2 * UNIT_STEPS))), LARGEST_PAIR // 2)
    return Arranged(
        weights.view(U8) ^ np.uint8(WEIGHT_OFFSET),
        weights.sum(1, I32).reshape(count, -1, 4).sum(2, I32),
        limits,
        np.array([bound], U8),
    )
