"""Finds attention, however the source spelled it, and makes it one op."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from qcompile.ir import build, ops, parameters
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node, substituted
from qcompile.ir.polynomial import Dim, Shape, exact_quotient, product
from qcompile.ir.types import F32, I16, I32, is_float
from qcompile.ir.views import unbroadcast
from qcompile.passes.attention.reach import reach
from qcompile.passes.attention.softmaxes import as_computed, has_rows_of, operands_of, softmax_in
from qcompile.passes.products.heads import every, sharing

_MOST_STEPS = 24
_WIDEST_HEAD = 1024
_MOST_EXACT_TERMS = 2**24 // 255**2


def fuse_attention(node: Node) -> Node | None:
    if not isinstance(node.op, ops.MatMul) or node.dtype != F32:
        return None
    shares, cleared = _without_clearing(node.inputs[0])
    softmax = softmax_in(shares)
    if softmax is None or (path := _from_product(_in_floats(softmax.scores), _MOST_STEPS)) is None:
        return None
    queries, keys, values = (
        build.reshape(x, (product(x.shape[:-2]), *x.shape[-2:]))
        for x in (*path[0].inputs, node.inputs[1])
    )
    widths = queries.shape[2], values.shape[2]
    if (
        not has_rows_of(path[0], node.inputs[0])
        or path[0].shape[:-1] != node.shape[:-1]
        or 0 in path[0].shape
        or not all(isinstance(width, int) and 0 < width <= _WIDEST_HEAD for width in widths)
        or any(map(_is_weight, (keys, values)))
    ):
        return None
    (count, rows, _), length, size = queries.shape, keys.shape[2], sharing(keys, values)
    batch, groups = _batch_and_groups(softmax.scores.shape, floor_divide(count, size), size)
    shape = (batch, groups, size, rows, length)
    scoring, others = _scoring(path, shape)
    is_by_nan = cleared is not None and operands_of(cleared.inputs[0], "ne") == (shares, shares)
    sinks = [_against(softmax.sink, softmax.scores, shape)] if softmax.sink else []
    if sinks and (cleared or sinks[0].shape[3:] not in ((), (1, 1))):
        return None
    mixed = ops.Attention(scoring, softmax.is_safe, is_by_nan, has_sink=bool(sinks))(
        build.reshape(queries, (*shape[:4], widths[0])),
        *(
            build.reshape(every(x, size), (batch, groups, length, x.shape[2]))
            for x in (build.permute(keys, (0, 2, 1)), values)
        ),
        *reach(scoring, others, length),
        *others,
        *sinks,
    )
    if cleared is not None and not is_by_nan:
        empty = _against(cleared.inputs[0], cleared, shape)
        empty = build.permute(empty, (0, 3, 1, 2, 4)) if empty.rank else empty
        mixed = build.where(empty, build.scalar(0, F32), mixed)
    by_rows = build.reshape(mixed, (batch, rows, groups * size, widths[1]))
    return build.reshape(build.permute(by_rows, (0, 2, 1, 3)), node.shape)


def _without_clearing(shares: Node) -> tuple[Node, Node | None]:
    """ONNX graphs clear whole rows after a softmax: those that were masked, or that are NaN."""
    step = as_computed(shares)
    if isinstance(step.op, ops.Where) and step.inputs[2].shape == step.shape:
        test, zero, inner = step.inputs
        known = build.value_of(zero)
        by_rows = test.shape[-1:] in ((), (1,)) or operands_of(test, "ne") == (inner, inner)
        if by_rows and known is not None and not known.any():
            return inner, step
    return shares, None


def _in_floats(scores: Node) -> Node:
    """With a product of codes restated in float32, where every sum of it is still exact."""
    x = scores
    for _ in range(_MOST_STEPS):
        if x.op == ops.Dequantize(F32, I32) and isinstance((sums := x.inputs[0]).op, ops.MatMul):
            terms, zero = sums.inputs[0].shape[-1], build.value_of(x.inputs[2])
            reals = [real for each in sums.inputs if (real := _whole_numbers(each))]
            if (
                len(reals) < 2
                or not isinstance(terms, int)
                or terms > _MOST_EXACT_TERMS
                or zero != 0
            ):
                break
            return substituted(scores, {x: build.math("mul", sums.op(*reals), x.inputs[1])})
        whole = [each for each in x.inputs if each.type.size == x.type.size and each.dtype == F32]
        if not isinstance(x.op, ops.Elementwise | ops.Reshape) or not whole:
            break
        x = whole[0]
    return scores


def _whole_numbers(centred: Node) -> Node | None:
    if not operands_of(centred, "sub") or centred.inputs[0].op != ops.Cast(I16):
        return None
    (codes,), zero = centred.inputs[0].inputs, centred.inputs[1]
    return (
        ops.Dequantize(F32, F32)(codes, build.scalar(1, F32), zero)
        if codes.dtype.itemsize == 1
        else None
    )


def _from_product(node: Node, steps: int, tried: set[Node] | None = None) -> list[Node] | None:
    """A float matmul, and the elementwise ops and reshapes that lead from it to the node."""
    tried = set() if tried is None else tried
    if isinstance(node.op, ops.MatMul):
        return [node] if node.dtype == F32 else None
    if not steps or node in tried or not isinstance(node.op, ops.Elementwise | ops.Reshape):
        return None
    tried.add(node)
    for operand in node.inputs:
        is_whole = isinstance(node.op, ops.Reshape) or operand.shape == node.shape
        is_whole = is_whole and is_float(operand.dtype)
        if is_whole and (path := _from_product(operand, steps - 1, tried)):
            return [*path, node]
    return None


def _is_weight(node: Node) -> bool:
    """Constants are better packed, by a route."""
    while isinstance(node.op, ops.Reindex | ops.Cast | ops.Dequantize):
        node = node.inputs[0]
    return isinstance(node.op, ops.Constant)


def _batch_and_groups(scores: Shape, count: Dim, size: int) -> tuple[Dim, Dim]:
    groups = exact_quotient(scores[-3], size) if len(scores) > 2 else None
    batch = exact_quotient(count, groups) if groups else None
    return (1, count) if groups is None or batch is None else (batch, groups)


def _against(operand: Node, step: Node, shape: Shape) -> Node:
    """An operand of an elementwise step, as one that broadcasts against scores of this shape."""
    return parameters.after(ops.Reshape(shape)(step), unbroadcast(operand))


def _multiplying(step: Node, scores: Node) -> Node:
    """Scores are no more exact for a true division by a constant, and it takes as long as `exp`."""
    divisor = build.value_of(step.inputs[-1])
    is_ordinary = divisor is not None and bool(
        ((abs(divisor) > 1e-15) & (abs(divisor) < 1e15)).all()
    )
    if divisor is None or not is_ordinary or step.op != ops.Math("div") or step.dtype != F32:
        return step
    return ops.Math("mul")(scores, build.constant(np.asarray(1 / divisor, F32)))


def _scoring(path: Sequence[Node], shape: Shape) -> tuple[ops.Rescale, list[Node]]:
    steps = [
        (_multiplying(step, previous), previous)
        for previous, step in pairwise(path)
        if isinstance(step.op, ops.Elementwise)
    ]
    others = [
        _against(x, step, shape) for step, scores in steps for x in step.inputs if x is not scores
    ]
    positions, latest, formula = iter(range(1, len(others) + 1)), 0, []
    for number, (step, scores) in enumerate(steps, len(others) + 1):
        assert isinstance(step.op, ops.Elementwise)
        places = tuple(latest if x is scores else next(positions) for x in step.inputs)
        formula.append((step.op, places))
        latest = number
    return ops.Rescale(tuple(formula) or ((ops.Cast(F32), (0,)),)), others
