"""Ops that choose between regions, and the op that reads one of several results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from qcompile.ir.arithmetic import choose
from qcompile.ir.graph import Accuracy, Fusion, Graph, Node, Op
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.ir.types import I64, Array, TensorType, TupleType, expect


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

    def accuracy(self, *operands: TensorType) -> Accuracy:
        inner = (node.accuracy for region in self.regions for node in region.nodes)
        return max(inner, default=Accuracy.EXACT)

    def run(
        self, call: Callable[[Graph, Sequence[Array]], list[Array]], *operands: Array
    ) -> list[Array]:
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

    def run(
        self, call: Callable[[Graph, Sequence[Array]], list[Array]], *operands: Array
    ) -> list[Array]:
        return call(self.then if operands[0] else self.otherwise, operands[1:])
