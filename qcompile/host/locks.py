"""A lock that a forked child does not inherit from threads that it lacks."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())
