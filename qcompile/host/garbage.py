"""Spares a build most of Python's searches for cycles of garbage.

A build makes millions of objects that live until it ends, and each full search visits all of
PyTorch's too. That took a seventh of the time. Young garbage is still found.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 50_000, 20, 1_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """The block that changed the setting restores it, unless the program has changed it since."""
    before = gc.get_threshold()
    if changes := 0 < before[0] < _SELDOM[0]:
        gc.set_threshold(*_SELDOM)
    try:
        yield
    finally:
        if changes and gc.get_threshold()[0] == _SELDOM[0]:
            gc.set_threshold(*before)
