"""Evaluates a graph's shape arithmetic, to numbers or to symbolic dimensions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.sizes import SizeRecord, static
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import (
    choose,
    floor_divide,
    is_nonnegative,
    maximum,
    minimum,
    remainder,
    shortened,
)
from qcompile.ir.graph import Condition, Node, NotConstantError, topological
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.ir.types import BOOL, I32, I64, Array

_MOST_ELEMENTS = 1024
# Larger than any size, yet small enough that sums of a few do not overflow.
FAR = 2**50


def _truncated(a: Dim, b: Dim) -> Dim:
    return choose(a, floor_divide(a, b), -floor_divide(-a, b))


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: choose(a, a, -a),
    "max": maximum,
    "min": minimum,
    "and": minimum,
    "or": maximum,
    "not": lambda a: 1 - a,
    "eq": lambda a, b: choose(a - b, choose(b - a, 1, 0), 0),
    "lt": lambda a, b: choose(b - a - 1, 1, 0),
    "le": lambda a, b: choose(b - a, 1, 0),
    "trunc_div": _truncated,
    "floor_div": floor_divide,
    "mod": remainder,
}


class OnnxSizes(SizeRecord):
    def __init__(self) -> None:
        super().__init__()
        # Arrays of objects hold symbolic dimensions.
        self._entries: dict[Node, Array | None] = {}
        # The same for steering, which also reads dequantized constants and assumed inputs.
        self._assumed: dict[Node, Array | None] = {}
        self._measures: dict[Node, list[Dim]] = {}

    def assume(self, inputs: Mapping[Node, Array]) -> None:
        """They settle shapes, axes and branches, and nothing else: data is never compiled in."""
        self._assumed = dict(inputs)

    @contextmanager
    def in_branch(self, choice: Node, holds: bool) -> Iterator[list[Condition]]:
        outer = len(self._measures)
        with super().in_branch(choice, holds) as conditions:
            yield conditions
        while len(self._measures) > outer:  # what a branch measures is unknown where it did not run
            self._measures.popitem()

    def _known(self, node: Node, known: dict[Node, Array | None]) -> Array | None:
        for step in topological([node], known):
            entries = self._evaluate(step, known)
            is_boxed = entries is not None and entries.dtype == object
            if entries is not None and is_boxed and all(isinstance(x, int) for x in entries.flat):
                entries = entries.astype(step.dtype)
            known[step] = entries
        return known[node]

    def _evaluate(self, node: Node, known: Mapping[Node, Array | None]) -> Array | None:
        op, size = node.op, node.type.size
        operands = [x for x in map(known.get, node.inputs) if x is not None]
        is_small = isinstance(size, int) and size <= _MOST_ELEMENTS
        if not is_small or len(operands) < len(node.inputs):
            return None
        if isinstance(op, ops.Input | ops.DecodeWeights) or node.is_tuple:
            return None
        # A dequantized weight must stay one. But quantizers also round the floats behind a shape.
        if isinstance(op, ops.Dequantize) and known is self._entries:
            return None
        if isinstance(op, ops.Size):
            return np.array(op.value, object)
        symbolic = [x.dtype == object for x in operands]
        moves = isinstance(op, ops.Concat) or (isinstance(op, ops.Move) and not any(symbolic[1:]))
        if moves or not any(symbolic):
            try:
                with np.errstate(all="ignore"):
                    return np.asarray(op.evaluate(Substitution({}), *operands))
            except KeyError:  # an attribute is symbolic
                return None
        return _symbolic(node, operands)

    def settled(self, node: Node) -> Node:
        """A constant, where the node is small and its value is known."""
        entries = self._known(node, self._entries)
        if entries is None or entries.dtype == object or isinstance(node.op, ops.Constant):
            return node
        return build.constant(entries)

    def decided(self, node: Node) -> Array | None:
        """The value of an operand that steers its op, if it is the same in every call."""
        entries = self._known(node, self._assumed)
        return build.value_of(node) if entries is None or entries.dtype == object else entries

    def constant(self, node: Node, what: str) -> Array:
        value = self.decided(node)
        if value is None:
            raise NotConstantError(f"{what} must be constant", node)
        return value

    def integers(self, node: Node, what: str) -> list[int]:
        return [int(entry) for entry in self.constant(node, what).flat]

    def is_derived(self, node: Node) -> bool:
        """Whether its entries follow from constants and sizes."""
        return self._known(node, self._assumed) is not None

    def derived(self, node: Node, what: str) -> list[Dim]:
        if not self.is_derived(node):
            raise NotConstantError(f"{what} must follow from constants and sizes", node)
        return self.dims(node)

    def dims(self, node: Node) -> list[Dim]:
        """Entries that depend on data are measured when the model runs."""
        if isinstance(node.op, ops.Concat) and node.rank == 1:  # the known entries stay known
            return [dim for part in node.inputs for dim in self._dims_of_part(part)]
        return self._dims_of_part(node)

    def _dims_of_part(self, node: Node) -> list[Dim]:
        if (entries := self._known(node, self._assumed)) is not None:
            return list(entries.ravel().tolist())
        if node not in self._measures:
            flat = build.math(
                "max", build.math("min", build.cast(build.flatten(node), I64), FAR), -FAR
            )
            count = static(flat.shape[0], "the number of sizes")
            if count > _MOST_ELEMENTS:
                raise UnsupportedError(f"a list of sizes may have at most {_MOST_ELEMENTS} entries")
            picks = (build.reshape(build.take_slice(flat, 0, at, 1), ()) for at in range(count))
            self._measures[node] = [self.measure(pick, signed=True) for pick in picks]
        return self._measures[node]


def _symbolic(node: Node, operands: list[Array]) -> Array | None:
    op = node.op
    if any(x.dtype not in (I64, I32, BOOL) for x in (node, *node.inputs)):
        return None
    boxed = [x if x.dtype == object else x.astype(I64).astype(object) for x in operands]
    function: Callable[..., Dim] | None = None
    if isinstance(op, ops.Cast) and op.dtype != BOOL:
        return boxed[0]
    if isinstance(op, ops.Where):
        function, boxed[0] = choose, np.asarray(boxed[0] - 1, object)
    elif isinstance(op, ops.Math):
        is_bitwise = op.function in ("and", "or", "not") and node.dtype != BOOL
        divides = op.function in ("trunc_div", "floor_div", "mod")
        if not is_bitwise and (not divides or all(map(is_nonnegative, boxed[1].flat))):
            function = _ARITHMETIC.get(op.function)
    if function is None:
        return None
    entries = np.frompyfunc(function, len(boxed), 1)(*boxed)
    return np.asarray(np.frompyfunc(shortened, 1, 1)(entries), object)


def vector_of(dims: tuple[Dim, ...]) -> Node:
    entries = [build.reshape(build.scalar(dim, I64), (1,)) for dim in dims]
    return build.concat(entries, 0) if entries else build.constant(np.zeros(0, I64))
