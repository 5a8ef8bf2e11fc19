"""Applies rules until none matches, and merges equal nodes on the way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from qcompile.ir.graph import Graph, Node, Op, coming_from

# Returns a node of the same type and value, or None to decline. Its operands are already rewritten.
Rule = Callable[[Node], Node | None]
_Key = tuple[Op, tuple[Node, ...]]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    return graph.map_graphs(partial(_rewrite_nodes, rules=rules))


def _rewrite_nodes(graph: Graph, rules: Sequence[Rule]) -> Graph:
    done: dict[Node, Node] = {}
    merged: dict[_Key, Node] = {}
    replaced: dict[Node, tuple[_Key, Node]] = {}

    def replacement_for(node: Node) -> Node | None:
        with coming_from(node.origin):
            for rule in rules:
                if (result := rule(node)) is not None:
                    assert result.type == node.type, f"{rule} turned {node} into {result}"
                    return result
        return None

    def finish(root: Node) -> Node:
        stack = [root]  # not recursion: models are deeper than Python's stack
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif node in replaced:
                key, result = replaced.pop(node)
                done[node] = merged[key] = done[result]
            elif missing := [operand for operand in node.inputs if operand not in done]:
                stack.extend(reversed(missing))
            elif (key := (node.op, tuple(done[operand] for operand in node.inputs))) in merged:
                done[node] = merged[key]
            else:
                current = node.with_inputs(*key[1])
                if (other := replacement_for(current)) is None:
                    done[node] = done[current] = merged[key] = current
                else:
                    replaced[node] = key, other
                    stack.append(other)
        return done[root]

    return graph.map_roots(finish)
