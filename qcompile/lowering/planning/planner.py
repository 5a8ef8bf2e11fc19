"""Orders the kernels, and gives every tensor a home."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, Op, topological
from qcompile.ir.polynomial import Substitution
from qcompile.ir.views import without_reshapes
from qcompile.lowering.planning.arena import plan_arena
from qcompile.lowering.planning.fusion import is_given
from qcompile.lowering.planning.kernel import LoweredKernel
from qcompile.lowering.planning.plan import (
    Aliases,
    Arm,
    Carried,
    Conditional,
    Dispatch,
    Plan,
    Repetition,
    Stage,
    Step,
    flattened,
    written,
)
from qcompile.lowering.planning.weights import plan_weights
from qcompile.lowering.planning.writes import fuse, in_place_outputs
from qcompile.progress import with_progress

# Takes a stored node, the nodes that hold its results, and all the nodes that are stored.
Lower = Callable[[Node, Sequence[Node], Container[Node]], LoweredKernel]


class _Scope:
    """Plans one graph: the model's, or a region."""

    def __init__(
        self,
        graph: Graph,
        required: set[Node],
        typical: Substitution,
        lower: Lower,
        aliases: Aliases,
    ) -> None:
        self._fused = fuse(graph, required, typical)
        self.graph, self._lower, self._aliases = self._fused.graph, lower, aliases
        self._inner = partial(
            _Scope, required=required, typical=typical, lower=lower, aliases=aliases
        )
        self._done: set[Node] = set()

    def steps_for(self, roots: Sequence[Node]) -> list[Step]:
        """Those that no earlier call has planned."""
        stored = self._fused.stored
        needed = [x for x in topological(roots, self._done, self._fused.earlier) if x in stored]
        self._done.update(needed)
        makers = [node for node in needed if not isinstance(node.op, ops.Result)]
        return [self._step(node) for node in with_progress(makers, len(makers), "scheduling")]

    def fresh_outputs(self) -> list[Node]:
        """For each output, a node whose kernel is still to be planned, and so can write there."""
        outputs, in_place = list[Node](), dict(in_place_outputs(self.graph))
        taken = set(self._done)
        for at, output in enumerate(self.graph.outputs):
            node = without_reshapes(output)
            if at not in in_place and (is_given(node) or node in taken):
                node = ops.Reshape(node.shape)(node)
                self._fused.stored.add(node)
            outputs.append(node)
            taken.add(node)
        return outputs

    def _step(self, node: Node) -> Step:
        if not node.is_tuple:
            return self._lower(node, [node], self._fused.stored)
        used = {x.op: x for x in self.graph.users[node]}
        self._done.update(used.values())
        results = [used.get(x.op, x) for x in build.results(node)]
        wanted = {at: x for at, x in enumerate(results) if x.op in used}
        operands = list(map(without_reshapes, node.inputs))
        if isinstance(node.op, ops.If):
            arms = (self._arm(x, operands[1:], wanted)[0] for x in node.op.regions)
            return Conditional(node, operands[0], tuple(arms))
        if isinstance(node.op, ops.Loop):
            return self._repetition(node, operands, wanted)
        if isinstance(node.op, ops.Experts):
            planned = [self._arm(x, operands[1:], wanted) for x in node.op.regions]
            writers = [outputs[0] for _, outputs in planned]
            ends, matrix = operands[:2]
            return Dispatch(node, tuple(x for x, _ in planned), ends, matrix, results[0], writers)
        return self._lower(node, results, self._fused.stored)

    def _arm(
        self, region: Graph, operands: Sequence[Node], results: Mapping[int, Node]
    ) -> tuple[Arm, list[Node]]:
        """Also gives the nodes that write the results."""
        scope = self._inner(replace(region, outputs=tuple(region.outputs[at] for at in results)))
        outputs = scope.fresh_outputs()
        self._aliases.update(zip(region.inputs, operands, strict=True))
        self._aliases.update(zip(outputs, results.values(), strict=True))
        return Arm(scope.graph, scope.steps_for(outputs)), outputs

    def _repetition(self, node: Node, operands: list[Node], wanted: Mapping[int, Node]) -> Step:
        op = node.op
        assert isinstance(op, ops.Loop)
        count, results = op.states, build.results(node)
        stacks = {at - 1: x for at, x in wanted.items() if at > count}
        # A state that is also stacked is read from its row. Any other has two buffers.
        made = list(map(without_reshapes, op.body.outputs))
        rows = {made[at]: at for at in stacks}
        places = [rows.get(made[at], at) for at in range(count)]
        buffers = [
            (x.op(node), x.op(node)) if places[at] == at else ()
            for at, x in enumerate(results[1 : 1 + count])
        ]
        homes = {at: pair[0] for at, pair in enumerate(buffers) if pair} | stacks
        body, outputs = self._arm(op.body, operands, homes)
        writers = dict(zip(homes, outputs, strict=True))
        last = tuple(x.op() for x in op.body.inputs[:count])
        closing = Graph(last, (ops.Size(op.step.value)(), *last))
        end, _ = self._arm(
            closing, operands[:count], {at: x for at, x in wanted.items() if at <= count}
        )
        readers = zip(op.body.inputs, last, strict=False)
        states = list(map(Carried, operands, readers, map(writers.__getitem__, places), buffers))
        return Repetition(node, (body, end), states, {writers[at]: x for at, x in stacks.items()})


def make_plan(graph: Graph, required: set[Node], lower: Lower, sources: Container[Op]) -> Plan:
    """`required` are nodes that must be stored. Others may hold the constants in `sources`."""
    typical, aliases = Substitution(graph.hints), Aliases()
    scope = _Scope(graph, required, typical, lower, aliases)
    measured = [(symbol, without_reshapes(node)) for symbol, node in scope.graph.measured_sizes]
    groups = [scope.steps_for([node]) for _, node in measured]
    outputs = scope.fresh_outputs()
    groups.append(scope.steps_for(outputs))

    # Only one arm of a conditional runs, so taking them in turn lets them share memory.
    orders = [list(flattened(steps)) for steps in groups]
    last_use: dict[Node, tuple[int, int]] = {}
    for stage, order in enumerate(orders):
        uses = [(time, node) for time, step in enumerate(order) for node in _touched(step)]
        uses += _kept_throughout(order)
        uses += ((len(order), node) for _, node in measured[stage : stage + 1])
        uses.sort(key=itemgetter(0))
        last_use |= {aliases.home(node): (stage, time) for time, node in uses}

    stages, results = [], set(outputs)
    for stage, order in enumerate(orders):
        lifetimes: dict[Node, range] = {}
        for time, step in enumerate(order):
            for node in map(aliases.home, written(step)):
                if node not in results and node not in lifetimes and not is_given(node):
                    last_stage, end = last_use[node]
                    lifetimes[node] = range(time, 1 + (end if last_stage == stage else len(order)))
        measures = measured[stage] if stage < len(measured) else None
        stages.append(Stage(groups[stage], plan_arena(lifetimes, typical), measures))
    weights = plan_weights((x for x in last_use if isinstance(x.op, ops.Constant)), sources)
    return Plan(scope.graph, stages, outputs, aliases, weights)


def _touched(step: Step) -> list[Node]:
    if isinstance(step, Conditional):
        return [step.choice]
    if not isinstance(step, LoweredKernel):
        return [*map(without_reshapes, step.node.inputs), *written(step)]
    arguments = (x for launch in step.launches for x in launch.arguments)
    return [*(x for x in arguments if isinstance(x, Node)), *step.results]


def _kept_throughout(order: Sequence[Step]) -> Iterator[tuple[int, Node]]:
    """A region that runs again, or later, needs its op's operands until the last run ends."""
    for time, step in enumerate(order):
        if isinstance(step, Repetition | Dispatch):
            end = time + sum(1 for _ in flattened([step])) - 1
            yield from ((end, node) for node in _touched(step))
