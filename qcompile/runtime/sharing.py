"""Lets the programs of one process share equal weights, as a model's graphs for a prompt and for a
token have.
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


def with_shared_weights(program: Program) -> Program:
    """The result runs as the program did, but cannot be saved.

    A block starts with the number of its large constants, and then the offset and size of each.
    They lie after all the others.
    """
    block = program.weights
    count = int(block[:8].view(np.int64).sum())
    if program.target.is_cuda or not count:
        return program
    table = block[8 : 8 + 16 * count].view(np.int64).reshape(count, 2).tolist()
    pieces = [block[offset : offset + size] for offset, size in table]
    keys = [hashlib.sha256(piece.data).digest() for piece in pieces]
    found = list(map(_known.get, keys))
    rooms = [
        -(-x.size // _ALIGNMENT) * _ALIGNMENT * (y is None)
        for x, y in zip(pieces, found, strict=True)
    ]
    end = table[0][0]
    own, homes = aligned_bytes(end + sum(rooms)), []
    own[:end] = block[:end]
    for key, piece, home, room in zip(keys, pieces, found, rooms, strict=True):
        if home is None:
            home = _known[key] = own[end : end + piece.size]
            home[:] = piece
        homes.append(home)
        end += room
    own[8 : 8 + 16 * count].view(np.int64)[::2] = [x.ctypes.data - own.ctypes.data for x in homes]
    return replace(program, weights=own, shared=tuple(homes))
