"""Into how many pieces a kernel is cut, for threads to share."""

from __future__ import annotations

from qcompile.ir.arithmetic import floor_divide, maximum, minimum
from qcompile.ir.polynomial import Dim

# Work is counted in bytes of a plain copy. Waking a thread costs about as much as one piece.
PIECE_BYTES = 1 << 15
_MOST_PIECES = 1 << 12
_MANY_THREADS = 32
ENOUGH_STEPS = 2 * _MANY_THREADS  # a shared loop of this many divides evenly enough between them


def piece_count(work: Dim, piece: int = PIECE_BYTES) -> Dim:
    return minimum(maximum(floor_divide(work, piece), 1), _MOST_PIECES)


def divides_evenly(steps: int) -> bool:
    """Whether many threads that share these steps are idle for at most a quarter of the time."""
    return steps >= 3 * (-steps % _MANY_THREADS)


# In bytes of a plain copy: one element outside a vector, and one function such as `exp` within one.
SCALAR_COST, FORMULA_COST = 8, 16
