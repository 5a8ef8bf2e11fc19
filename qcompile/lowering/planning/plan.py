"""The plan of a call: a tree of kernels and branches, and where each tensor lies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import Symbol
from qcompile.lowering.planning.arena import Arena
from qcompile.lowering.planning.kernel import LoweredKernel
from qcompile.lowering.planning.weights import Weights
from qcompile.lowering.planning.writes import memory_of


@dataclass(frozen=True)
class Arm:
    region: Graph
    steps: list[Step]


@dataclass(frozen=True)
class Conditional:
    """Runs the first arm if `choice` holds 1, and else the second."""

    node: Node
    choice: Node
    arms: tuple[Arm, ...]


Step = LoweredKernel | Conditional


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """Each conditional, and then its arms in turn."""
    for step in steps:
        yield step
        for arm in step.arms if isinstance(step, Conditional) else ():
            yield from flattened(arm.steps)


def kernels_of(steps: Iterable[Step]) -> list[LoweredKernel]:
    return [step for step in flattened(steps) if isinstance(step, LoweredKernel)]


@dataclass(frozen=True)
class Stage:
    """Steps whose sizes are all known before the first runs. A measured size ends a stage."""

    steps: list[Step]
    arena: Arena
    measures: tuple[Symbol, Node] | None

    @property
    def scratch_bytes(self) -> int:
        """For each thread. The arena starts with these blocks."""
        launches = (x for kernel in kernels_of(self.steps) for x in kernel.launches)
        return max((launch.scratch_bytes for launch in launches), default=0)


@dataclass(frozen=True)
class Plan:
    graph: Graph
    stages: list[Stage]
    outputs: list[Node]  # for each output of the graph, the node that is written there
    aliases: Aliases
    weights: Weights

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage.steps]


class Aliases(dict[Node, Node]):
    """A region's inputs lie where its operands do, and its outputs where its op's results do."""

    def home(self, node: Node) -> Node:
        """The node that owns this one's memory."""
        while node in self:
            node = self[node]
        return memory_of(node)
