"""Times a compiled model, and each of its kernels."""

from __future__ import annotations

import copy
import statistics
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qcompile.runtime.model import CompiledModel

_FEWEST_CALLS, _MOST_CALLS = 3, 10_000


@dataclass(frozen=True)
class Timing:
    """Medians, in seconds. `kernels` is in the order of the report."""

    call: float
    kernels: list[float]
    calls: int


def time_model(model: CompiledModel, inputs: Sequence[Any], seconds: float) -> Timing:
    """The model's own state and the caller's inputs stay as they are."""
    count, inputs = len(model.report.kernels), copy.deepcopy(inputs)
    timers = array("q", [0] * (count + 1))
    executable, state = model.contents
    timed = CompiledModel(executable, copy.deepcopy(state), timers=timers)
    timed(*inputs)
    samples, deadline = list[list[int]](), time.perf_counter() + seconds
    while len(samples) < (_MOST_CALLS if time.perf_counter() < deadline else _FEWEST_CALLS):
        before, start = timers[:], time.perf_counter_ns()
        timed(*inputs)
        elapsed = time.perf_counter_ns() - start
        samples.append([elapsed, *(timers[at] - before[at] for at in range(count))])
    call, *kernels = (statistics.median(column) / 1e9 for column in zip(*samples, strict=True))
    return Timing(call, kernels, len(samples))
