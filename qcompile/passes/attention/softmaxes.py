"""Finds a softmax along the last axis, and any sink that takes a share of it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import F32, is_float
from qcompile.ir.views import unbroadcast, without_reshapes


class Softmax(NamedTuple):
    scores: Node
    is_safe: bool
    sink: Node | None = None


def softmax_in(shares: Node) -> Softmax | None:
    shares = as_computed(shares)
    if not isinstance(shares.op, ops.Slice):
        return _plain(shares)
    softmax, last = _plain(as_computed(shares.inputs[0])), shares.rank - 1
    if softmax is None or shares.op != ops.Slice(last, 0, 1, shares.shape[last]):
        return None
    joined = _before_widening(softmax.scores)
    lengths = [x.shape[-1:] for x in joined.inputs]
    if joined.op != ops.Concat(joined.rank - 1) or lengths != [shares.shape[-1:], (1,)]:
        return None
    scores, sink = build.cast(joined.inputs[0], F32), _before_widening(joined.inputs[1])
    sink = build.cast(unbroadcast(sink.inputs[0] if type(sink.op) is ops.Broadcast else sink), F32)
    # A softmax of an infinite score is NaN, where the kernels would give zeros.
    sink = build.where(build.math("eq", sink, math.inf), build.scalar(math.nan, F32), sink)
    return Softmax(scores, softmax.is_safe, sink)


def sink_from_gate(node: Node) -> Node | None:
    """Turns `attention * sigmoid(logsumexp(scores) - sink)` into attention with that sink.

    The two differ for a row whose keys are all hidden, and a decoder has no such row.
    """
    if not operands_of(node, "mul") or node.dtype != F32:
        return None
    mixed, gate = map(as_computed, node.inputs)
    gate = as_computed(gate.inputs[0]) if isinstance(gate.op, ops.Reshape) else gate
    if not isinstance(mixed.op, ops.MatMul) or not operands_of(gate, "sigmoid"):
        return None
    softmax, lead = _plain(as_computed(mixed.inputs[0])), as_computed(gate.inputs[0])
    if softmax is None or not operands_of(lead, "sub"):
        return None
    scores, (level, sink) = softmax.scores, lead.inputs
    known, column = build.value_of(sink), (*scores.shape[:-1], 1)
    if known is None or not np.isfinite(known).all() or not _is_log_sum(level, scores):
        return None
    if (
        (*lead.shape, 1) != column
        or node.inputs[1].shape != column
        or node.shape[:-1] != lead.shape
    ):
        return None
    sink = build.broadcast(build.reshape(sink, (*sink.shape, 1) if sink.rank else ()), column)
    last = scores.rank - 1
    shares = build.softmax(ops.Concat(last)(scores, sink), last, safe=False)[0]
    shares = build.take_slice(shares, last, 0, scores.shape[last])
    mixed = ops.MatMul()(build.reshape(shares, mixed.inputs[0].shape), mixed.inputs[1])
    return build.reshape(mixed, node.shape)


def _is_log_sum(level: Node, scores: Node) -> bool:
    """Whether it is `log(sum(exp(scores - x))) + x`, for any x of each row."""
    terms = operands_of(as_computed(level), "add")
    if not terms or not operands_of(terms[0], "log"):
        return False
    sums, shift = map(without_reshapes, (terms[0].inputs[0], terms[1]))
    if sums.op != ops.Reduce("add", (scores.rank - 1,)) or not operands_of(sums.inputs[0], "exp"):
        return False
    return (
        operands_of(sums.inputs[0].inputs[0], "sub") == (scores, shift) and shift.type == sums.type
    )


def operands_of(node: Node, function: str) -> tuple[Node, ...]:
    return node.inputs if node.op == ops.Math(function) else ()


def _unless_equal(node: Node, value: float) -> Node | None:
    """`y`, if the node is `where(x == value, 0, y)`."""
    if isinstance(node.op, ops.Where) and (pair := operands_of(node.inputs[0], "eq")):
        matches = build.value_of(pair[1]), build.value_of(node.inputs[1])
        if all(x is not None and (x == y).all() for x, y in zip(matches, (value, 0), strict=True)):
            return node.inputs[2]
    return None


def has_rows_of(a: Node, b: Node) -> bool:
    """For tensors of equal size. Equal lengths may have different forms."""
    return a.shape[-1:] == b.shape[-1:] or product(a.shape[:-1]) == product(b.shape[:-1])


def as_computed(shares: Node) -> Node:
    """Before reshapes that keep its rows. Rounding to 16 bits is left out, as it is for weights."""
    while isinstance(shares.op, ops.Reshape | ops.Cast):
        (before,) = shares.inputs
        if not is_float(before.dtype) or not has_rows_of(before, shares):
            break
        shares = before
    return shares


def _plain(shares: Node) -> Softmax | None:
    if shares.dtype == F32 and (parts := operands_of(shares, "div")):  # as for float16 in ONNX
        shares = build.math("mul", parts[0], build.math("div", 1, parts[1]))
    if shares.dtype != F32 or not operands_of(shares, "mul"):
        return None
    (powers, factor), last = shares.inputs, (shares.rank - 1,)
    inverse = _unless_equal(factor, 0) or factor
    if not operands_of(powers, "exp") or not operands_of(powers.inputs[0], "sub"):
        return None
    scores, shift = powers.inputs[0].inputs
    top, is_safe = _unless_equal(shift, -float("inf")) or shift, inverse is not factor
    if not operands_of(inverse, "div") or is_safe != (top is not shift):
        return None
    one, sums = inverse.inputs
    fits = (
        one.op == build.scalar(1, F32).op
        and (sums.op, sums.inputs) == (ops.Reduce("add", last), (powers,))
        and (top.op, top.inputs) == (ops.Reduce("max", last), (scores,))
        and (not is_safe or (factor.inputs[0].inputs[0], shift.inputs[0].inputs[0]) == (sums, top))
    )
    return Softmax(scores if is_safe else _before_shift(scores), is_safe) if fits else None


def _before_widening(x: Node) -> Node:
    return x.inputs[0] if x.op == ops.Cast(F32) and is_float(x.inputs[0].dtype) else x


def _before_shift(scores: Node) -> Node:
    """Some models take off each row's top, which the softmax does anyway."""
    if (shifted := as_computed(scores)).type == scores.type and operands_of(shifted, "sub"):
        before, top = shifted.inputs[0], as_computed(shifted.inputs[1])
        if (top.op, top.inputs) == (ops.Reduce("max", (scores.rank - 1,)), (before,)):
            return before
    return scores
