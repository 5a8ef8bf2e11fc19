"""Tells whether the process was forked, and keeps a fork from copying a build that is half done.

A build holds locks that a child could never take: those of imports, of LLVM and of Python's own
library. While it traces, the model and PyTorch are changed too. So a fork waits for it.
"""

from __future__ import annotations

# These two lock themselves for a fork, and a build needs their locks. Later handlers run first.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A build in a process that stays idle for this long waits for something, perhaps for the fork.
_STALL_SECONDS, _IDLE_SHARE = 5.0, 0.01
_importing_process, _FORKED_WITHOUT_EXEC = os.getpid(), 0x40


def was_forked() -> bool:
    """Asks the kernel, since the fork may have come before qcompile was imported."""
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return os.getpid() != _importing_process or bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return os.getpid() != _importing_process


def call_in_children(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


class _Gate:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.builders = Counter[int]()  # how many builds each thread is within
        self.forkers: set[int] = set()


_gate = _Gate()
_locks: weakref.WeakSet[BuildLock] = weakref.WeakSet()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Other threads fork before or after the block. Any number of such blocks may run at once."""
    me = threading.get_ident()
    with _gate.changed:
        _gate.changed.wait_for(lambda: me in _gate.builders or not _gate.forkers)
        _gate.builders[me] += 1
    try:
        yield
    finally:
        with _gate.changed:
            _gate.builders -= Counter([me])
            _gate.changed.notify_all()


class BuildLock:
    """Admits one thread at a time. No child inherits it from a thread that the child lacks."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        with delaying_forks(), self._lock:
            yield

    def renew(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _before_fork() -> None:
    me = threading.get_ident()
    with _gate.changed:
        _gate.forkers.add(me)
        while True:
            used = time.process_time()
            if _gate.changed.wait_for(lambda: _gate.builders.keys() <= {me}, _STALL_SECONDS):
                return
            if time.process_time() - used < _IDLE_SHARE * _STALL_SECONDS:
                return


def _in_parent() -> None:
    with _gate.changed:
        _gate.forkers.discard(threading.get_ident())
        _gate.changed.notify_all()


def _in_child() -> None:
    global _gate
    me, inherited, _gate = threading.get_ident(), _gate, _Gate()
    _gate.builders += Counter({me: inherited.builders[me]})
    for lock in _locks:
        lock.renew()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
