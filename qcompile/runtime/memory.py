"""Aligned blocks of memory, and the reuse of scratch blocks between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from qcompile.errors import Error

Array = np.ndarray[Any, Any]
_ALIGNMENT = 64
_MOST_WASTE, _ALWAYS_KEPT_BYTES = 4, 32 << 20


def out_of_memory(size: int) -> Error:
    return Error(f"out of memory: the system refused a block of {size:,} bytes")


def aligned_bytes(size: int) -> Array:
    try:
        block = np.empty(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise out_of_memory(size) from None
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def is_worth_keeping(have: int, need: int) -> bool:
    """Whether a block serves a call. One that a far larger call left behind is given up."""
    return need <= have <= max(_MOST_WASTE * need, _ALWAYS_KEPT_BYTES)


class Scratch:
    def __init__(self, size: int) -> None:
        self.block = aligned_bytes(size)
        self.address: int = self.block.ctypes.data


class ScratchPool:
    """Each concurrent call takes a block of its own. Fresh pages would cost a fault each."""

    def __init__(self) -> None:
        self._free: list[Scratch] = []

    def take(self, size: int) -> Scratch:
        try:
            scratch = self._free.pop()  # atomic, so no lock can be held across a fork
        except IndexError:
            return Scratch(size)
        return scratch if is_worth_keeping(scratch.block.size, size) else Scratch(size)

    def give_back(self, scratch: Scratch) -> None:
        self._free.append(scratch)
