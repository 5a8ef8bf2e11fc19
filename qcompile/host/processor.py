"""What this machine's processor can do, and how much of it this process may use."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

from qcompile.errors import UnsupportedError
from qcompile.host.quotas import cpu_quotas

_ARCH_PRCTL, _REQUEST_PERMISSION, _MATRIX_STATE = 158, 0x1023, 18


def machine() -> str:
    return platform.machine()


def require_supported() -> None:
    if platform.system() != "Linux" or machine() not in ("x86_64", "aarch64"):
        raise UnsupportedError("qcompile runs on Linux, on x86-64 and 64-bit Arm")


@cache
def features() -> frozenset[str]:
    """As /proc/cpuinfo names them."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(next((x for x in lines if x.startswith(("flags", "Features"))), "").split())


@cache
def may_use_amx() -> bool:
    """Linux grants it to a process that asks, unless a signal stack is too small for it."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _MATRIX_STATE))
    return not ctypes.CDLL(None).syscall(*words)


def usable_cpus() -> int:
    """With each hardware thread counted."""
    return len(os.sched_getaffinity(0))


def usable_cores(
    process: Path = Path("/proc/self"), processors: Path = Path("/sys/devices/system/cpu")
) -> int:
    """Within the process's affinity and its quotas. `qcompile.h` counts in the same way."""
    cpus = os.sched_getaffinity(0)
    cores = len(cpus)
    with suppress(OSError):  # two threads of one core share its multipliers
        lists = (processors / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
        cores = len(set(map(Path.read_text, lists)))
    return min([cores, *map(math.ceil, cpu_quotas(process))])
