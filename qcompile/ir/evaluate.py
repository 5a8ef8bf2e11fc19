"""Runs a graph in NumPy: the definition of what every pass and kernel must preserve."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from qcompile.ir import ops
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Graph, Node, Op, topological
from qcompile.ir.polynomial import Atom, Dim, Substitution, atoms_of, coefficient, symbols_of
from qcompile.ir.types import Array

# The source framework's own versions of the approximate functions, by name.
Functions = Mapping[str, Callable[..., Array]]
_ALWAYS_EVALUATED_ELEMENTS, _MOST_EXPANSION = 2**27, 64


# Stands between a node and its evaluation: takes the node, a way to compute it, and its operands.
Interceptor = Callable[[Node, Callable[..., Any], Sequence[Any]], Any]


def evaluate_nodes(
    roots: Sequence[Node],
    known: Mapping[Node, Array],
    sizes: Mapping[Atom, int] | None = None,
    functions: Functions | None = None,
    intercept: Interceptor | None = None,
) -> list[Array]:
    def call(region: Graph, operands: Sequence[Array], own: Mapping[Atom, int]) -> list[Array]:
        given = dict(zip(region.inputs, operands, strict=True))
        return evaluate_nodes(region.outputs, given, {**(sizes or {}), **own}, functions, intercept)

    def computing(op: Op) -> Callable[..., Any]:
        if functions and isinstance(op, ops.Math) and op.function in functions:
            return functions[op.function]
        return (
            partial(op.run, call, substitution)
            if isinstance(op, ops.Control)
            else partial(op.evaluate, substitution)
        )

    values: dict[Node, Any] = dict(known)
    substitution = Substitution(sizes or {})
    order = topological(roots, known)
    last_user = {operand: node for node in order for operand in node.inputs}
    kept = set(roots)
    with np.errstate(all="ignore"):
        for node in order:
            compute, operands = computing(node.op), [values[operand] for operand in node.inputs]
            values[node] = intercept(node, compute, operands) if intercept else compute(*operands)
            for operand in set(node.inputs):
                if last_user[operand] is node and operand not in kept:
                    del values[operand]
    return [values[root] for root in roots]


def solve_sizes(given: Iterable[tuple[Dim, Dim]]) -> dict[Atom, Dim]:
    """Values for the symbols, from pairs of a formula and its value. Nothing is checked."""
    solved: dict[Atom, Dim] = {}
    pending = list(given)
    while True:
        before = len(solved)
        for formula, value in pending:
            unknown = [symbol for symbol in symbols_of(formula) if symbol not in solved]
            if len(unknown) == 1 and unknown[0] in atoms_of(formula):
                factor = coefficient(formula, unknown[0])
                rest = formula - factor * unknown[0].value
                if isinstance(factor, int) and factor > 0 and unknown[0] not in symbols_of(rest):
                    solved[unknown[0]] = floor_divide(
                        value - Substitution({x: solved[x] for x in symbols_of(rest)})(rest), factor
                    )
        if len(solved) == before:
            return solved


def sizes_of_call(
    graph: Graph,
    known: Mapping[Node, Array],
    given_sizes: Sequence[int],
    functions: Functions | None = None,
) -> dict[Atom, int]:
    formulas = (formula for formula, _ in graph.given_sizes)
    solved = solve_sizes(zip(formulas, given_sizes, strict=True))
    sizes = {symbol: Substitution({}).integer(value) for symbol, value in solved.items()}
    for symbol, node in graph.measured_sizes:
        sizes[symbol] = int(evaluate_nodes([node], known, sizes, functions)[0])
    return sizes


def known_value(node: Node, given: Mapping[Node, Array] | None = None) -> Array | None:
    """The node's value, if it depends on no symbolic size, and on no input but those given.

    None also where a few numbers stand for a huge tensor, which is left for a call to compute.
    """
    if not given and node.depends_on_input:
        return None
    given = given or {}
    pending, seen = [node], {node}
    stored, largest = sum(x.size for x in given.values()), 0
    while pending:
        step = pending.pop()
        if step in given:
            continue
        size = step.type.size
        if isinstance(step.op, ops.Input | ops.Size | ops.Control) or any(
            map(symbols_of, step.shape)
        ):
            return None
        assert isinstance(size, int)
        stored, largest = stored + size * isinstance(step.op, ops.Constant), max(largest, size)
        pending += (x for x in step.inputs if x not in seen)
        seen.update(step.inputs)
    if largest > max(_ALWAYS_EVALUATED_ELEMENTS, _MOST_EXPANSION * stored):
        return None
    try:
        return evaluate_nodes([node], given)[0]
    except KeyError:  # an attribute is symbolic
        return None


def precomputed(node: Node) -> Node:
    """A constant, if the node depends on no input and no symbolic size."""
    known = known_value(node)
    return node if known is None else ops.Constant(known)()
