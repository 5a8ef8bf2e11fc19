"""Division, remainder and choice on polynomials, simplified by what their ranges prove."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from qcompile.ir.polynomial import (
    Atom,
    Dim,
    Interval,
    Monomial,
    Named,
    Substitution,
    Symbol,
    atoms_of,
    coefficient,
    divide,
    exact_quotient,
    from_terms,
    map_atoms,
    product,
    short_key,
    single_atom,
    terms_of,
    total,
    varies,
)

_MOST_CASE_SPLITS = 3
# Past these, a size gets a name.
_MOST_DEPTH, _MOST_TERMS, _MOST_DEGREE = 12, 16, 8
# Rewriting a division makes no larger numbers than these, lest an index overflow.
_MOST_FACTOR, _MOST_DIVISOR = 2**20, 2**48


class Loop(Symbol):
    """A coordinate that runs over `range(extent)`."""

    varies = True

    def __init__(self, name: str, extent: Dim) -> None:
        super().__init__(name, 0, max(interval(extent)[1] - 1, 0))
        self.extent = extent

    @cached_property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        return 0, self.extent - 1


class Quotient(Atom):
    """Floor division by a positive divisor."""

    def __init__(self, dividend: Dim, divisor: Dim) -> None:
        self.operands = (dividend, divisor)
        self.key = short_key(f"({_grouped(dividend)} // {_grouped(divisor)})")
        self.varies = varies(dividend)
        least = max(interval(divisor)[0], 1)
        low, high = (v // least if math.isfinite(v) else v for v in interval(dividend))
        self.interval = (low, high) if isinstance(divisor, int) else (min(low, 0), max(high, 0))

    @cached_property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        dividend, divisor = self.operands
        low, high = (None if b is None else floor_divide(b, divisor) for b in bounds(dividend))
        return low, high

    def rebuilt(self, substitution: Substitution) -> Dim:
        return floor_divide(*map(substitution, self.operands))


class Remainder(Atom):
    """What floor division by a positive divisor leaves."""

    def __init__(self, dividend: Dim, divisor: Dim) -> None:
        self.operands = (dividend, divisor)
        self.key = short_key(f"({_grouped(dividend)} % {_grouped(divisor)})")
        self.varies = varies(dividend)
        self.interval = (0, max(interval(divisor)[1] - 1, 0))

    @cached_property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        return 0, self.operands[1] - 1

    def rebuilt(self, substitution: Substitution) -> Dim:
        return remainder(*map(substitution, self.operands))


class Choice(Atom):
    """`then` where `test >= 0`, else `otherwise`."""

    def __init__(self, test: Dim, then: Dim, otherwise: Dim) -> None:
        self.operands = (test, then, otherwise)
        self.varies = any(map(varies, self.operands))
        lows, highs = zip(interval(then), interval(otherwise), strict=True)
        if test == then - otherwise:
            text, self.interval = f"max({then}, {otherwise})", (max(lows), max(highs))
        elif test == otherwise - then:
            text, self.interval = f"min({then}, {otherwise})", (min(lows), min(highs))
        else:
            text, self.interval = (
                f"({then} if {test} >= 0 else {otherwise})",
                (min(lows), max(highs)),
            )
        self.key = short_key(text)
        # Kept here, not in a global: a symbol's name has one meaning only within a model.
        self.proofs: dict[Hashable, bool] = {}

    @cached_property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        (low_a, high_a), (low_b, high_b) = map(bounds, self.operands[1:])
        return (
            None if low_a is None or low_b is None else minimum(low_a, low_b),
            None if high_a is None or high_b is None else maximum(high_a, high_b),
        )

    def rebuilt(self, substitution: Substitution) -> Dim:
        test, then, otherwise = self.operands
        if test in substitution.facts:
            return substitution(then if substitution.facts[test] else otherwise)
        return choose(*map(substitution, self.operands))


class Scaled(Atom):
    """A size times a positive float, truncated: how resizing ops derive their output size."""

    def __init__(self, size: Dim, factor: float, single: bool) -> None:
        self.operands, self.factor, self.single = (size,), factor, single
        self.key = short_key(f"int({_grouped(size)} * {factor!r}{'f' * single})")
        self.interval = (0, math.inf)

    def rebuilt(self, substitution: Substitution) -> Dim:
        return scaled(substitution(self.operands[0]), self.factor, single=self.single)


def _grouped(dim: Dim) -> str:
    return f"({dim})" if len(terms_of(dim)) > 1 else str(dim)


def named(dim: Dim) -> Dim:
    """The same size, as one atom."""
    if isinstance(dim, int) or isinstance(single_atom(dim), Symbol | Named):
        return dim
    low, high = interval(dim)
    low = 0 if low < 0 and is_nonnegative(dim) else low
    return Named(
        dim, (low if abs(low) < 2**63 else -math.inf, high if abs(high) < 2**63 else math.inf)
    ).value


def shortened(dim: Dim) -> Dim:
    """Names a size whose formula has grown long."""
    terms = terms_of(dim)
    is_long = len(terms) - (() in terms) > _MOST_TERMS or any(len(x) > _MOST_DEGREE for x in terms)
    return named(dim) if is_long and not varies(dim) else dim


def spelled_out(dim: Dim) -> Dim:
    """With the latest names in its sum opened, which lets the difference of two sizes cancel."""
    while names := [x for x in atoms_of(dim) if isinstance(x, Named)]:
        latest = max(names, key=lambda x: len(x.symbols))
        dim = map_atoms(dim, partial(_opened, latest))
    return dim


def _opened(name: Named, atom: Atom) -> Dim:
    return name.formula if atom == name else atom.value


def running_totals(dims: Iterable[Dim]) -> list[Dim]:
    """From zero to their sum."""
    return list(accumulate(dims, lambda a, b: shortened(a + b), initial=total([])))


def _value(atom: Atom) -> Dim:
    return named(atom.value) if atom.depth > _MOST_DEPTH and not atom.varies else atom.value


def scaled(size: Dim, factor: float, *, single: bool = False) -> Dim:
    """With `single`, the product is rounded to float32 first."""
    single = single and factor * 16 % 1 != 0  # such products are exact for any image
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor) if single else size * factor)
    return size * int(factor) if factor == int(factor) else _value(Scaled(size, factor, single))


def choose(test: Dim, then: Dim, otherwise: Dim) -> Dim:
    if then == otherwise or is_nonnegative(test):
        return then
    if is_nonnegative(-1 - test):
        return otherwise
    return _value(Choice(test, then, otherwise))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if is_nonnegative(b - a) else choose(a - b, a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return b if is_nonnegative(a - b) else choose(b - a, a, b)


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return floor_divide(dividend + divisor - 1, divisor)


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Division by zero gives zero: it arises only in index maps of empty tensors."""
    return _divide(dividend, divisor)[0]


def remainder(dividend: Dim, divisor: Dim) -> Dim:
    return _divide(dividend, divisor)[1]


def _divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    if divisor == 0:
        return 0, 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    if _is_below(dividend, divisor):
        return 0, dividend
    whole, rest = divide(dividend, divisor)
    if isinstance(divisor, int):
        carried = terms_of(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    for carry in (0, -1, 1):
        if _is_below(rest - divisor * carry, divisor):
            return whole + carry, rest - divisor * carry
    for common in _common_factors(rest, divisor):
        high, low = divide(rest, common)
        if isinstance(common, int):
            carried = terms_of(low).get((), 0) // common
            high, low = high + carried, low - carried * common
        smaller = exact_quotient(divisor, common)
        if smaller is not None and _is_below(low, common):
            quotient, left = _divide(high, smaller)
            return whole + quotient, left * common + low
    atom = single_atom(rest)
    if isinstance(atom, Quotient) and _is_moderate(both := atom.operands[1] * divisor):
        return whole + _value(Quotient(atom.operands[0], both)), _value(Remainder(rest, divisor))
    if isinstance(atom, Remainder) and exact_quotient(atom.operands[1], divisor) is not None:
        return whole + _value(Quotient(rest, divisor)), remainder(atom.operands[0], divisor)
    return whole + _value(Quotient(rest, divisor)), _value(Remainder(rest, divisor))


def _is_moderate(divisor: Dim) -> bool:
    """Whether it is safe from overflow. Different sizes are taken for the axes of one tensor."""
    return all(
        abs(factor) <= _MOST_DIVISOR and len(atoms) - len(set(atoms)) < 2
        for atoms, factor in terms_of(divisor).items()
    )


def _common_factors(dividend: Dim, divisor: Dim) -> list[Dim]:
    found: list[Dim] = []
    for atom in atoms_of(dividend):
        factor = coefficient(dividend, atom)
        if isinstance(factor, int):
            factor = math.gcd(factor, *terms_of(divisor).values())
        if factor != 1 and not varies(factor) and is_nonnegative(factor, _lows_given(divisor)):
            found.append(factor)
    return found


def _is_below(dim: Dim, limit: Dim) -> bool:
    lows = _lows_given(limit)
    return is_nonnegative(dim, lows) and is_nonnegative(limit - 1 - dim, lows)


def _lows_given(positive: Dim) -> dict[Atom, float]:
    """Lower limits of atoms that follow from `positive >= 1`."""
    terms = dict(terms_of(positive))
    offset = terms.pop((), 0)
    if len(terms) != 1:
        return {}
    ((atoms, factor),) = terms.items()
    least = -((offset - 1) // factor)
    if factor < 0 or least < 1 or any(atom.interval[0] < 0 for atom in atoms):
        return {}
    return {atom: least if len(atoms) == 1 else 1 for atom in atoms}


def recombine(dim: Dim) -> Dim:
    """Turn `x // n * n + x % n` back into `x`, which a reshape of contiguous data leaves behind."""

    def divisions(value: Dim) -> int:
        return sum(isinstance(atom, Quotient | Remainder) for atom in atoms_of(value))

    def opened(value: Dim, chosen: list[Remainder]) -> Dim:
        def replace(atom: Atom) -> Dim:
            if atom not in chosen:
                return atom.value
            dividend, divisor = atom.operands
            return dividend - divisor * floor_divide(dividend, divisor)

        return map_atoms(value, replace)

    while remainders := [atom for atom in atoms_of(dim) if isinstance(atom, Remainder)]:
        groups = [remainders, *([atom] for atom in remainders)]
        forms = (x for group in groups if not _inflates(dim, group, x := opened(dim, group)))
        best = min(forms, key=divisions, default=dim)
        if divisions(best) >= divisions(dim):
            break
        dim = best
    return dim


def _inflates(before: Dim, opened: list[Remainder], after: Dim) -> bool:
    """Whether a quotient is left, to cancel terms so large that a later division would overflow."""
    quotients = {x for atom in opened for x in atoms_of(floor_divide(*atom.operands))}
    if not any(isinstance(x, Quotient) and x in quotients for x in atoms_of(after)):
        return False
    old = [
        x for dim in (before, *(atom.operands[0] for atom in opened)) for x in terms_of(dim).items()
    ]
    most_factor = max(_MOST_FACTOR, *(abs(factor) for _, factor in old))
    most_degree = max(len(atoms) for atoms, _ in old)
    terms = terms_of(after).items()
    return any(abs(factor) > most_factor or len(atoms) > most_degree for atoms, factor in terms)


def interval(dim: Dim) -> Interval:
    """Numeric limits, each possibly infinite."""
    low: float = 0
    high: float = 0
    for atoms, factor in terms_of(dim).items():
        term: Interval = (factor, factor)
        for atom in atoms:
            corners = [a * b if a and b else 0 for a in term for b in atom.interval]
            term = (min(corners), max(corners))
        low, high = low + term[0], high + term[1]
    return low, high


def bounds(dim: Dim, lows: Mapping[Atom, float] | None = None) -> tuple[Dim | None, Dim | None]:
    """Inclusive limits over every element of a kernel, in terms of sizes alone."""
    if not varies(dim):
        return dim, dim
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for atoms, factor in terms_of(dim).items():
        moving = tuple(atom for atom in atoms if atom.varies)
        groups.setdefault(moving, {})[tuple(atom for atom in atoms if not atom.varies)] = factor
    low: Dim | None = from_terms(groups.pop((), {}))
    high = low
    for moving, terms in groups.items():
        weight = from_terms(terms)
        least, most = moving[0].bounds if len(moving) == 1 else (None, None)
        if not is_nonnegative(weight, lows):
            least, most = (most, least) if is_nonnegative(-weight, lows) else (None, None)
        low = None if low is None or least is None else low + weight * least
        high = None if high is None or most is None else high + weight * most
    return low, high


def is_nonnegative(
    dim: Dim, lows: Mapping[Atom, float] | None = None, splits: int = _MOST_CASE_SPLITS
) -> bool:
    """True only where that is proved for all values of all symbols."""
    if isinstance(dim, int):
        return dim >= 0
    if interval(dim)[0] >= 0:
        return True
    if varies(dim):
        low = bounds(dim, lows)[0]
        return low is not None and is_nonnegative(low, lows, splits)
    choice = next((atom for atom in atoms_of(dim) if isinstance(atom, Choice)), None)
    if choice is None:
        return _has_no_negative_terms(dim, lows)
    key = dim.key, splits, *(lows or {}).items()
    if key not in choice.proofs:
        choice.proofs[key] = _has_no_negative_terms(dim, lows) or _holds_either_way(
            dim, choice, lows, splits
        )
    return choice.proofs[key]


def _has_no_negative_terms(dim: Dim, lows: Mapping[Atom, float] | None) -> bool:
    """Once each atom counts from its least value."""
    floors = {
        atom: max(atom.interval[0], (lows or {}).get(atom, -math.inf)) for atom in atoms_of(dim)
    }
    if not all(map(math.isfinite, floors.values())):
        return False
    terms = terms_of(dim)
    if all(len(atoms) < 2 for atoms in terms):
        least = sum(
            factor * int(floors[atoms[0]] if atoms else 1) for atoms, factor in terms.items()
        )
        return least >= 0 and all(factor >= 0 for atoms, factor in terms.items() if atoms)
    shifted = map_atoms(dim, lambda atom: atom.value + int(floors[atom]))
    return all(factor >= 0 for factor in terms_of(shifted).values())


def _holds_either_way(
    dim: Dim, choice: Choice, lows: Mapping[Atom, float] | None, splits: int
) -> bool:
    if not splits:
        return False
    test, then, otherwise = choice.operands

    def holds(branch: Dim, known: Dim) -> bool:
        case = map_atoms(dim, lambda atom: branch if atom == choice else atom.value)
        return any(is_nonnegative(case - slack, lows, splits - 1) for slack in (0, known))

    return holds(then, test) and holds(otherwise, -1 - test)


def strides_of(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(coordinates: tuple[Dim, ...], shape: tuple[Dim, ...]) -> Dim:
    flat: Dim = 0
    for coordinate, extent in zip(coordinates, shape, strict=True):
        flat = flat * extent + coordinate
    return recombine(flat)


def split_index(flat: Dim, shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    coordinates: list[Dim] = []
    for extent in reversed(shape[1:]):
        flat, coordinate = _divide(flat, extent)
        coordinates.append(coordinate)
    return (0 if shape[0] == 1 else flat, *reversed(coordinates)) if shape else ()
