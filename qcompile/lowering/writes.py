"""Orders the kernels around writes in place: a value is read before it is overwritten."""

from __future__ import annotations

from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, topological
from qcompile.lowering.fusion import is_given, stored_nodes, without_reshapes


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


def fuse(graph: Graph, required: set[Node]) -> Fused:
    """`required` are nodes that must be stored."""
    if not (in_place := dict(in_place_outputs(graph))):
        return Fused(graph, stored_nodes(graph, required), {})
    written = {graph.inputs[position] for position in in_place.values()}
    outputs = (
        _copy(node) if at not in in_place and memory_of(without_reshapes(node)) in written else node
        for at, node in enumerate(graph.outputs)
    )
    graph = replace(graph, outputs=tuple(outputs))
    while True:
        writes = [node for node in graph.nodes if isinstance(node.op, ops.Write)]
        checks = [node for node in graph.nodes if isinstance(node.op, ops.CheckIndex)]
        stored = stored_nodes(graph, {*required, *checks, *writes})
        rereading = [x.inputs[1] for x in writes if x.inputs[0] in _reads(x, stored)]
        stored = stored_nodes(graph, {*stored, *rereading}) if rereading else stored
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
    old, done = write.inputs[0], dict[Node, Node]()
    for node in graph.nodes:
        operands = [done[operand] for operand in node.inputs]
        if isinstance(node.op, ops.Write) and node.inputs[0] is old:
            operands[0] = done[old].inputs[0]
        done[node] = node.with_inputs(*operands)
        done[node] = _copy(done[node]) if node is old else done[node]
    return graph.map_roots(done.__getitem__), {done[x] for x in (*required, old) if x in done}
