"""The plan of a call: a tree of kernels, branches and loops, and where each tensor lies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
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


@dataclass(frozen=True, eq=False)
class Carried:
    """A state of a loop. Each step reads what the last one wrote, and writes the other buffer."""

    first: Node
    readers: tuple[Node, ...]
    writer: Node
    buffers: tuple[Node, ...]  # none if the writer is a row of a stack


@dataclass(frozen=True)
class Repetition:
    """Runs the first arm at each step of a loop. The second then writes the last states."""

    node: Node
    arms: tuple[Arm, Arm]
    states: list[Carried]
    stacks: dict[Node, Node]  # for each row that the body writes, the result that it is a row of


@dataclass(frozen=True)
class Dispatch:
    """Runs each arm on its own rows of `matrix`, and of `result`."""

    node: Node
    arms: tuple[Arm, ...]
    ends: Node
    matrix: Node
    result: Node
    writers: list[Node]  # of each arm's rows


Step = LoweredKernel | Conditional | Repetition | Dispatch


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step, and then its arms in turn."""
    for step in steps:
        yield step
        for arm in () if isinstance(step, LoweredKernel) else step.arms:
            yield from flattened(arm.steps)


def written(step: Step) -> Sequence[Node]:
    """What needs memory from this step on."""
    if isinstance(step, Repetition):
        return [*(x for state in step.states for x in state.buffers), *step.stacks.values()]
    if isinstance(step, Dispatch):
        return [step.result]
    return step.results if isinstance(step, LoweredKernel) else ()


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
    """A region's inputs lie where its operands do, and its outputs where its op's results do.

    A node whose address changes from run to run of its region has a home too, which it may not
    start at.
    """

    def home(self, node: Node) -> Node:
        """The node that owns this one's memory."""
        while node in self:
            node = self[node]
        return memory_of(node)
