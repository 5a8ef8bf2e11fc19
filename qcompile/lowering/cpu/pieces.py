"""Into how many pieces a kernel is cut, for threads to share."""

from __future__ import annotations

from qcompile.ir.arithmetic import floor_divide, maximum, minimum
from qcompile.ir.polynomial import Dim

# Work is counted in bytes of a plain copy. Waking a thread costs about as much as one piece.
PIECE_BYTES = 1 << 15
_MOST_PIECES = 1 << 12
# A shared loop of this many steps divides evenly enough between 32 threads.
ENOUGH_STEPS = 64


def piece_count(work: Dim, piece: int = PIECE_BYTES) -> Dim:
    return minimum(maximum(floor_divide(work, piece), 1), _MOST_PIECES)


# The cost of one element outside a vector, in bytes of a plain copy.
SCALAR_COST = 8
