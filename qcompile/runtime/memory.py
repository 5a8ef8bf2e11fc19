"""Aligned blocks of memory, and the reuse of scratch blocks between calls."""

from __future__ import annotations

from ctypes import c_size_t
from typing import Any

import numpy as np

from qcompile.errors import Error

Array = np.ndarray[Any, Any]
_ALIGNMENT = 64
_MOST_WASTE, _ALWAYS_KEPT_BYTES = 4, 32 << 20
_BYTE = np.dtype(np.uint8)
_word_at, _OBJECT_HEADER = c_size_t.from_address, object.__basicsize__


def out_of_memory(size: int) -> Error:
    return Error(f"out of memory: the system refused a block of {size:,} bytes")


def address_of(array: Array) -> int:
    """NumPy's binary interface fixes it as an array's first field.

    Asking the array takes ten times as long, which would be most of a small model's call.
    """
    assert isinstance(array, np.ndarray)
    return _word_at(id(array) + _OBJECT_HEADER).value


def aligned_array(
    size: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> Array:
    """`size` is in bytes."""
    try:
        block = np.empty(size + _ALIGNMENT, _BYTE)
    except (MemoryError, ValueError):
        raise out_of_memory(size) from None
    return np.ndarray(shape, dtype, block, -address_of(block) % _ALIGNMENT, strides)


def aligned_bytes(size: int) -> Array:
    return aligned_array(size, _BYTE, (size,))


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
