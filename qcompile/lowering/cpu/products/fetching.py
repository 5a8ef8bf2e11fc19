"""Prefetches weights that are read once and in order, as they are for a few rows."""

from __future__ import annotations

from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value

_LINE, _PAGE = 64, 4096
_NEAR, _FAR = 1024, 8192  # how many bytes ahead the first and the second level are filled


def fetch_for_few_rows(weights: Memory, start: Value, size: int, streams: int) -> None:
    """Memory is read into the second level, which can have more lines under way than the first."""
    fetch_in_streams(weights, start, size, streams)
    for distance, level in [(_PAGE, 1)] if streams else [(_FAR, 2), (_NEAR, 1)]:
        for line in range(0, size, _LINE):
            weights.prefetch(start + (line + distance), level)


def fetch_in_streams(weights: Memory, start: Value, size: int, streams: int) -> None:
    """The next `size` bytes to be read lie at `start`.

    Each of the pages ahead is fetched in slices that begin at different times, so that `streams`
    pages are always under way.
    """
    if not streams:
        return
    turn, skew = streams * _LINE, _PAGE - _PAGE // streams
    for chunk in range(0, size, turn):
        place = start + chunk
        first = (place & -_PAGE) + ((place & _PAGE - turn) >> streams.bit_length() - 1)
        if size <= turn // 2:  # several calls share one turn
            first -= (place >> 6 & streams - 1) * skew
        for stream in range(streams if size > turn // 2 else -(-size // _LINE)):
            weights.prefetch(first + (streams * _PAGE - stream * skew), level=2)
