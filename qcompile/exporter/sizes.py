"""The symbols of one graph, and what must hold for them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from numbers import Integral
from typing import Any

from qcompile.errors import InputError
from qcompile.ir import build
from qcompile.ir.arithmetic import is_nonnegative
from qcompile.ir.graph import Condition, Node, NotConstantError, at_most, same_size
from qcompile.ir.polynomial import Atom, Dim, Symbol
from qcompile.ir.types import I64

# Stands in for a size that depends on data, wherever a typical value is wanted.
UNKNOWN_SIZE_HINT = 64

Limits = tuple[int, int | None]
# Symbols compare by name, so a model's own must differ from those that lowering makes.
_RESERVED = re.compile(r"(i|given)\d+")


class SizeRecord:
    def __init__(self) -> None:
        self.hints: dict[Atom, int] = {}
        self.measured: list[tuple[Symbol, Node]] = []
        self.conditions: list[Condition] = []
        self.path: tuple[tuple[Node, bool], ...] = ()  # the choices that lead to this branch
        self.steps: tuple[Symbol, ...] = ()  # of the loops around it
        self.seeds: Node | None = None  # the input that random ops draw from, if there can be one
        self.draws = 0
        self._places: dict[Node, int] = {}  # in `measured`, unless a branch has changed that

    def free_name(self, letter: str, first: int, reserved: Collection[str] = ()) -> str:
        """Symbols compare by name, and a model may give any name to its own."""
        names = (f"{letter}{number}" for number in count(first))
        return next(x for x in names if Symbol(x) not in self.hints and x not in reserved)

    def measure(self, value: Node, *, signed: bool = False) -> Dim:
        """A size that depends on data: the value of an int64 scalar."""
        at = self._places.get(value, len(self.measured))
        if at >= len(self.measured) or self.measured[at][1] is not value:
            at = self._places[value] = len(self.measured)
            symbol = Symbol(self.free_name("n", at), -math.inf if signed else 0)
            self.measured.append((symbol, value))
            self.hints[symbol] = UNKNOWN_SIZE_HINT
        return self.measured[at][0].value

    @contextmanager
    def in_branch(self, choice: Node, holds: bool) -> Iterator[list[Condition]]:
        """Collects the conditions of the block apart, as they hold only if the branch runs."""
        outer, self.conditions = self.conditions, []
        self.path += ((choice, holds),)
        try:
            yield self.conditions
        finally:
            self.conditions, self.path = outer, self.path[:-1]

    def own_size(self, kind: str, typical: int) -> Symbol:
        """A size that exists only within one op's regions. No model can give a size its name."""
        symbol = Symbol(f"{kind}.{len(self.hints)}")
        self.hints[symbol] = typical
        return symbol

    @contextmanager
    def in_loop(self, step: Symbol) -> Iterator[list[Condition]]:
        """As a branch that is never known to be taken, since its values differ at each step."""
        self.steps += (step,)
        try:
            with self.in_branch(build.scalar(0, I64), True) as conditions:
                yield conditions
        finally:
            self.steps = self.steps[:-1]

    def require(self, margin: Dim, text: str) -> None:
        if not is_nonnegative(margin):
            self.conditions.append(Condition(margin, text))

    def bound(self, symbol: Atom, limits: Limits) -> None:
        low, high = limits
        self.hints[symbol] = max(self.hints[symbol], low)
        self.conditions.append(at_most(low, symbol.value))
        if high is not None:
            self.hints[symbol] = min(self.hints[symbol], high)
            self.conditions.append(at_most(symbol.value, high))

    def require_equal(self, a: Dim, b: Dim) -> None:
        self.conditions += same_size(a, b)


def symbol_named(name: str) -> Symbol:
    """For a name that the model gives. One that could be taken for another is quoted."""
    return Symbol(name if name.isidentifier() and not _RESERVED.fullmatch(name) else repr(name))


def static(value: Dim, what: str) -> int:
    if not isinstance(value, int):
        raise NotConstantError(f"{what} must be a constant", value)
    return value


def limits_of(name: str, given: Any) -> Limits:
    """From a size, a pair of least and greatest, or a `torch.export.Dim`."""
    if hasattr(given, "min") and hasattr(given, "max") and not hasattr(given, "dtype"):
        given = tuple(x if isinstance(x, int) else None for x in (given.min, given.max))
    low, high = given if isinstance(given, tuple | list) and len(given) == 2 else (given, given)
    low = 0 if low is None else low
    is_valid = all(isinstance(x, Integral) and 0 <= int(x) < 2**62 for x in (low, high or 0))
    if not is_valid or (high is not None and high < low):
        raise InputError(
            f"dimension {name!r} needs a size, or a least and a greatest, not {given!r}"
        )
    return int(low), None if high is None else int(high)
