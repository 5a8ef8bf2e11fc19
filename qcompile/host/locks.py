"""Locks that a forked child does not inherit from threads that it lacks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_Held = TypeVar("_Held")


class PerProcess(Generic[_Held]):
    """Call it for this process's own object."""

    def __init__(self, make: Callable[[], _Held]) -> None:
        self._make, self._held = make, dict[int, _Held]()

    def __call__(self) -> _Held:
        return self._held.get(pid := os.getpid()) or self._held.setdefault(pid, self._make())


class ProcessLock(PerProcess["threading.RLock"]):
    def __init__(self) -> None:
        super().__init__(threading.RLock)
