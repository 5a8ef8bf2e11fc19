"""Torch's symbolic sizes and guards, as polynomials and conditions."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.sizes import UNKNOWN_SIZE_HINT, SizeRecord, symbol_named
from qcompile.ir.arithmetic import (
    ceil_divide,
    choose,
    floor_divide,
    maximum,
    minimum,
    remainder,
    scaled,
)
from qcompile.ir.graph import at_most
from qcompile.ir.polynomial import Dim, Symbol

# A truth value is a margin: it holds where the margin is not negative.
_RELATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    ">=": lambda a, b: a - b,
    "<=": lambda a, b: b - a,
    ">": lambda a, b: a - b - 1,
    "<": lambda a, b: b - a - 1,
    "==": lambda a, b: minimum(a - b, b - a),
    "!=": lambda a, b: maximum(a - b, b - a) - 1,
}
_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], floor_divide),
    **dict.fromkeys(["Mod", "PythonMod"], remainder),
    **dict.fromkeys(["Max", "max", "Or"], maximum),
    **dict.fromkeys(["Min", "min", "And"], minimum),
    **dict.fromkeys(["Mul", "Mult"], operator.mul),
    "Add": operator.add,
    "Sub": operator.sub,
}
_AST_RELATIONS = {"GtE": ">=", "LtE": "<=", "Gt": ">", "Lt": "<", "Eq": "==", "NotEq": "!="}


class TorchSizes(SizeRecord):
    def __init__(self) -> None:
        super().__init__()
        self._dims: dict[sympy.Symbol, Dim] = {}
        self._names: dict[sympy.Symbol, str] = {}
        self._environment: Any = None
        # Symbols whose bounds torch gets wrong.
        self.misjudged: set[sympy.Symbol] = set()

    def name(self, sizes: Iterable[tuple[str, int | torch.SymInt]]) -> None:
        """Names the sizes' symbols, before they are declared. One name is one size."""
        for name, size in sizes:
            if isinstance(size, torch.SymInt) and len(symbols := size.node.expr.free_symbols) == 1:
                [symbol] = symbols
                self._names.setdefault(symbol, symbol_named(name).key)

    def declare(self, size: int | torch.SymInt, *, signed: bool = False) -> Dim:
        """A size that the caller supplies. Symbols with no name are numbered as they appear."""
        if isinstance(size, torch.SymInt):
            self._environment = size.node.shape_env
            values = size.node.shape_env.backed_var_to_val
            for symbol in sorted(size.node.expr.free_symbols - self._dims.keys(), key=str):
                negative = signed and size.node.shape_env.var_to_range[symbol].lower < 0
                free = self.free_name("s", len(self.hints), self._names.values())
                made = Symbol(self._names.get(symbol, free), -math.inf if negative else 0)
                self._dims[symbol] = made.value
                self.hints[made] = int(values.get(symbol, UNKNOWN_SIZE_HINT))
        return self.dim(size)

    def bind(self, size: torch.SymInt, value: Dim) -> None:
        """Gives a value to one of torch's symbols, until it is given another."""
        self._dims[size.node.expr] = value

    def dim(self, size: int | torch.SymInt | torch.SymBool) -> Dim:
        if isinstance(size, int):
            return size
        dim, node = self._convert(size.node.expr), size.node
        # Torch broadcasts a formula that it knows to be 1, such as `1 - max(0, 1 - length)`.
        may_be_one = isinstance(size, torch.SymInt) and node.hint == 1 and dim != 1
        if may_be_one and node.shape_env.bound_sympy(node.expr).is_singleton():
            self.require(_RELATIONS["=="](dim, 1), f"{dim} == 1")
            return 1
        return dim

    def whole(self, number: torch.SymFloat) -> Dim | None:
        """The integer, if the number is only that integer made a float."""
        expression = number.node.expr
        return self._convert(expression.args[0]) if type(expression).__name__ == "ToFloat" else None

    def settled(self, size: int | torch.SymInt, own: Dim) -> Dim:
        """Torch's form of a size that we derived too. A new symbol of torch's takes our form."""
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            self._dims.setdefault(size.node.expr, own)
        theirs = self.dim(size)
        if theirs != own:
            self.require(_RELATIONS["=="](own, theirs), f"{own} == {theirs}")
        return theirs

    def require_true(self, truth: bool | torch.SymBool) -> None:
        """Any symbol that is not known here is a stride or an offset."""
        known = self._dims.keys() - self.misjudged
        if not isinstance(truth, bool) and truth.node.expr.free_symbols <= known:
            self.require(self.dim(truth), self._text(truth.node.expr))

    def require_fact(self, fact: Any, *, from_two: bool = False) -> None:
        """A SymPy relation. With `from_two`, it need hold only where its sizes are at least 2."""
        fact = self._environment.replace(fact) if self._environment else fact
        # Any other symbol is a stride, and the runtime lays every input out as its example was.
        if fact.free_symbols and fact.free_symbols <= self._dims.keys() - self.misjudged:
            excuses = (1 - self._dims[x] for x in fact.free_symbols if from_two)
            self.require(reduce(maximum, excuses, self._convert(fact)), self._text(fact))

    def _text(self, fact: Any) -> str:
        return str(
            fact.xreplace({symbol: sympy.Symbol(f"{dim}") for symbol, dim in self._dims.items()})
        )

    def require_ranges(self, ranges: Mapping[Any, Any]) -> None:
        for expression, limits in ranges.items():
            if expression.free_symbols <= self._dims.keys() - self.misjudged:
                dim = self._convert(expression)
                # Torch reasons as if sizes were at least 2, yet lets 0 and 1 through, as we do.
                if limits.lower.is_Integer and limits.lower > 2:
                    self.conditions.append(at_most(int(limits.lower), dim))
                if limits.upper.is_Integer and limits.upper < 2**62:
                    self.conditions.append(at_most(dim, int(limits.upper)))

    def require_guard(self, code: str, inputs: Mapping[str, Dim]) -> None:
        """A guard of an exported program. Its text is parsed, never run."""
        text = code
        for access in sorted(inputs, key=len, reverse=True):
            text = text.replace(access, f"({inputs[access]})")
        self.require(_from_python(ast.parse(code, mode="eval").body, inputs), text)

    def _convert(self, expression: Any) -> Dim:
        kind, args = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if expression in self._dims:
            return self._dims[expression]
        if kind in ("BooleanTrue", "BooleanFalse"):
            return 0 if expression else -1
        if expression.is_Relational:
            return _RELATIONS[expression.rel_op](*map(self._convert, args))
        if kind in _FUNCTIONS:
            return reduce(_FUNCTIONS[kind], map(self._convert, args))
        if kind in ("Pow", "PowByNatural") and args[1].is_Integer and 0 < args[1] < 64:
            return reduce(operator.mul, [self._convert(args[0])] * int(args[1]))
        if kind == "Identity":
            return self._convert(args[0])
        if kind == "Not":
            return -1 - self._convert(args[0])
        if kind == "Abs":
            return choose(value := self._convert(args[0]), value, -value)
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            factor, rest = args[0].as_coeff_Mul()
            if type(rest).__name__ == "IntTrueDiv" and factor == 1:
                divide = ceil_divide if kind == "CeilToInt" else floor_divide
                return divide(*map(self._convert, rest.args))
            if type(rest).__name__ == "ToFloat" and factor > 0 and kind != "CeilToInt":
                return scaled(self._convert(rest.args[0]), float(factor))
        raise UnsupportedError(f"the size {expression} cannot be derived from the inputs")


def _from_python(tree: ast.expr, inputs: Mapping[str, Dim]) -> Dim:
    def each(*trees: ast.expr) -> list[Dim]:
        return [_from_python(child, inputs) for child in trees]

    text = ast.unparse(tree)
    match tree:
        case _ if text in inputs:
            return inputs[text]
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.Not() as op, operand=operand):
            return -each(operand)[0] - isinstance(op, ast.Not)
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(n))) if 0 < n < 64:
            return reduce(operator.mul, each(left) * n)
        case ast.BinOp(left=left, op=op, right=right) if type(op).__name__ in _FUNCTIONS:
            return _FUNCTIONS[type(op).__name__](*each(left, right))
        case ast.BoolOp(op=op, values=values):
            return reduce(_FUNCTIONS[type(op).__name__], each(*values))
        case ast.Compare(left=left, ops=relations, comparators=rest):
            sides = each(left, *rest)
            names = (_AST_RELATIONS[type(relation).__name__] for relation in relations)
            return reduce(minimum, (_RELATIONS[n](*sides[i : i + 2]) for i, n in enumerate(names)))
        case ast.Call(func=ast.Name(id="max" | "min" as name), args=args):
            return reduce(_FUNCTIONS[name], each(*args))
        case ast.Call(func=ast.Attribute(attr="trunc" | "floor"), args=[ast.BinOp() as scaling]):
            match scaling:
                case ast.BinOp(ast.Constant(float(factor)), ast.Mult(), ast.Call(args=[size])):
                    return scaled(each(size)[0], factor)
                case ast.BinOp(left, ast.Div(), right):
                    return floor_divide(*each(left, right))
    raise UnsupportedError(f"the guard on {text} cannot be checked")
