"""Arranges constant weights so that AVX2's saturating byte multiply cannot saturate.

That instruction adds two products into 16 bits. Whatever the data, the sum fits if the positive
weights in it total at most 128, and the negative ones likewise. A step that breaks this rule is
split into two halves that keep it. Two steps that keep it even together are added in 16 bits and
widened once, which makes the exact kernel faster than the usual saturating one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir.types import I8, I32, U8, Array

_LIMIT = 128
_ROUNDS = 24


@dataclass(frozen=True)
class Paired:
    """Each panel of columns has its own list of steps: first the pairs, then the single ones."""

    weights: Array  # a row for each step
    words: Array  # for each step, which word of the data it multiplies
    panels: Array  # a row for each panel: its first step, its pairs and its single steps


def _loads(steps: Array) -> Array:
    """For each 16-bit lane of each step, the total of its positive and of its negative weights."""
    sides = (np.maximum(steps, 0).view(U8), np.abs(np.minimum(steps, 0)).view(U8))
    words = np.concatenate(sides, axis=1).view(np.uint16)
    return np.minimum((words & 0xFF) + (words >> 8), 255).astype(U8)


def _any_per_row(flags: Array) -> Array:
    columns = flags.view(np.uint64)
    while columns.shape[1] > 1:
        columns = columns[:, ::2] | columns[:, 1::2]
    return columns[:, 0] != 0


def arrange(panels: Array) -> Paired:
    """`panels` is int8, [panel, word, byte]: in each word, four weights for each column."""
    count, words, width = panels.shape
    flat = panels.reshape(-1, width)
    loads = _loads(flat)
    split = _any_per_row(loads > _LIMIT)
    source = np.repeat(np.arange(len(flat)), 1 + split)
    weights, loads = flat[source], loads[source]
    first_halves = (np.cumsum(1 + split) - 2)[split]
    halves = flat[split] >> 1
    for at, part in ((first_halves, halves), (first_halves + 1, flat[split] - halves)):
        weights[at], loads[at] = part, _loads(part)

    panel = source // words
    leader = np.arange(len(source))
    is_paired = np.zeros(len(source), bool)
    free = np.arange(len(source))
    for turn in range(_ROUNDS):
        # Among the steps still free, each meets another near neighbour in every round.
        places = np.arange(len(free))
        partners = places ^ (turn % 15 + 1)
        meets = (places < partners) & (partners < len(free))
        a, b = free[meets], free[partners[meets]]
        fits = (panel[a] == panel[b]) & ~_any_per_row(loads[a] > _LIMIT - loads[b])
        leader[b[fits]] = a[fits]
        is_paired[a[fits]] = is_paired[b[fits]] = True
        free = free[~is_paired[free]]

    order = np.lexsort((leader, ~is_paired, panel))
    paired, singles = (
        np.bincount(panel[which], minlength=count) for which in (is_paired, ~is_paired)
    )
    table = np.stack([np.cumsum(paired + singles) - paired - singles, paired // 2, singles], axis=1)
    return Paired(weights[order].view(I8), source[order] % words, table.astype(I32))
