"""Makes closed regions from nodes that refer to an outer graph, and opens them again."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, topological
from qcompile.ir.polynomial import Symbol


def on_operands(region: Graph, operands: Sequence[Node]) -> tuple[Node, ...]:
    """The region's outputs, computed from these nodes in place of its inputs."""
    given = dict(zip(region.inputs, operands, strict=True))
    return region.map_nodes(given.get).outputs


def closed(bodies: Sequence[Graph], outside: Container[Node]) -> tuple[list[Node], list[Graph]]:
    """The outside nodes that the bodies use, and the bodies as regions that take those.

    Any inputs that a body has stay its first.
    """
    used = (
        x
        for body in bodies
        for nodes in (body.outputs, *(node.inputs for node in topological(body.outputs, outside)))
        for x in nodes
    )
    operands = list(dict.fromkeys(x for x in used if x in outside))
    regions = []
    for body in bodies:
        done = {x: ops.Input(at, x.type)() for at, x in enumerate([*body.inputs, *operands])}
        inputs = tuple(done.values())
        for node in topological(body.outputs, done):
            done[node] = node.with_inputs(*(done[x] for x in node.inputs))
        regions.append(replace(body, inputs=inputs, outputs=tuple(done[x] for x in body.outputs)))
    return operands, regions


def own_sizes(model: Graph) -> set[Symbol]:
    """The sizes that exist only within regions."""
    controls = (node.op for node in model.all_nodes() if isinstance(node.op, ops.Control))
    return {symbol for op in controls for symbol in op.own_sizes}


def with_own_nodes(model: Graph) -> Graph:
    """Regions may share constants and what is made of them. Afterwards no two graphs do."""
    return model.map_graphs(
        lambda graph: graph if graph is model else graph.map_nodes(lambda _, x: x.op(*x.inputs))
    )
