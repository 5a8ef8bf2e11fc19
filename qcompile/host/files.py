"""Where files go, how large they may be, and files that live in memory."""

from __future__ import annotations

import ctypes
import math
import os
import resource
from pathlib import Path
from typing import BinaryIO

DESCRIPTORS = "/proc/self/fd"
_CLOSE_ON_EXEC = 1


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def largest_file() -> float:
    """In bytes, as `ulimit -f` sets it."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return math.inf if limit < 0 else limit


def memory_file() -> BinaryIO:
    """Some builds of Python lack `os.memfd_create`, even where the C library has it."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if (
        create is None
        or not os.path.isdir(DESCRIPTORS)
        or (descriptor := create(b"qcompile", _CLOSE_ON_EXEC)) < 0
    ):
        raise OSError("cannot make a file in memory")
    return open(descriptor, "r+b")


def path_of(file: BinaryIO) -> str:
    """For code that opens files only by name."""
    return f"{DESCRIPTORS}/{file.fileno()}"
