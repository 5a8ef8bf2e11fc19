"""Judges the distance between two runs of many ops, over which small differences grow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from qcompile.ir import ops
from qcompile.ir.evaluate import Interceptor
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, BOOL, F16, F64, I64, Array, is_float
from qcompile.validation.compare import gaps, norm
from qcompile.validation.noise import nudges
from qcompile.validation.results import formulas, is_inexact

Arrays = Mapping[str, Array]
# A distance may be this many times what rounding explains; a gross one, hardly any more.
_MARGIN, _GROSS_MARGIN = 3, 1.25
GROSS_SHARE = 0.25
# Frameworks round in ways of their own, so these shares of the signal need no explaining.
SLIGHT_SHARE, COARSE_SHARE = 1e-3, 0.05
_SENTINEL = 1e4


@dataclass(frozen=True)
class Distance:
    """Of one tensor. Each is judged alone, since a large one would hide a small one."""

    name: str
    error: float
    signal: float
    counted: Array
    # Positions and masks may be far apart where the values are close, so each miss counts as one.
    is_choice: bool

    def exceeds(self, share: float) -> bool:
        return self.is_gross if self.is_choice and share else self.error > share * self.signal

    @property
    def is_gross(self) -> bool:
        return self.error > GROSS_SHARE * self.signal

    def is_explained_by(self, noise: Array) -> bool:
        explained = norm((np.minimum(noise, 1) if self.is_choice else noise)[self.counted])
        return self.error <= (_GROSS_MARGIN if self.is_gross else _MARGIN) * explained

    def __str__(self) -> str:
        if self.error == np.inf:
            return "with infinity or NaN in other places"
        if self.is_choice:
            return f"in {round(self.error**2):,} of {self.counted.size:,} elements"
        if not self.signal:
            return f"by {self.error:.3g}, where there is no signal"
        return f"by {100 * self.error / self.signal:.3g}% of the signal"


def distances(actual: Arrays, expected: Arrays) -> Iterator[Distance]:
    """Of the tensors that differ, but have one shape."""
    for name, ours in actual.items():
        if name not in expected or ours.shape != expected[name].shape:
            continue
        apart, real = gaps(ours, expected[name]), expected[name].astype(F64)
        if not apart.any():
            continue
        if ours.dtype in (I64, BOOL):
            misses, every = math.sqrt(np.count_nonzero(apart)), np.ones(ours.shape, BOOL)
            yield Distance(name, misses, math.sqrt(ours.size), every, is_choice=True)
            continue
        # The huge constant of a mask is no signal.
        sizes = np.abs(np.nan_to_num(real, posinf=0, neginf=0))
        counted = np.asarray((apart > 0) | (sizes <= _SENTINEL * (sizes + apart)[apart > 0].max()))
        signal = real[counted & np.isfinite(real)]
        if not is_float(ours.dtype) and signal.size > 1:  # nor is a zero point
            signal = signal - signal.mean()
        yield Distance(name, norm(apart), norm(signal), counted, is_choice=False)


def free_share(nodes: Sequence[Node], *, has_rounded_constants: bool) -> float:
    """The share of the signal by which a framework may differ on these nodes, unexplained."""
    is_half = any(x.dtype in (F16, BF16) for x in nodes)
    if not (has_rounded_constants or is_half or any(map(is_inexact, nodes)) or formulas(nodes)):
        return 0
    is_coarse = is_half or any(isinstance(x.op, ops.Quantize | ops.RoundInBlocks) for x in nodes)
    return COARSE_SHARE if is_coarse else SLIGHT_SHARE


def unexplained(
    found: Sequence[Distance],
    nodes: Sequence[Node],
    evaluate: Callable[[Interceptor | None], Arrays],
) -> list[Distance]:
    """Those that are more than rounding in the nodes explains. `evaluate` runs them in NumPy."""
    if not found:
        return []
    left, plain = list(found), evaluate(None)
    noise = {x.name: np.zeros(x.counted.shape) for x in left}
    for nudge in nudges(nodes):
        with suppress(IndexError, KeyError, ValueError):  # an index or a size moved
            moved = evaluate(nudge)
            for name in {x.name for x in left}:
                if moved[name].shape == noise[name].shape:
                    noise[name] = np.asarray(
                        np.maximum(noise[name], gaps(moved[name], plain[name]))
                    )
        if not (left := [x for x in left if not x.is_explained_by(noise[x.name])]):
            break
    return left
