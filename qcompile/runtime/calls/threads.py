"""Chooses the pool that kernels run on. It is PyTorch's if possible, so that two never compete."""

from __future__ import annotations

import ctypes
import os
import sys
from array import array
from contextlib import suppress
from functools import cache

from qcompile.host.forks import call_in_children, was_forked
from qcompile.host.processor import usable_cores
from qcompile.torch_private import optional

_MOST_THREADS = 256
# The first model's library. Its pool serves every model, so it is never unloaded.
_keeper: list[ctypes.CDLL] = []


def _note_fork() -> None:
    _words.cache_clear()
    default_count.cache_clear()


call_in_children(_note_fork)


def adopt(library: ctypes.CDLL) -> bool:
    """Whether this library must stay loaded."""
    if not _keeper:
        _keeper.append(library)
    return _keeper[0] is library


def pool(count: int = 0) -> array[int]:
    """The words `PARALLEL`, `THREAD_NUMBER` and `THREADS`. A count of 0 takes the default."""
    torch = sys.modules.get("torch")
    # OpenMP restarts its threads when a team changes size, so another count gets our own pool.
    if torch is not None and count in (0, shared := torch.get_num_threads()):
        return _words(True, shared)
    return _words(False, min(count, _MOST_THREADS) or default_count())


@cache
def _words(has_torch: bool, count: int) -> array[int]:
    found = _keeper[0].qcompile_parallel, _keeper[0].qcompile_thread_number
    # In a forked child, OpenMP would wait for threads that it does not have.
    if has_torch and not was_forked() and (torch_library := optional("library_file")):
        with suppress(OSError, AttributeError):
            handle = ctypes.CDLL(torch_library)
            found = handle.GOMP_parallel, handle.omp_get_thread_num  # LLVM's and Intel's have these
    return array("q", [*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in found), count])


@cache
def default_count() -> int:
    with suppress(ValueError):
        return min(max(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]), 1), _MOST_THREADS)
    return min(usable_cores(), _MOST_THREADS)
