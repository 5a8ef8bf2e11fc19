"""`move(dequantize(x))` becomes `dequantize(move(x))`, and the parameters move along."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops, parameters
from qcompile.ir.evaluate import evaluate_nodes
from qcompile.ir.graph import Node, substituted
from qcompile.ir.types import replaced
from qcompile.passes.folding.analysis import source


def sink_dequantize(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Move):
        return None
    real, *indices = node.inputs
    dequantize = source(real)
    if not isinstance(dequantize.op, ops.Dequantize):
        return None
    codes, scale, zero = dequantize.inputs
    moved = node.with_inputs(codes, *indices)
    later = dequantize.with_inputs(moved, *(parameters.after(moved, p) for p in (scale, zero)))
    return substituted(real, {dequantize: later})


def sink_through_concat(node: Node) -> Node | None:
    """Each part must be dequantized alike, or be padding that has an exact code."""
    if not isinstance(node.op, ops.Concat):
        return None
    model = next((x for x in node.inputs if isinstance(x.op, ops.Dequantize)), None)
    if model is None:
        return None
    axis, parts = node.op.axis, []
    for part in node.inputs:
        if part.op == model.op and _dtypes(part) == _dtypes(model):
            parts.append(part.inputs)
        elif (code := _code_of_padding(part, model, axis)) is not None:
            parts.append((build.broadcast(code, part.shape), *model.inputs[1:]))
        else:
            return None
    codes, scales, zeros = zip(*parts, strict=True)
    joined = (_joined(column, codes, axis) for column in (scales, zeros))
    return model.with_inputs(node.with_inputs(*codes), *joined)


def _dtypes(node: Node) -> list[object]:
    return [operand.dtype for operand in node.inputs]


def _code_of_padding(part: Node, dequantize: Node, axis: int) -> Node | None:
    """The zero point, where the padding is exactly what that dequantizes to."""
    codes, scale, zero = dequantize.inputs
    if not isinstance(part.op, ops.Broadcast) or axis in parameters.varying_axes(scale):
        return None
    padding, code = build.value_of(part.inputs[0]), build.cast(zero, codes.dtype)
    if padding is None or padding.ndim or any(build.value_of(p) is None for p in (scale, zero)):
        return None
    (real,) = evaluate_nodes([dequantize.op(code, scale, zero)], {})
    return code if real.tobytes() == np.full_like(real, padding).tobytes() else None


def _joined(column: tuple[Node, ...], codes: tuple[Node, ...], axis: int) -> Node:
    if len(set(column)) == 1 and axis not in parameters.varying_axes(column[0]):
        return column[0]
    varying = {each for parameter in column for each in parameters.varying_axes(parameter)}
    shape = tuple(dim if each in varying else 1 for each, dim in enumerate(codes[0].shape))
    spread = (
        build.broadcast(parameter, replaced(shape, axis, part.shape[axis]))
        for parameter, part in zip(column, codes, strict=True)
    )
    return ops.Concat(axis)(*spread)
