"""Moves each permute later, until it meets its inverse.

Convolution and pooling work channels-last between two permutes. So one layout comes to run through
the network, and elementwise ops come to lie beside the op in whose epilogue they can run.
"""

from __future__ import annotations

from dataclasses import replace
from operator import ne

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.ops.movement import reshape_groups
from qcompile.ir.parameters import varying_axes
from qcompile.passes.folding.analysis import from_accumulation


def delay_permute(node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, ops.Elementwise | ops.AxisMove | ops.Concat | ops.Reduce):
        return None
    whole = (x for x in node.inputs if not isinstance(op, ops.Elementwise) or x.shape == node.shape)
    # Operands in different layouts would pass the permute back and forth for ever.
    layouts = {
        x.op if isinstance(x.op, ops.Permute) else None for x in whole if from_accumulation(x)
    }
    if len(layouts) != 1 or (permute := layouts.pop()) is None:
        return None
    if isinstance(op, ops.AxisMove | ops.Concat):
        op = replace(op, axis=permute.order[op.axis])
    elif isinstance(op, ops.Reduce):
        op = replace(op, axes=tuple(sorted(permute.order[axis] for axis in op.axes)))
    return permute(op(*(_unpermuted(x, permute) for x in node.inputs)))


def reshape_first(node: Node) -> Node | None:
    """A reshape may go first if it joins only axes that were neighbours before the permute.

    So an image that becomes a row of tokens, or the reverse, keeps its channels last.
    """
    if not isinstance(node.op, ops.Reshape) or not isinstance(node.inputs[0].op, ops.Permute):
        return None
    order, (source,) = node.inputs[0].op.order, node.inputs[0].inputs
    if not from_accumulation(source) or source.type.size != node.type.size:
        return None
    # Axes of size one keep their places.
    own, new = varying_axes(source), varying_axes(node)
    old = [axis for axis in order if axis in own]
    groups = reshape_groups(tuple(source.shape[x] for x in old), tuple(node.shape[x] for x in new))
    runs = sorted((old[a.start : a.stop], new[b.start : b.stop]) for a, b in groups)
    if [axis for run, _ in runs for axis in run] != own:
        return None
    moved = (axis for _, run in runs for axis in run)
    back = [axis if size == 1 else next(moved) for axis, size in enumerate(node.shape)]
    reshaped = build.reshape(source, [node.shape[axis] for axis in back])
    return build.permute(reshaped, [back.index(axis) for axis in range(node.rank)])


def rename_sizes_first(node: Node) -> Node | None:
    """A reshape that only gives one size another form would hold the permute back."""
    if not isinstance(node.op, ops.Reshape) or not isinstance(node.inputs[0].op, ops.Permute):
        return None
    turned, permute = node.inputs[0], node.inputs[0].op
    if turned.rank != node.rank or sum(map(ne, turned.shape, node.shape)) != 1:
        return None
    return permute(build.reshape(turned.inputs[0], permute.inverse.infer(node.type).shape))


def _unpermuted(operand: Node, permute: ops.Permute) -> Node:
    if not operand.rank:
        return operand
    shape = permute.inverse.infer(operand.type).shape
    if isinstance(operand.op, ops.Broadcast) and not operand.inputs[0].rank:
        return build.broadcast(operand.inputs[0], shape)
    return permute.inverse(operand)
