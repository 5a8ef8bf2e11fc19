"""The table through which code finds its large constants, so that programs can share them.

A block of weights starts with the number of its large constants, and then the signed offset and the
size of each. Those that the block holds itself lie after all its other constants.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np

from qcompile.runtime.memory import Array, aligned_bytes
from qcompile.runtime.program import Program

_ALIGNMENT = 64
_known = WeakValueDictionary[bytes, Array]()


def constants_table(block: Array) -> Array:
    """A view, with a row for each large constant."""
    count = int(block[:8].view(np.int64).sum())
    return block[8 : 8 + 16 * count].view(np.int64).reshape(count, 2)


def taken_apart(block: Array, outside: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
    """The table with the small constants, and each large one. `outside` is `Program.shared`."""
    listed = constants_table(block).tolist()
    if outside or not listed:
        return block, outside
    return block[: listed[0][0]], tuple(block[at : at + size] for at, size in listed)


def shared_in_process(program: Program) -> Program:
    """Equal constants are held once, as a model's graphs for a prompt and for a token have them."""
    small, large = taken_apart(program.weights, program.shared)
    if not large:
        return program
    keys = [hashlib.sha256(x.data).digest() for x in large]
    found = list(map(_known.get, keys))
    rooms = [-(-x.size // _ALIGNMENT) * _ALIGNMENT for x in (small, *large)]
    new = [at for at, home in enumerate(found) if home is None]
    end = rooms[0]
    own = aligned_bytes(end + sum(rooms[1 + at] for at in new))
    own[: small.size] = small
    homes = []
    for key, piece, home, room in zip(keys, large, found, rooms[1:], strict=True):
        if home is None:
            home = own[end : end + piece.size]
            home[:], end = piece, end + room
            _known[key] = home
        homes.append(home)
    constants_table(own)[:, 0] = [x.ctypes.data - own.ctypes.data for x in homes]
    return replace(program, weights=own[: small.size], shared=tuple(homes))
