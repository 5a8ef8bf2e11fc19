"""Memory that comes straight from the system."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from typing import BinaryIO


def mapped(file: BinaryIO) -> memoryview:
    """Its pages are shared between processes, and the file must never be written to."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    return memoryview(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))


def untouched_zeros(size: int) -> memoryview:
    """They take memory only once they are written, and a fork does not share them."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def return_freed_memory() -> None:
    with suppress(AttributeError):  # only glibc has it, or needs it
        ctypes.CDLL(None).malloc_trim(0)
