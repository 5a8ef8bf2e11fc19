"""Arranges constant weights for data that is clipped to seven bits.

AVX2's byte multiply gives 16-bit sums. Against data of at most 128, these hold a group of steps as
long as the positive weights of each lane total at most 255, and the negative ones likewise. Where
a group breaks that rule, weights move out of it into extra steps, which are safe for any data.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qcompile.ir.types import I8, I16, I32, Array
from qcompile.lowering.cpu.isa.record import BytePairs

_GROUP_LIMIT, _EXTRA_LIMIT = 255, 128
_GROUPS = (8, 6, 4, 3, 2, 1)


class Arranged(NamedTuple):
    weights: Array  # [panel, word, byte], padded to whole groups
    totals: Array  # [panel, column]: the sum of those weights
    extras: Array  # a row of weights for each extra step
    extra_words: Array  # which word of the data each multiplies
    first_extras: Array  # for each panel, and one past the last


def best_group(panels: Array, pairs: BytePairs) -> int:
    def cost(group: int) -> float:
        arranged = arrange(panels, group)
        steps = arranged.weights.shape[0] * arranged.weights.shape[1]
        return (
            steps * (pairs.step_cost + pairs.group_cost / group)
            + len(arranged.extras) * pairs.extra_cost
        )

    return min(_GROUPS, key=cost)


def _loads(steps: Array) -> Array:
    """For each 16-bit lane of each step, the total of its positive and of its negative weights."""
    wide = steps.astype(I16)
    sides = np.concatenate([np.maximum(wide, 0), np.maximum(-wide, 0)], axis=-1)
    return sides[..., ::2] + sides[..., 1::2]


def _movable(steps: Array) -> Array:
    """As much of each step as is safe for any data: of two large weights, only the larger."""
    pairs = steps.reshape(*steps.shape[:-1], -1, 2).astype(I16)
    first, second = pairs[..., 0], pairs[..., 1]
    is_unsafe = np.abs(first + second) > _EXTRA_LIMIT
    is_first_larger = np.abs(first) >= np.abs(second)
    dropped = np.stack([is_unsafe & ~is_first_larger, is_unsafe & is_first_larger], axis=-1)
    return np.where(dropped.reshape(steps.shape), 0, steps).astype(I8)


def arrange(panels: Array, group: int) -> Arranged:
    """`panels` is int8, [panel, word, byte]: in each word, four weights for each column."""
    count, words, width = panels.shape
    weights = np.pad(panels, ((0, 0), (0, -words % group), (0, 0)))
    groups = weights.reshape(-1, group, width)
    extras, places = [np.zeros((0, width), I8)], [np.zeros(0, int)]
    unsafe = np.arange(len(groups) if group > 1 else 0)  # one step alone always fits
    while unsafe.size:
        loads = _loads(groups[unsafe]).sum(1, I16)
        is_over = (loads > _GROUP_LIMIT).any(1)
        unsafe, loads = unsafe[is_over], loads[is_over]
        if unsafe.size:
            movable = _movable(groups[unsafe])
            step = np.maximum(loads[:, None] - _loads(movable) - _GROUP_LIMIT, 0).sum(2).argmin(1)
            extras.append(movable[np.arange(len(unsafe)), step])
            places.append(unsafe * group + step)
            groups[unsafe, step] -= extras[-1]
    order = np.argsort(np.concatenate(places), kind="stable")
    panel, word = np.divmod(np.concatenate(places)[order], weights.shape[1])
    return Arranged(
        weights,
        weights.sum(1, I32).reshape(count, -1, 4).sum(2, I32),
        np.concatenate(extras)[order],
        word.astype(I32),
        np.searchsorted(panel, np.arange(count + 1)).astype(I32),
    )
