"""Whole-graph rules. The rule of each single op is checked when its node is made."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.arithmetic import is_nonnegative
from qcompile.ir.graph import Condition, Graph
from qcompile.ir.polynomial import Dim, symbols_of
from qcompile.ir.regions import own_sizes
from qcompile.ir.types import I64, TensorType, expect


def verify(model: Graph) -> None:
    known = {symbol for symbol, _ in model.measured_sizes}
    known = known.union(*(symbols_of(formula) for formula, _ in model.given_sizes))
    known |= own_sizes(model)
    for symbol, node in model.measured_sizes:
        expect(node.type == TensorType(I64, ()), f"{symbol} must be measured by an int64 scalar")
    for graph in model.graphs():
        expect(not any(x.is_tuple for x in graph.outputs), "an output must be one tensor")
        for node in graph.nodes:
            declared = not isinstance(node.op, ops.Input) or node in graph.inputs
            expect(declared, f"{node} is not among the graph's inputs")
            picks = isinstance(node.op, ops.Result) or not any(x.is_tuple for x in node.inputs)
            expect(picks, f"{node} must pick one result of its operand")
            unknown = frozenset().union(*map(symbols_of, node.shape)) - known
            expect(
                not unknown, f"nothing gives the size {min(unknown, key=str, default='')} of {node}"
            )


def size_conditions(graph: Graph) -> tuple[Condition, ...]:
    """All that sizes must satisfy for this graph to run, less what holds for any sizes.

    A region's own conditions apply only when it runs, so they are not among these.
    """
    conditions = list(graph.conditions)
    for node in graph.nodes:
        conditions += node.op.conditions(*(operand.type for operand in node.inputs))
        conditions += (Condition(dim, f"{dim} >= 0") for dim in node.shape)
    open_conditions: dict[Dim, Condition] = {}
    for condition in conditions:
        if condition.margin not in open_conditions and not is_nonnegative(condition.margin):
            expect(not isinstance(condition.margin, int), f"the graph needs {condition.text}")
            open_conditions[condition.margin] = condition
    return tuple(open_conditions.values())
