"""`quantize(move(x))` becomes `move(quantize(x))`.

This direction serves moves that bring in other values: each operand is rounded once, straight
to the parameters of the result.
"""

from __future__ import annotations

from qcompile.ir import build, ops, parameters
from qcompile.ir.graph import Node, substituted
from qcompile.ir.polynomial import Dim
from qcompile.passes.folding.analysis import from_codes, from_contraction, moved_operands, source
from qcompile.passes.folding.merges import as_where


def hoist_quantize(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Quantize):
        return None
    real, scale, zero = node.inputs
    move = source(real)
    op = move.op

    def quantized(operand: Node, *given: Node) -> Node:
        return node.op(substituted(real, {move: operand}), *(given or (scale, zero)))

    if isinstance(op, ops.Broadcast) and not from_codes(move):
        return build.broadcast(quantized(move.inputs[0]), node.shape)
    if not moved_operands(move) or not (from_codes(move) or from_contraction(move)):
        return None
    if isinstance(op, ops.Where):
        mask, then, otherwise = move.inputs
        return move.with_inputs(mask, quantized(then), quantized(otherwise))
    if isinstance(op, ops.Scatter):
        data, values, *indices = move.inputs
        written = (parameters.gathered(p, op.axis, indices) for p in (scale, zero))
        return move.with_inputs(quantized(data), quantized(values, *written), *indices)
    if isinstance(op, ops.Concat):
        parts = []
        start: Dim = 0
        for part in move.inputs:
            length = part.shape[op.axis]
            parts.append(quantized(part, *(_cut(p, op.axis, start, length) for p in (scale, zero))))
            start = start + length
        return move.with_inputs(*parts)
    earlier_scale, earlier_zero = (parameters.before(move, p) for p in (scale, zero))
    if earlier_scale is None or earlier_zero is None:
        return _quantize_each_side(node)
    return move.with_inputs(
        quantized(move.inputs[0], earlier_scale, earlier_zero), *move.inputs[1:]
    )


def _quantize_each_side(node: Node) -> Node | None:
    """The quantize cannot pass these moves, so the moves pass the merge that comes before them."""
    real, scale, zero = node.inputs
    moves = [source(real)]
    while isinstance(moves[-1].op, ops.Move):
        moves.append(source(moves[-1].inputs[0]))
    merge = moves.pop()
    choice = as_where(merge) if moved_operands(merge) else None
    if choice is None:
        return None
    mask, *sides = (build.broadcast(x, merge.shape) for x in choice.inputs)
    for move in reversed(moves):
        mask = move.with_inputs(mask, *move.inputs[1:])
    return choice.with_inputs(
        mask, *(node.op(substituted(real, {merge: x}), scale, zero) for x in sides)
    )


def _cut(parameter: Node, axis: int, start: Dim, length: Dim) -> Node:
    varies = axis in parameters.varying_axes(parameter)
    return build.take_slice(parameter, axis, start, length) if varies else parameter
