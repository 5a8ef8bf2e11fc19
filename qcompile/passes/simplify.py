"""Rules that make a graph smaller without regard to quantization."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import Functions, evaluate_nodes, known_value
from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import total
from qcompile.ir.types import I32, is_integer

_ALWAYS_FOLDED_BYTES = 4096


def fold_constants(node: Node, functions: Functions) -> Node | None:
    """Never makes weights larger: a dequantized or a tiled constant stays as it is stored."""
    if node.depends_on_input:
        return None
    if isinstance(node.op, ops.Reduce) and isinstance(node.inputs[0].op, ops.Cast):
        if (narrow := build.value_of(node.inputs[0].inputs[0])) is None:
            return None
        if node.op.function == "add" and is_integer(narrow.dtype) and is_integer(node.dtype):
            return build.constant(narrow.sum(node.op.axes, node.dtype, keepdims=True))  # no copy
        known = known_value(node)
        return None if known is None else build.constant(known)
    if (
        node.is_tuple
        or not node.inputs
        or any(build.value_of(operand) is None for operand in node.inputs)
    ):
        return None
    size, stored = node.type.nbytes, total(operand.type.nbytes for operand in node.inputs)
    is_weight = isinstance(node.op, ops.Dequantize | ops.DecodeWeights | ops.Unpack) and (
        node.inputs[0].dtype != I32 or node.rank > 1
    )
    if is_weight or isinstance(node.op, ops.Broadcast) or not isinstance(size, int):
        return None
    assert isinstance(stored, int)
    if size > max(stored, _ALWAYS_FOLDED_BYTES) and not isinstance(node.op, ops.CheckIndex):
        return None
    try:
        return build.constant(evaluate_nodes([node], {}, functions=functions)[0])
    except KeyError:  # an attribute is symbolic
        return None


def with_reshape_conditions(graph: Graph) -> Graph:
    """Reshapes are what checks that two sizes are equal, and merging them would lose that."""
    reshapes = (x for x in graph.nodes if isinstance(x.op, ops.Reshape))
    needed = (each for x in reshapes for each in x.op.conditions(x.inputs[0].type))
    symbolic = (x for x in needed if not isinstance(x.margin, int))
    return replace(graph, conditions=(*graph.conditions, *dict.fromkeys(symbolic)))


def merge_moves(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Reshape | ops.Permute | ops.Broadcast):
        return None
    (operand,) = node.inputs
    if type(operand.op) is not type(node.op):
        return None
    (data,) = operand.inputs
    if isinstance(node.op, ops.Permute) and isinstance(operand.op, ops.Permute):
        return build.permute(data, [operand.op.order[axis] for axis in node.op.order])
    rebuild = build.reshape if isinstance(node.op, ops.Reshape) else build.broadcast
    return rebuild(data, node.shape)


def permute_of_units(node: Node) -> Node | None:
    """Reordering axes of size one moves nothing."""
    if not isinstance(node.op, ops.Permute):
        return None
    order = [axis for axis in node.op.order if node.inputs[0].shape[axis] != 1]
    return build.reshape(node.inputs[0], node.shape) if order == sorted(order) else None


def regular_gather(node: Node) -> Node | None:
    """A constant index that counts evenly is a slice or a repeat, which moves whole runs."""
    if not isinstance(node.op, ops.Gather) or len(node.inputs) != 2:
        return None
    axis, data, index = node.op.axis, node.inputs[0], build.value_of(node.inputs[1])
    if index is None or index.ndim != 1 or index.size < 2:
        return None
    times = int(np.argmax(index != index[0])) or index.size
    distinct = index[::times]
    step = int(distinct[1] - distinct[0]) if distinct.size > 1 else 1
    if not np.array_equal(index, np.repeat(index[0] + step * np.arange(distinct.size), times)):
        return None
    sliced = build.take_slice(data, axis, int(index[0]), distinct.size, step)
    return ops.Repeat(axis, times)(sliced) if times > 1 else sliced
