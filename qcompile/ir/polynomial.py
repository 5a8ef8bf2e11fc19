"""Integer polynomials over opaque atoms: the one form of both tensor sizes and index maps."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cached_property

Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)
_LONGEST_KEY = 120


def short_key(text: str) -> str:
    """Nested expressions share subtrees, so their full text can be exponentially long."""
    if len(text) <= _LONGEST_KEY:
        return text
    return "#" + hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


class Atom:
    """An integer that is not itself a sum or a product. Atoms with equal keys are equal."""

    key: str
    operands: tuple[Dim, ...] = ()
    interval: Interval = UNBOUNDED
    varies: bool = False  # changes from element to element within a kernel

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*map(symbols_of, self.operands))

    @cached_property
    def depth(self) -> int:
        """Of its formula, short of any named sizes."""
        return 1 + max((x.depth for dim in self.operands for x in atoms_of(dim)), default=0)

    @cached_property
    def names(self) -> tuple[Named, ...]:
        """The named sizes that its formula uses directly."""
        return names_of(*self.operands)

    @cached_property
    def value(self) -> Expr:
        return Expr({(self,): 1})

    @cached_property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        """Inclusive limits of an atom that varies, in terms of atoms that do not."""
        return None, None

    def rebuilt(self, substitution: Substitution) -> Dim:
        raise NotImplementedError


class Symbol(Atom):
    """A size that is known only at run time."""

    def __init__(self, name: str, low: float = 0, high: float = math.inf) -> None:
        self.key = name
        self.interval = (low, high)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    def rebuilt(self, substitution: Substitution) -> Dim:
        return self.value


class Named(Atom):
    """Stands for a long formula of sizes, so that formulas stay short however long a model is.

    Proofs know only its limits. A call computes it once, and kernels take it as an argument.
    """

    def __init__(self, formula: Dim, interval: Interval) -> None:
        self.formula, self.interval = formula, interval
        self.key = short_key(f"[{formula}]")
        # Found now, since asking later would recurse through all the earlier names.
        self.symbols, self.earlier = symbols_of(formula), names_of(formula)

    @cached_property
    def names(self) -> tuple[Named, ...]:
        return (self,)

    def rebuilt(self, substitution: Substitution) -> Dim:
        formula = substitution(self.formula)
        if isinstance(formula, int) or varies(formula):
            return formula
        return Named(formula, self.interval).value

    def in_order(self, known: Container[Atom]) -> Iterator[Named]:
        """Those that it needs and then itself. The caller makes each one `known` in turn."""
        pending = [self]
        while pending:
            if missing := [x for x in pending[-1].earlier if x not in known]:
                pending += missing
            elif (last := pending.pop()) not in known:
                yield last


Monomial = tuple[Atom, ...]


class Expr:
    """A polynomial that is not a plain integer. `==` compares structure, not run-time values."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def key(self) -> str:
        ordered = sorted(self.terms.items(), key=lambda term: (not term[0], repr(term[0])))
        text = " + ".join(
            "*".join(([] if factor == 1 and atoms else [str(factor)]) + [a.key for a in atoms])
            for atoms, factor in ordered
        )
        return short_key(text.replace("+ -", "- "))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in atoms_of(self)))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, factor in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            scaled = {atoms: factor * other for atoms, factor in self.terms.items()}
            return self if other == 1 else from_terms(scaled)
        terms: dict[Monomial, int] = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in terms_of(other).items():
                atoms = tuple(sorted(left + right, key=repr)) if right else left
                terms[atoms] = terms.get(atoms, 0) + left_factor * right_factor
        return from_terms(terms)

    def __radd__(self, other: Dim) -> Dim:
        return self + other

    def __rmul__(self, other: Dim) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other


Dim = int | Expr
Shape = tuple[Dim, ...]


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): dim} if dim else {}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    """Takes `terms` as its own."""
    kept = terms if all(terms.values()) else {atoms: n for atoms, n in terms.items() if n}
    return Expr(kept) if any(kept) else kept.get((), 0)


def atoms_of(dim: Dim) -> Iterator[Atom]:
    """The atoms at the top level, each once."""
    return iter(dict.fromkeys(atom for atoms in terms_of(dim) for atom in atoms))


def single_atom(dim: Dim) -> Atom | None:
    atom = next(atoms_of(dim), None)
    return atom if atom is not None and dim == atom.value else None


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def names_of(*dims: Dim) -> tuple[Named, ...]:
    return tuple(dict.fromkeys(x for dim in dims for atom in atoms_of(dim) for x in atom.names))


def varies(dim: Dim) -> bool:
    return any(atom.varies for atom in atoms_of(dim))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    terms: dict[Monomial, int] = {}
    for dim in dims:
        for atoms, factor in terms_of(dim).items():
            terms[atoms] = terms.get(atoms, 0) + factor
    return from_terms(terms)


def map_atoms(dim: Dim, replace: Callable[[Atom], Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    return total([product(map(replace, atoms)) * factor for atoms, factor in dim.terms.items()])


def coefficient(dim: Dim, atom: Atom) -> Dim:
    """What multiplies `atom` at the top level of `dim`."""
    return from_terms(
        {
            _without(atoms, (atom,)): factor
            for atoms, factor in terms_of(dim).items()
            if atom in atoms
        }
    )


def divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Some (q, r) with dividend = q * divisor + r, where q takes the terms that divide evenly."""
    lead, lead_factor = max(terms_of(divisor).items(), key=lambda t: (len(t[0]), repr(t[0])))
    quotient: Dim = 0
    for _ in range(4):  # a divisor of several terms leaves lower terms that may divide in turn
        step = from_terms(
            {
                _without(atoms, lead): factor // lead_factor
                for atoms, factor in terms_of(dividend).items()
                if factor % lead_factor == 0
                and len(_without(atoms, lead)) + len(lead) == len(atoms)
            }
        )
        if step == 0:
            break
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, dividend


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if divisor == 0:
        return None
    quotient, rest = divide(dividend, divisor)
    return quotient if rest == 0 else None


def _without(atoms: Monomial, removed: Monomial) -> Monomial:
    rest = list(atoms)
    for atom in removed:
        if atom in rest:
            rest.remove(atom)
    return tuple(rest)


class Substitution:
    """Replaces symbols and simplifies again. `facts` says whether given indices are >= 0."""

    def __init__(self, values: Mapping[Atom, Dim], facts: Mapping[Dim, bool] | None = None) -> None:
        self._done, self._replaced = dict(values), frozenset(values)
        self.facts = facts or {}

    def __call__(self, dim: Dim) -> Dim:
        return map_atoms(dim, self._atom)

    def _atom(self, atom: Atom) -> Dim:
        if atom not in self._done:
            if not atom.varies and self._replaced.isdisjoint(atom.symbols):
                return atom.value
            for each in atom.in_order(self._done) if isinstance(atom, Named) else [atom]:
                is_kept = not each.varies and self._replaced.isdisjoint(each.symbols)
                self._done[each] = each.value if is_kept else each.rebuilt(self)
        return self._done[atom]

    def integer(self, dim: Dim) -> int:
        value = self(dim)
        if not isinstance(value, int):
            raise KeyError(f"no value is known for {value}")
        return value
