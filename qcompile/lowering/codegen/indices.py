"""Emits polynomials."""

from __future__ import annotations

from collections.abc import Callable

from qcompile.ir.arithmetic import Choice, Quotient, Remainder, Scaled, is_nonnegative
from qcompile.ir.polynomial import Atom, Dim, terms_of
from qcompile.ir.types import F32, F64, I64
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.values import Index, Value, floor_divided, unsigned_divided


def emit_polynomial(dim: Dim, atom_value: Callable[[Atom], Index]) -> Index:
    result: Index = 0
    for atoms, factor in terms_of(dim).items():
        term: Index = factor
        for atom in atoms:
            term = term * atom_value(atom)
        result = result + term
    return result


def emit_atom(code: Code, atom: Atom, index: Callable[[Dim], Index]) -> Value:
    """Any atom that is a function of other polynomials."""
    first = code.value(index(atom.operands[0]))
    if isinstance(atom, Scaled):
        return (first.to(F32 if atom.single else F64) * atom.factor).to(I64)
    if isinstance(atom, Choice):
        return (first >= 0).select(*map(index, atom.operands[1:]))
    assert isinstance(atom, Quotient | Remainder)
    divisor = index(atom.operands[1])
    if isinstance(divisor, Value):  # zero only for an empty tensor, and must not trap
        divisor = divisor.at_least(1)
    is_unsigned = is_nonnegative(atom.operands[0]) and (isinstance(divisor, Value) or divisor > 0)
    divide = unsigned_divided if is_unsigned else floor_divided
    quotient = divide(first, divisor)
    return quotient if isinstance(atom, Quotient) else first - quotient * divisor
