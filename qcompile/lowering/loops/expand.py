"""Composes the nodes of one kernel into a single scalar expression, and so one index map."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from itertools import count

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index, is_nonnegative, running_totals, split_index
from qcompile.ir.graph import Node, Op
from qcompile.ir.polynomial import Dim, Shape, product, single_atom
from qcompile.ir.types import F32, F64, I64, replaced
from qcompile.lowering.loops.scalar import (
    Apply,
    Branch,
    Checked,
    Coordinate,
    Literal,
    Load,
    Reduction,
    Scalar,
    Segment,
    as_coordinate,
    truth,
)

_ROUND_NUMBERS = 256  # have at most eight significant bits, and may simplify the code


class Expander:
    def __init__(self, in_memory: Container[Node]) -> None:
        self._in_memory = in_memory
        self._names: dict[Node, str] = {}
        self._serial = count()
        self._done: dict[tuple[Node, Shape], Scalar] = {}
        self._branches = 0
        self._kernel_loops: tuple[Loop, ...] = ()
        # Checks that the kernel makes as it goes, because it visits every one of their indices.
        self.fused_checks: set[Node] = set()
        self.inlined: set[Node] = set()  # the constants that became literals
        self.provided: dict[Node, Scalar] = {}

    def loop(self, extent: Dim) -> Loop:
        return Loop(f"i{next(self._serial)}", extent)

    def loops(self, shape: Shape, *, fuse_checks: bool = False) -> tuple[tuple[Loop, ...], Shape]:
        """Loops over a shape, and the coordinates that they give."""
        made = [None if dim == 1 else self.loop(dim) for dim in shape]
        loops = tuple(loop for loop in made if loop is not None)
        self._kernel_loops = loops if fuse_checks else ()
        return loops, tuple(0 if loop is None else loop.value for loop in made)

    def name(self, node: Node) -> str:
        return self._names.setdefault(node, f"n{len(self._names)}")

    def read(self, node: Node, at: Shape) -> Scalar:
        """An element of an operand. Axes of size one broadcast."""
        at = tuple(0 if dim == 1 else c for c, dim in zip(at, node.shape, strict=False))
        if (node, at) not in self._done:
            self._done[node, at] = self._load(node, at) or self.compute(node, at)
        return self._done[node, at]

    def _load(self, node: Node, at: Shape) -> Scalar | None:
        if isinstance(node.op, ops.Constant):
            offset = flat_index(at, node.shape)
            if isinstance(offset, int) and 0 <= offset < node.op.value.size:
                self.inlined.add(node)
                return Literal(node.op.value.flat[offset : offset + 1])
        elif node not in self._in_memory and not isinstance(node.op, ops.Input):
            return None
        return Load(node, self.name(node), flat_index(at, node.shape))

    def compute(self, node: Node, at: Shape) -> Scalar:
        """An element of the node, from its operands."""
        op = node.op
        if node in self.provided:
            return self.provided[node]
        if isinstance(op, ops.Iota | ops.Size):
            return Coordinate(op.value if isinstance(op, ops.Size) else at[0])
        if isinstance(op, ops.Reindex):
            return self.read(node.inputs[0], op.source(at, node.inputs[0].shape))
        if isinstance(op, ops.Gather):
            data, *indices = node.inputs
            return self.read(data, self.indexed(data, op.axis, indices, at))
        if isinstance(op, ops.Concat):
            starts = running_totals(part.shape[op.axis] for part in node.inputs)
            return self._part(node.inputs, starts, op.axis, at)
        if isinstance(op, ops.Reduce):
            return self._reduction(op, node.inputs[0], at)
        if isinstance(op, ops.SumSegments):
            rows, *ends = node.inputs
            loop = self.loop(rows.shape[0])
            start, stop = (self.read(end, at[:1]) for end in ends)
            return Segment(loop, start, stop, self.read(rows, (loop.value, at[1])))
        operands = [
            Load(x, self.name(x), 0) if _is_scale(op, place, x) else self.read(x, at)
            for place, x in enumerate(node.inputs)
        ]
        if isinstance(op, ops.CheckIndex):
            return self._checked(node, op, operands[0], at)
        return op.run(operands, _apply) if isinstance(op, ops.Rescale) else _apply(op, operands)

    def indexed(self, data: Node, axis: int, indices: Sequence[Node], at: Shape) -> Shape:
        """The coordinates in `data` of the gathered element at `at`."""
        stop = axis + max(index.rank for index in indices)
        picked = (
            as_coordinate(self.read(index, at[axis:stop]), size)
            for index, size in zip(indices, data.shape[axis:], strict=False)
        )
        return (*at[:axis], *picked, *at[stop:])

    def _part(self, parts: Sequence[Node], starts: Sequence[Dim], axis: int, at: Shape) -> Scalar:
        if len(parts) == 1:
            return self.read(parts[0], replaced(at, axis, at[axis] - starts[0]))
        half = len(parts) // 2
        test = at[axis] - starts[half]
        sides = {True: slice(half, None), False: slice(half)}
        known = truth(test)
        self._branches += 1
        taken = [
            self._part(parts[s], starts[s], axis, at)
            for key, s in sides.items()
            if known in (None, key)
        ]
        self._branches -= 1
        return Branch(test, *taken) if known is None else taken[0]

    def _reduction(self, op: ops.Reduce, operand: Node, at: Shape) -> Scalar:
        """Neighbouring axes share a loop, which keeps it long where they are contiguous."""
        runs: list[list[int]] = []
        for axis in sorted(op.axes):
            if runs and runs[-1][-1] == axis - 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        loops, inner = [], list(at)
        for run in runs:
            shape = tuple(operand.shape[axis] for axis in run)
            loops.append(self.loop(product(shape)))
            inner[run[0] : run[-1] + 1] = split_index(loops[-1].value, shape)
        return Reduction(op.function, tuple(loops), self.read(operand, tuple(inner)))

    def _checked(self, node: Node, op: ops.CheckIndex, index: Scalar, at: Shape) -> Scalar:
        if isinstance(index, Coordinate):
            (position,) = index.dims
            if is_nonnegative(position) and is_nonnegative(op.size - 1 - position):
                return index
        visited = [(single_atom(c), dim) for c, dim in zip(at, node.shape, strict=True) if dim != 1]
        own = {loop for loop, dim in visited if isinstance(loop, Loop) and loop.extent == dim}
        # Behind a loop of the index's own, the kernel meets each index once; a loop in front
        # would repeat the check, and an empty one would skip it.
        rest = self._kernel_loops[len(own) :]
        reports = (
            bool(own)
            and not self._branches
            and len(own) == len(visited)
            and own == set(self._kernel_loops[: len(own)])
            and all(is_nonnegative(loop.extent - 1) for loop in rest)
        )
        if reports:
            self.fused_checks.add(node)
        return Checked(node, self.name(node), index, reports)


def _is_scale(op: Op, place: int, operand: Node) -> bool:
    """One that calibration may have chosen. It stays data, so that the code serves any other."""
    if not isinstance(operand.op, ops.Constant) or operand.dtype not in (F32, F64):
        return False
    if isinstance(op, ops.Math):
        multiplies = op.function in ("mul", "fma") and place < 2
    else:
        multiplies = isinstance(op, ops.Quantize | ops.Dequantize) and place == 1
    if not multiplies or operand.op.value.size != 1:
        return False
    return math.frexp(operand.op.value.item())[0] * _ROUND_NUMBERS % 1 > 0


def _apply(op: Op, operands: list[Scalar]) -> Scalar:
    assert isinstance(op, ops.Elementwise)
    if (
        isinstance(op, ops.Math)
        and op.function in ("add", "sub", "mul")
        and operands[0].dtype == I64
    ):
        dims = [as_coordinate(x, 0) for x in operands if isinstance(x, Coordinate | Literal)]
        if len(dims) == 2:  # arithmetic on positions stays in the index map
            a, b = dims
            return Coordinate({"add": a + b, "sub": a - b, "mul": a * b}[op.function])
    return Apply(op, *operands)
