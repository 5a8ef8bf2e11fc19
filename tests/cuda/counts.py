"""What the simulator counts of each launch."""

import ctypes
from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """Of global memory. A request is one load or store of a warp, and moves 32-byte sectors."""

    requests: int
    sectors: int
    bytes: int  # that the lanes asked for

    @property
    def efficiency(self):
        """1 where every byte of every sector is used."""
        return self.bytes / (32 * self.sectors)

    @property
    def width(self):
        """The mean bytes for each lane of a request: 16 at best."""
        return self.bytes / (32 * self.requests)


@dataclass(frozen=True)
class Counts:
    blocks: int
    shared_bytes: int
    loads: Traffic
    stores: Traffic
    shared_requests: int
    bank_conflicts: int  # the passes that shared memory makes beyond the fewest possible
    matrix_products: int  # the mma instructions of all warps


def counted_in(library, call):
    """The call's result, and the counts of each launch that it made in the library."""
    rows = ctypes.POINTER(ctypes.c_int64 * 11)()
    library.qcompile_start_counting()
    try:
        result = call()
    finally:
        count = library.qcompile_stop_counting(ctypes.byref(rows))
    return result, [
        Counts(*row[:2], Traffic(*row[2:5]), Traffic(*row[5:8]), *row[8:]) for row in rows[:count]
    ]


def counted(compiled, *inputs):
    """Calls a model that was compiled for `cuda-sim`. Gives its result and its launches' counts."""
    return counted_in(compiled.runner.library, lambda: compiled(*inputs))
