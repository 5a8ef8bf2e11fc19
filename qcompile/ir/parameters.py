"""Carries a scale or a zero point across a move, keeping size one wherever it does not vary."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.ops.movement import reshape_groups
from qcompile.ir.polynomial import Shape
from qcompile.ir.types import I64, broadcast_shapes


def varying_axes(parameter: Node) -> list[int]:
    return [axis for axis, dim in enumerate(parameter.shape) if dim != 1]


def after(move: Node, parameter: Node) -> Node:
    """A parameter of the move's operand, as a parameter of its result."""
    op, (data, *indices) = move.op, move.inputs
    if not varying_axes(parameter):
        return build.reshape(parameter, ())
    if isinstance(op, ops.Reshape):
        return _reshaped(parameter, data.shape, move.shape)
    if isinstance(op, ops.Gather):
        return gathered(parameter, op.axis, indices)
    if isinstance(op, ops.Broadcast):
        return parameter
    if isinstance(op, ops.AxisMove) and parameter.shape[op.axis] == 1:
        return parameter
    return op(parameter)


def before(move: Node, parameter: Node) -> Node | None:
    """A parameter of the move's result, as one of its operand; None where there is no such."""
    op, (data, *indices) = move.op, move.inputs
    varying = varying_axes(parameter)
    if not varying:
        return build.reshape(parameter, ())
    if isinstance(op, ops.Reshape):
        return _reshaped(parameter, move.shape, data.shape)
    if isinstance(op, ops.Permute):
        return op.inverse(parameter)
    if isinstance(op, ops.Gather):
        stop = op.axis + move.rank - data.rank + len(indices)
        if any(op.axis <= axis < stop for axis in varying):
            return None
        shape = parameter.shape
        return build.reshape(parameter, shape[: op.axis] + (1,) * len(indices) + shape[stop:])
    if isinstance(op, ops.AxisMove):
        return None if op.axis in varying else parameter
    kept = data.rank and all(data.shape[axis] != 1 for axis in varying)
    return parameter if kept else None


def gathered(parameter: Node, axis: int, indices: list[Node]) -> Node:
    """A parameter of some data, as one of that data gathered by these indices."""
    if not varying_axes(parameter):
        return build.reshape(parameter, ())
    shape, stop = parameter.shape, axis + len(indices)
    ones = (1,) * len(broadcast_shapes(index.shape for index in indices))
    if all(dim == 1 for dim in shape[axis:stop]):
        return build.reshape(parameter, shape[:axis] + ones + shape[stop:])
    first = build.full(ones, 0, I64)
    used = [first if dim == 1 else at for at, dim in zip(indices, shape[axis:stop], strict=True)]
    return ops.Gather(axis)(parameter, *(build.broadcast(at, at.shape or ones) for at in used))


def _reshaped(parameter: Node, old: Shape, new: Shape) -> Node:
    spread: Shape = ()
    result: Shape = ()
    for source, target in reshape_groups(old, new):
        varies = any(parameter.shape[axis] != 1 for axis in source)
        spread += tuple(old[axis] if varies else 1 for axis in source)
        result += tuple(new[axis] if varies else 1 for axis in target)
    return build.reshape(build.broadcast(parameter, spread), result)
