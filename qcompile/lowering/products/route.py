"""A route is one way to compute a matmul or a convolution. Each back end has a table of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from qcompile.ir import ops
from qcompile.ir.graph import Fusion, Graph, Node, Op
from qcompile.ir.polynomial import Substitution
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.products.problem import Problem, Shared
from qcompile.lowering.products.subnormals import without_subnormal_weights
from qcompile.lowering.weights.plain_ops import spelled_out
from qcompile.lowering.weights.tables import narrow_lookups


class Route(ABC):
    name: str
    # `cost` is never below this, so a route that cannot win is not asked.
    least_cost: float

    @abstractmethod
    def accepts(self, problem: Problem) -> bool:
        """Whether the route computes this product rightly, however slowly."""

    def cost(self, problem: Problem) -> float:
        """The estimated time, where 1 is that of the back end's most general route."""
        return self.least_cost

    @abstractmethod
    def pack(self, problem: Problem) -> Node:
        """The product again, as nodes over the operands that the route's kernels read.

        Padding, widening and packing are ordinary nodes. Those of constants are evaluated here,
        and the others become kernels or join an epilogue.
        """

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        """Writes the kernel of a `RoutedOp` that `pack` made."""
        raise NotImplementedError


@dataclass(frozen=True)
class RoutedOp(Op):
    """An op that only its route can lower."""

    fusion = Fusion.PRODUCT
    lowering = "route"

    route: Route


def lower_routed(builder: KernelBuilder, node: Node) -> None:
    assert isinstance(node.op, RoutedOp)
    node.op.route.emit(builder, node)


def cheapest(routes: Sequence[Route], problem: Problem) -> Route:
    best, lowest = None, math.inf
    for route in sorted(routes, key=lambda route: route.least_cost):
        if (
            route.least_cost <= lowest
            and route.accepts(problem)
            and (cost := route.cost(problem)) <= lowest
        ):
            best, lowest = route, cost
    assert best is not None, f"no route accepts {problem.node}"
    return best


def prepare_products(model: Graph, routes: Sequence[Route]) -> tuple[Graph, set[Node]]:
    """Also gives the nodes that must be stored, because a product reads them many times."""
    shared = Shared(Substitution(model.hints), set())

    def routed(_: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.Contraction):
            return node
        problem = Problem(without_subnormal_weights(node), shared)
        return cheapest(routes, problem).pack(problem)

    def prepared(graph: Graph) -> Graph:
        graph = graph.map_nodes(routed)
        lookups = narrow_lookups(graph, shared.packed)

        def decoded(old: Node, node: Node) -> Node:
            """For the weights that no route has taken."""
            if old in lookups:
                node = lookups[old](node.inputs[1])
            elif isinstance(node.op, ops.DecodeWeights | ops.Unpack):
                node = spelled_out(node)
            shared.stored.update([node] * (old in shared.stored))
            return node

        return graph.map_nodes(decoded)

    return model.map_graphs(prepared), shared.stored
