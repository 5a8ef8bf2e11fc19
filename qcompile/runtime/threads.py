"""Finds the thread pool that kernels run on: PyTorch's own, so that two pools never compete."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


@cache
def _entry_points(library: str) -> tuple[int, int]:
    """LLVM's and Intel's OpenMP offer GNU's entry points too."""
    try:
        handle = ctypes.CDLL(library)
        found = handle.GOMP_parallel, handle.omp_get_thread_num
    except (OSError, AttributeError):
        return 0, 0
    parallel, thread_number = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in found)
    return parallel, thread_number


def entry_points() -> tuple[int, int]:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`."""
    torch = sys.modules.get("torch")
    return (0, 0) if torch is None else _entry_points(torch._C.__file__)


def count() -> int:
    torch = sys.modules.get("torch")
    # A forked child would wait for threads that it does not have.
    return 1 if _forked or torch is None else int(torch.get_num_threads())
