"""Cuts the encoder off a traced step. Its keys and values are then read like any of a cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qcompile.errors import UnsupportedError
from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, coming_from, substituted, topological
from qcompile.ir.polynomial import Dim, Substitution, symbols_of
from qcompile.passes.sequences.positions import offsets_of, resized


class Source:
    """In `step`, a source has its greatest length. Attention must stop at its real one."""

    def __init__(self, graph: Graph, most: int) -> None:
        self._graph, self._given = graph, graph.inputs[1]
        self._symbols = frozenset().union(*map(symbols_of, self._given.shape))
        found = [x for x in graph.nodes if isinstance(x.op, ops.FromSource)]
        self.length: Dim = found[0].shape[2]
        self._stand_ins = {x: ops.Input(-2 - at, x.type)() for at, x in enumerate(found)}
        sizes, done = Substitution(dict.fromkeys(self._symbols, most)), dict[Node, Node]()
        if any(x.shape[2] != self.length for x in found) or sizes(self.length) != most:
            raise UnsupportedError("the length of the encoder's result is not known")
        for node, stand_in in self._stand_ins.items():
            with coming_from(node.origin):
                done[node] = ops.History(most - self.length, role=None)(stand_in)
        for node in topological(graph.roots, done):
            if node is self._given or any(offsets_of(node, x) for x in self._symbols):
                raise UnsupportedError(f"{node.origin} reads the source outside attention")
            with coming_from(node.origin):
                done[node] = resized(node, sizes, [done[x] for x in node.inputs])
        self.step = replace(
            graph.map_roots(done.__getitem__),
            inputs=graph.inputs[:1],
            given_sizes=graph.given_sizes[:2],
            conditions=tuple(replace(x, margin=sizes(x.margin)) for x in graph.conditions),
        )

    def encoder(self, pages: Sequence[Node]) -> Graph:
        """It gives the source's length, and then these."""
        graph, own = self._graph, ops.Input(0, self._given.type)()
        real = {stand_in: node.inputs[0] for node, stand_in in self._stand_ins.items()}
        whole = Graph((), (ops.Size(self.length)(), *(substituted(x, real) for x in pages)))
        return Graph(
            (own,),
            whole.map_nodes(lambda old, node: own if old is self._given else node).outputs,
            graph.given_sizes[2:],
            conditions=tuple(x for x in graph.conditions if symbols_of(x.margin) <= self._symbols),
            hints={x: size for x, size in graph.hints.items() if x in self._symbols},
        )
