"""Ops that run regions, and the op that reads one of several results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from qcompile.ir.arithmetic import choose
from qcompile.ir.graph import Accuracy, Condition, Fusion, Graph, Node, Op, at_most
from qcompile.ir.polynomial import Atom, Dim, Substitution, Symbol, symbols_of
from qcompile.ir.types import I64, Array, TensorType, TupleType, expect

# Evaluates a region, given its operands and the values of its op's own sizes.
RegionCall = Callable[[Graph, Sequence[Array], Mapping[Atom, int]], list[Array]]


@dataclass(frozen=True)
class Result(Op):
    """One result of its operand."""

    fusion = Fusion.ALONE

    index: int

    def infer(self, *operands: TensorType) -> TensorType:
        (source,) = operands
        members = source.members if isinstance(source, TupleType) else ()
        expect(0 <= self.index < len(members), f"{source} has no result {self.index}")
        return members[self.index]

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return operands[0][self.index]


@dataclass(frozen=True)
class Control(Op):
    """An op that runs regions. Its operands are in memory, and its results are fresh."""

    fusion = Fusion.ALONE
    may_fail = True

    @property
    def own_sizes(self) -> Mapping[Symbol, Dim]:
        """The sizes that exist only within its regions, each with its greatest value."""
        return {}

    @property
    def fixed_operands(self) -> slice:
        """Those that every run of a region takes whole, as its last inputs."""
        raise NotImplementedError

    def accuracy(self, *operands: TensorType) -> Accuracy:
        inner = (node.accuracy for region in self.regions for node in region.nodes)
        return max(inner, default=Accuracy.EXACT)

    def run(self, call: RegionCall, sizes: Substitution, *operands: Array) -> list[Array]:
        """Evaluates the op, given a way to evaluate a region."""
        raise NotImplementedError


@dataclass(frozen=True)
class If(Control):
    """Operands: an int64 scalar that is 1 or 0, and then the inputs of both regions."""

    then: Graph
    otherwise: Graph
    # The first operand as a size. It is needed only where the regions' results differ in shape.
    taken: Dim | None = None

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_regions(self, *regions: Graph) -> Op:
        return replace(self, then=regions[0], otherwise=regions[1])

    @property
    def fixed_operands(self) -> slice:
        return slice(1, None)

    def infer(self, *operands: TensorType) -> TensorType:
        expect(operands[0] == TensorType(I64, ()), f"cannot branch on {operands[0]}")
        for region in self.regions:
            wanted = tuple(node.type for node in region.inputs)
            expect(wanted == operands[1:], f"a branch takes {wanted}, not {operands[1:]}")
        counts = [len(region.outputs) for region in self.regions]
        expect(counts[0] == counts[1], f"one branch has {counts[0]} results, and one {counts[1]}")
        return TupleType.of(*map(self._either, self.then.outputs, self.otherwise.outputs))

    def _either(self, a: Node, b: Node) -> TensorType:
        if a.type == b.type:
            return a.type
        fits = (a.dtype, a.rank) == (b.dtype, b.rank)
        expect(fits and self.taken is not None, f"one branch gives {a.type}, and one {b.type}")
        assert self.taken is not None
        return TensorType(a.dtype, tuple(map(partial(choose, self.taken - 1), a.shape, b.shape)))

    def run(self, call: RegionCall, sizes: Substitution, *operands: Array) -> list[Array]:
        return call(self.then if operands[0] else self.otherwise, operands[1:], {})


def _with_value(tensor: TensorType, symbol: Symbol, value: Dim) -> TensorType:
    return TensorType(tensor.dtype, tuple(map(Substitution({symbol: value}), tensor.shape)))


@dataclass(frozen=True)
class Loop(Control):
    """Runs its body with `step` at `start`, `start + 1`, ..., while that is below `limit`.

    The operands, and the body's inputs, are the states and then the tensors that stay fixed. The
    body gives the next states, and then rows to stack. The results are the next step's number, the
    last states, and the stacks of `limit` rows. A state whose shape depends on `step` is given
    flat, with room for its size at the limit. Elements that no step wrote are undefined.
    """

    body: Graph
    step: Symbol
    limit: Dim
    states: int
    stops_early: bool  # if so, the first state is an int64 scalar, and the loop ends when it is 0
    start: Dim = field(default=0, repr=False)

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, *regions: Graph) -> Op:
        return replace(self, body=regions[0])

    @property
    def own_sizes(self) -> Mapping[Symbol, Dim]:
        return {self.step: self.limit}

    @property
    def fixed_operands(self) -> slice:
        return slice(self.states, None)

    def grows(self, state: TensorType) -> bool:
        return any(self.step in symbols_of(dim) for dim in state.shape)

    def infer(self, *operands: TensorType) -> TensorType:
        inputs, outputs = ([x.type for x in each] for each in (self.body.inputs, self.body.outputs))
        first = tuple(_with_value(x, self.step, self.start) for x in inputs)
        expect(first == operands, f"a loop takes {first}, not {operands}")
        last = []
        for state, after in zip(inputs[: self.states], outputs, strict=False):
            wanted = _with_value(state, self.step, self.step.value + 1)
            expect(after == wanted, f"a step of a loop turns {state} into {after}")
            room = _with_value(state, self.step, self.limit)
            last.append(TensorType(room.dtype, (room.size,)) if self.grows(state) else room)
        rows = outputs[self.states :]
        expect(not any(map(self.grows, rows)), "a loop cannot stack results of different shapes")
        stacks = (TensorType(x.dtype, (self.limit, *x.shape)) for x in rows)
        return TupleType.of(TensorType(I64, ()), *last, *stacks)

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        return (at_most(self.start, self.limit),)

    def run(self, call: RegionCall, sizes: Substitution, *operands: Array) -> list[Array]:
        types = self.infer(*(_with_value(x.type, self.step, self.start) for x in self.body.inputs))
        assert isinstance(types, TupleType)
        count, *results = (
            np.zeros(list(map(sizes.integer, x.shape)), x.dtype) for x in types.members
        )
        count += sizes.integer(self.start)
        states, fixed = operands[: self.states], operands[self.states :]
        while count < sizes.integer(self.limit) and (not self.stops_early or states[0]):
            outputs = call(self.body, (*states, *fixed), {self.step: int(count)})
            for stack, row in zip(results[self.states :], outputs[self.states :], strict=True):
                stack[int(count)] = row
            states = tuple(outputs[: self.states])
            count += 1
        for result, state in zip(results, states, strict=False):
            result.reshape(-1)[: state.size] = state.reshape(-1)
        return [count, *results]


@dataclass(frozen=True)
class Experts(Control):
    """Cuts a matrix into runs of rows, and gives each run to a region of its own.

    Operands: where each run ends, the matrix, and the tensors that every region takes whole. The
    ends do not decrease, and the last is the number of rows. A region has `rows` rows in and out,
    and does not run if that is zero. The one result holds the regions' rows, in order.
    """

    bodies: tuple[Graph, ...]
    rows: Symbol
    total: Dim

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.bodies

    def with_regions(self, *regions: Graph) -> Op:
        return replace(self, bodies=regions)

    @property
    def own_sizes(self) -> Mapping[Symbol, Dim]:
        return {self.rows: self.total}

    @property
    def fixed_operands(self) -> slice:
        return slice(2, None)

    def infer(self, *operands: TensorType) -> TensorType:
        expect(operands[0] == TensorType(I64, (len(self.bodies),)), "each expert needs one end")
        (result,) = (x.type for x in self.bodies[0].outputs)
        for body in self.bodies:
            wanted = tuple(_with_value(x.type, self.rows, self.total) for x in body.inputs)
            expect(wanted == operands[1:], f"an expert takes {wanted}, not {operands[1:]}")
            expect(body.outputs[0].type == result, "the experts give results of different types")
        return TupleType.of(_with_value(result, self.rows, self.total))

    def run(self, call: RegionCall, sizes: Substitution, *operands: Array) -> list[Array]:
        ends, matrix, *fixed = operands
        runs = zip(self.bodies, np.split(matrix, ends[:-1]), strict=True)
        parts = [call(body, (x, *fixed), {self.rows: len(x)})[0] for body, x in runs if len(x)]
        (result,) = self.bodies[0].outputs
        nothing = np.zeros([0, *map(sizes.integer, result.shape[1:])], result.dtype)
        return [np.concatenate([nothing, *parts])]
