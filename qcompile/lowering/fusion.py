"""Decides which nodes are stored in memory. Every other node is computed where it is read."""

from __future__ import annotations

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.ops.elementwise import APPROXIMATE
from qcompile.ir.polynomial import Substitution

# Past these, a chain continues in another kernel.
MOST_FUSED_DEPTH = 48
_MOST_FUSED_NODES = 400
# In units of one cheap vector operation.
_WORTH_RECOMPUTING = 4
_EXPENSIVE = 12


def without_reshapes(node: Node) -> Node:
    """The node that has the same bytes."""
    while isinstance(node.op, ops.Reshape):
        node = node.inputs[0]
    return node


def is_given(node: Node) -> bool:
    return isinstance(node.op, ops.Input | ops.Constant)


def stored_nodes(graph: Graph) -> set[Node]:
    stored = {without_reshapes(root) for root in graph.roots}
    stored |= {
        node
        for node in graph.nodes
        if isinstance(node.op, ops.Scatter | ops.Positions | ops.Reduce)
    }
    stored = {node for node in stored if not is_given(node)}
    _store_what_is_reused(graph, stored)
    _limit_kernel_size(graph, stored)
    return stored


def _own_cost(node: Node) -> int:
    if isinstance(node.op, ops.Math):
        return _EXPENSIVE if node.op.function in APPROXIMATE else 1
    return 2 if isinstance(node.op, ops.Quantize) else 0


def _store_what_is_reused(graph: Graph, stored: set[Node]) -> None:
    """Moves and rescales cost nothing here, so a chain of them is never cut."""
    hinted = Substitution(graph.hints)
    cost: dict[Node, int] = {}
    for node in graph.nodes:
        inlined = (cost[operand] for operand in set(node.inputs) if operand not in stored)
        cost[node] = min(_own_cost(node) + sum(inlined), _EXPENSIVE)
    kernels: dict[Node, set[Node]] = {}
    for node in reversed(graph.nodes):
        readers = set().union(*(kernels[user] for user in graph.users[node]))
        if _own_cost(node) and node not in stored and node.rank:
            size = hinted.integer(node.type.size)
            spread = any(hinted.integer(reader.type.size) >= 4 * size for reader in readers)
            shared = len(readers) > 1
            if (shared and cost[node] > _WORTH_RECOMPUTING) or (
                spread and cost[node] >= _EXPENSIVE
            ):
                stored.add(node)
        kernels[node] = {node} if node in stored else readers


def _limit_kernel_size(graph: Graph, stored: set[Node]) -> None:
    depth: dict[Node, int] = {}
    size: dict[Node, int] = {}
    for node in graph.nodes:
        inlined = [operand for operand in node.inputs if operand not in stored]
        depth[node] = 1 + max((depth[operand] for operand in inlined), default=0)
        size[node] = 1 + sum(size[operand] for operand in inlined)
        if depth[node] >= MOST_FUSED_DEPTH or size[node] >= _MOST_FUSED_NODES:
            stored.add(node)
