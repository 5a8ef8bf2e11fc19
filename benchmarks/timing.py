"""Timing on a shared machine, where only figures taken side by side can be compared."""

import argparse
import os
import random
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise

import torch

Call = Callable[[], object]
# Worker threads spin for a while after their last job, and would slow the next contender.
_COOL_DOWN = 0.1


def side_by_side(
    calls: Mapping[str, Call], rounds: int = 7, seconds: float = 0.1, fewest_stamps: int = 5
) -> dict[str, float]:
    """Milliseconds per call: the median of each contender's rounds, run in shuffled order."""
    medians = defaultdict(list)
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            time.sleep(_COOL_DOWN)
            stamps = [time.perf_counter()]
            while len(stamps) < fewest_stamps or stamps[-1] - stamps[0] < seconds:
                calls[name]()
                stamps.append(time.perf_counter())
            medians[name].append(statistics.median(b - a for a, b in pairwise(stamps[1:])))
    return {name: 1e3 * statistics.median(medians[name]) for name in calls}


def print_row(cells: Sequence[object], *, header: bool = False) -> None:
    """One line of a Markdown table."""
    print(
        "|",
        " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in cells),
        "|",
        flush=True,
    )
    if header:
        print_row(["---"] * len(cells))


def chosen_rows(description: str | None, names: Collection[str]) -> list[str]:
    """Parses the command line, and sets up this process for timing."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", help=f"parts of any of these names: {', '.join(names)}")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    chosen = [name for name in names if any(part in name for part in arguments.rows or [""])]
    if not chosen:
        parser.error("no row has such a name")
    warnings.simplefilter("ignore")
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    os.environ["QCOMPILE_CACHE_DIR"] = ""
    return chosen
