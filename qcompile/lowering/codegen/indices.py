"""Emits polynomials."""

from __future__ import annotations

from collections.abc import Callable

from qcompile.ir.arithmetic import Choice, Quotient, Remainder, Scaled, is_nonnegative
from qcompile.ir.polynomial import Atom, Dim, terms_of
from qcompile.ir.types import F32, F64, I64
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.values import Index, Value, floor_divided, unsigned_divided

_LARGEST_FACTOR = 2**512


def emit_polynomial(dim: Dim, atom_value: Callable[[Atom], Index]) -> Index:
    result: Index = 0
    for atoms, factor in terms_of(dim).items():
        term: Index = (factor + 2**63) % 2**64 - 2**63  # the sum wraps, and is right if it fits
        for atom in atoms:
            term = term * atom_value(atom)
        result = result + term
    return result


def emit_estimate(code: Code, dim: Dim, index: Callable[[Dim], Index]) -> Value:
    """In double, which cannot wrap around."""
    result = code.constant(0.0, F64)
    for atoms, factor in terms_of(dim).items():
        term = code.constant(max(min(factor, _LARGEST_FACTOR), -_LARGEST_FACTOR), F64)
        for atom in atoms:
            term = term * code.value(index(atom.value)).to(F64)
        result = result + term
    return result


def emit_sign(code: Code, dim: Dim, index: Callable[[Dim], Index]) -> Value:
    """A value with the same sign. Frameworks write "no limit" as a number near 2^63, or more."""
    is_huge = any(abs(factor) >= 2**62 for factor in terms_of(dim).values())
    return emit_estimate(code, dim, index) if is_huge else code.value(index(dim))


def emit_atom(code: Code, atom: Atom, index: Callable[[Dim], Index]) -> Value:
    """Any atom that is a function of other polynomials."""
    if isinstance(atom, Choice):
        test, *sides = atom.operands
        return (emit_sign(code, test, index) >= 0).select(*map(index, sides))
    first = code.value(index(atom.operands[0]))
    if isinstance(atom, Scaled):
        return (first.to(F32 if atom.single else F64) * atom.factor).to(I64)
    assert isinstance(atom, Quotient | Remainder)
    divisor = index(atom.operands[1])
    if isinstance(divisor, Value):  # zero only for an empty tensor, and must not trap
        divisor = divisor.at_least(1)
    is_unsigned = is_nonnegative(atom.operands[0]) and (isinstance(divisor, Value) or divisor > 0)
    divide = unsigned_divided if is_unsigned else floor_divided
    quotient = divide(first, divisor)
    return quotient if isinstance(atom, Quotient) else first - quotient * divisor
