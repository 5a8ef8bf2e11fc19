"""Orders the kernels around writes in place: a value is read before it is overwritten."""

from __future__ import annotations

from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, topological
from qcompile.ir.polynomial import Substitution
from qcompile.ir.views import without_reshapes
from qcompile.lowering.planning.fusion import is_given, stored_nodes


@dataclass(frozen=True)
class Fused:
    graph: Graph
    stored: set[Node]
    earlier: dict[Node, list[Node]]  # for each write, the other kernels that must precede it


def memory_of(node: Node) -> Node:
    """The input that a write changes."""
    while isinstance(node.op, ops.Write):
        node = node.inputs[0]
    return node


def in_place_outputs(graph: Graph) -> tuple[tuple[int, int], ...]:
    return tuple(
        (output, position)
        for output, position in graph.updates
        if isinstance(graph.outputs[output].op, ops.Write)
        and memory_of(graph.outputs[output]) is graph.inputs[position]
    )


def _copy(node: Node) -> Node:
    return ops.Cast(node.dtype)(node)


def fuse(graph: Graph, required: set[Node], typical: Substitution) -> Fused:
    """`required` are nodes that must be stored."""
    if not (in_place := dict(in_place_outputs(graph))):
        return Fused(graph, stored_nodes(graph, required, typical), {})
    written = {graph.inputs[position] for position in in_place.values()}
    outputs = (
        _copy(node) if at not in in_place and memory_of(without_reshapes(node)) in written else node
        for at, node in enumerate(graph.outputs)
    )
    graph = replace(graph, outputs=tuple(outputs))
    while True:
        writes = [node for node in graph.nodes if isinstance(node.op, ops.Write)]
        checks = [node for node in graph.nodes if node.op.may_fail]
        stored = stored_nodes(graph, {*required, *checks, *writes}, typical)
        checks = _before_any_write(graph, checks)
        rereading = [x.inputs[1] for x in writes if x.inputs[0] in _reads(x, stored)]
        stored = stored_nodes(graph, {*stored, *rereading}, typical) if rereading else stored
        reads = {node: _reads(node, stored) for node in graph.nodes if node in stored}
        earlier = {x: [*checks, *(k for k in reads if x.inputs[0] in reads[k])] for x in writes}
        order = {
            k: [*reads[k], *earlier[k], k.inputs[0]] if k in earlier else reads[k] for k in reads
        }
        try:
            TopologicalSorter(order).prepare()
        except CycleError as error:
            cycle = error.args[1]
            write = next(
                b for a, b in pairwise(cycle) if b in earlier and b.inputs[0] in reads.get(a, ())
            )
            graph, required = _with_snapshot(graph, required, write)
        else:
            return Fused(graph, stored, earlier)


def _before_any_write(graph: Graph, checks: list[Node]) -> list[Node]:
    """Only a decoder has others, and a failure leaves no harm in its cache."""
    later: set[Node] = set()
    for node in graph.nodes:
        later.update([node] * (isinstance(node.op, ops.Write) or not later.isdisjoint(node.inputs)))
    return [node for node in checks if node not in later]


def _reads(kernel: Node, stored: set[Node]) -> set[Node]:
    operands = kernel.inputs[isinstance(kernel.op, ops.Write) :]
    inside = topological(operands, stored)
    return {
        x
        for x in (*operands, *(x for node in inside for x in node.inputs))
        if x in stored or is_given(x)
    }


def _with_snapshot(graph: Graph, required: set[Node], write: Node) -> tuple[Graph, set[Node]]:
    """A value that is still needed after the write is copied first."""
    overwritten, kept = write.inputs[0], set[Node]()

    def rebuilt(old: Node, node: Node) -> Node:
        if isinstance(old.op, ops.Write) and old.inputs[0] is overwritten:
            node = node.with_inputs(node.inputs[0].inputs[0], *node.inputs[1:])
        node = _copy(node) if old is overwritten else node
        if old is overwritten or old in required:
            kept.add(node)
        return node

    return graph.map_nodes(rebuilt), kept
