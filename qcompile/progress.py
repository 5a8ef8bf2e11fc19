"""A progress bar for long work. It shows only on a terminal."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_QUIET_SECONDS = 0.5


def with_progress(
    items: Iterable[Item], count: int, doing: str, unit: str = "kernel", fewest: int = 8
) -> Iterable[Item]:
    if count < fewest:
        return items
    return tqdm(
        items,
        f"qcompile: {doing}",
        count,
        leave=False,
        disable=None,
        delay=_QUIET_SECONDS,
        unit=unit,
    )
