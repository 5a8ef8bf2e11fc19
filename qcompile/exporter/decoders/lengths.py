"""How many tokens a decoder holds, and takes in one step."""

from __future__ import annotations

from qcompile.errors import InputError, UnsupportedError
from qcompile.ir.graph import Graph
from qcompile.ir.polynomial import Substitution, symbols_of

LONGEST, _USUAL_LENGTH = 1 << 24, 2048
# A prompt runs in pieces, which bounds its scratch memory. Kernels are tuned for a shorter one.
PIECE, TYPICAL_TOKENS = 256, 96


def chosen_length(given: int | None, stated: int | None, *, is_limit: bool) -> int:
    """`stated` is the model's own length. Only learned positions, or a table, end there."""
    if given is None:
        return min(stated or LONGEST, _USUAL_LENGTH)
    most = stated if stated and is_limit else LONGEST
    if type(given) is not int or not 0 < given <= most:
        raise InputError(f"max_length must be from 1 to {most:,} for this model, not {given!r}")
    return given


def require_every_size(graph: Graph, length: int) -> None:
    """A step has no other trace to fall back on, so what it cannot take is refused now."""
    symbols = [x for size, _ in graph.given_sizes[:2] for x in symbols_of(size)]
    for count, past in (1, 0), (1, 1), (2, 0), (1, length - 1), (length, 0):
        sizes = Substitution(dict(zip(symbols, (count, past), strict=True)))
        for condition in graph.conditions if count + past <= length else ():
            if isinstance(margin := sizes(condition.margin), int) and margin < 0:
                raise UnsupportedError(
                    f"the model cannot take {count:,} tokens after {past:,}, which max_length "
                    f"allows: it needs {condition.text}"
                )
