"""Says in the caller's terms why the sizes of a call are refused.

Each text is a template. At the call, `{n}` becomes the word in slot n of the size table.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from heapq import nsmallest

from qcompile.ir.arithmetic import minimum
from qcompile.ir.graph import Condition, Graph
from qcompile.ir.polynomial import (
    Atom,
    Dim,
    Substitution,
    Symbol,
    names_of,
    single_atom,
    symbols_of,
)
from qcompile.runtime import frame

_FAR = 1 << 30
_SAMPLES = (*range(70), *(2**power + step for power in range(7, 31) for step in (-1, 0, 1)))
_LARGEST_PERIOD = 1024
_MOST_LISTED = 8
_EQUAL = "the model takes only equal sizes there"


def _literal(text: object) -> str:
    return str(text).replace("{", "{{").replace("}", "}}")


class Wording:
    def __init__(self, graph: Graph, slots: Mapping[Atom, int]) -> None:
        self._graph, self._slots = graph, slots
        self._positions = {x: at for at, (x, _) in reversed(list(enumerate(graph.given_sizes)))}
        self._measured = {symbol for symbol, _ in graph.measured_sizes}

    def _given(self, at: int) -> str:
        source, value = self._graph.given_sizes[at][1], f"{{{frame.GIVEN_SIZES + at}}}"
        is_axis = source.axis is not None
        return _literal(source.input) + (
            f" has {value} on axis {source.axis}" if is_axis else f" is {value}"
        )

    def _position(self, symbol: Symbol) -> int | None:
        return self._positions.get(symbol.value)

    def _value(self, symbol: Symbol, *, named: bool) -> str:
        name = _literal(symbol)
        if (at := self._position(symbol)) is not None:
            return self._given(at) + f" ({name})" * named
        is_measured = symbol in self._measured
        subject = "a size that depends on data" + f" ({name})" * named if is_measured else name
        return f"{subject} is {{{self._slots[symbol]}}}"

    def _values(self, symbols: Iterable[Symbol], *, named: bool) -> str:
        first = nsmallest(_MOST_LISTED, symbols, key=self._slots.__getitem__)
        return ", and ".join(self._value(x, named=named) for x in first)

    def mismatch(self, at: int) -> str:
        """For a given size that does not follow its formula."""
        formula = self._graph.given_sizes[at][0]
        symbol = single_atom(formula)
        if isinstance(symbol, Symbol) and (first := self._position(symbol)) not in (None, at):
            assert first is not None
            return f"{self._given(first)}, and {self._given(at)}; {_EQUAL}"
        others = [x for x in symbols_of(formula) if self._position(x) not in (None, at)]
        known = f", where {self._values(others, named=True)}" if others else ""
        wanted = f"0 to {2**48:,}" if symbol else _literal(formula)
        return f"{self._given(at)}; the model takes {wanted}{known}"

    def condition(self, condition: Condition) -> str:
        symbols = symbols_of(condition.margin)
        if not symbols <= self._slots.keys():
            return f"at some step of a loop, the model needs {_literal(condition.text)}"
        if len(symbols) == 1 and (allowed := self._allowed(condition.margin, *symbols)):
            return f"{self._values(symbols, named=False)}; the model takes {allowed}"
        first, *rest = symbols
        gap = first.value - rest[0].value if len(rest) == 1 else 0
        if (
            gap != 0
            and "==" in condition.text
            and condition.margin in (gap, -gap, minimum(gap, -gap), minimum(-gap, gap))
        ):
            return f"{self._values(symbols, named=False)}; {_EQUAL}"
        return f"{self._values(symbols, named=True)}; the model needs {_literal(condition.text)}"

    def _allowed(self, margin: Dim, symbol: Symbol) -> str | None:
        """The values that keep the margin from being negative, if a few words describe them."""

        @cache
        def fits(size: int) -> bool:
            return Substitution({symbol: size}).integer(margin) >= 0

        def agrees(guess: Callable[[int], bool], *more: int) -> bool:
            return all(fits(size) == guess(size) for size in (*_SAMPLES, *more) if size >= 0)

        if names_of(margin):  # each trial would go through all the formulas before it
            return None
        inside = next(filter(fits, (self._graph.hints[symbol], *_SAMPLES)), None)
        if inside is None:
            return None
        low = bisect_left(range(inside), True, key=fits)
        high = inside + bisect_left(range(inside, 2 * _FAR), True, key=lambda x: not fits(x)) - 1
        if agrees(lambda size: low <= size <= high, *range(inside - 9, inside + 9)):
            if high > _FAR:
                return f"at least {low}"
            return (
                f"only {low}" if low == high else f"{low} to {high}" if low else f"at most {high}"
            )
        period = next(filter(fits, range(2, _LARGEST_PERIOD + 1)), 0)
        if period and agrees(lambda size: size % period == 0, *range(0, 9 * period, period)):
            return f"only multiples of {period}"
        return None
