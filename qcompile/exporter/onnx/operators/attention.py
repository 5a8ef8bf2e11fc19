"""Microsoft's attention ops, by their definitions. A pass makes one op of each again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.heads import joined_heads, split_heads, turned
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.onnx.dimensions import imply_equal
from qcompile.exporter.onnx.operators.products import with_bias
from qcompile.exporter.onnx.operators.quantized_operators import real_of
from qcompile.exporter.onnx.operators.scores import after_past, mixed, scores_of
from qcompile.exporter.onnx.registry import MICROSOFT, Call, Flag, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, I64, expect

_LEAST = float(np.finfo(F32).min)
_ROTARY_BASE = 10000.0


def _seen(mask: Node, batch: Dim, length: Dim) -> Node:
    """From lengths, from ends and starts, or from a mask of keys or of scores."""
    keys = build.iota(length, 3, 4)
    if mask.rank in (2, 3):
        rows = mask.shape[1] if mask.rank == 3 else 1
        return build.math("lt", 0, build.reshape(mask, (batch, 1, rows, length)))
    # The longest form has the offsets of packed sequences after the lengths.
    if mask.shape not in ((batch,), (2 * batch,), (3 * batch + 2,)):
        raise UnsupportedError(f"a mask of type {mask.type} is not supported")
    keys = build.cast(keys, mask.dtype)
    seen = build.math("lt", keys, build.along(build.take_slice(mask, 0, 0, batch), 0, 4))
    if mask.shape != (2 * batch,):
        return seen
    starts = build.along(build.take_slice(mask, 0, batch, batch), 0, 4)
    return build.math("and", seen, build.math("le", starts, keys))


def _attend(
    heads: Sequence[Node],
    mask: Node | None,
    bias: Node | None,
    past: Dim,
    is_causal: int,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0,
) -> tuple[Node, Node]:
    """The result and the scores."""
    queries, keys, values = heads
    (batch, _, rows, _), length = queries.shape, keys.shape[2]
    scores = scores_of(queries, keys, scale or None)
    scores = scores if bias is None else build.math("add", scores, single(bias))
    if mask is not None and mask.shape[1:] != (1,):  # one that broadcasts over keys hides none
        penalties = build.scalar(0, F32), build.scalar(mask_filter_value, F32)
        scores = build.math("add", scores, build.where(_seen(mask, batch, length), *penalties))
    if is_causal:
        row = build.iota(rows, 2, 4)
        last = row if past == 0 else build.math("add", row, past)
        if past + rows != length:  # the last row is never masked, however many keys are new
            last = build.where(build.math("eq", row, rows - 1), build.scalar(length, I64), last)
        seen = build.math("le", build.iota(length, 3, 4), last)
        scores = build.where(seen, scores, build.scalar(_LEAST, F32))
    return joined_heads(mixed(build.softmax(scores, 3, safe=False)[0], values)), scores


@translates("Attention", MICROSOFT)
def attention(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    score_bias: Node | None = None,
    past_length: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: Flag = 0,
    do_rotary: Flag = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: Literal[0] = 0,
    **options: Any,
) -> list[Node]:
    if past_length is not None:
        raise UnsupportedError("a past that shares its buffer with the present is not supported")
    projected = with_bias(matmul_of(single(x), single(weight)), bias)
    widths = qkv_hidden_sizes or [static(weight.shape[1], "the hidden size") // 3] * 3
    fits = len(widths) == 3 and min(widths) > 0 and sum(widths) == weight.shape[1]
    expect(fits, f"{weight.type} does not hold three projections of the sizes {list(widths)}")
    heads = [
        split_heads(build.take_slice(projected, 2, sum(widths[:at]), widths[at]), num_heads)
        for at in range(3)
    ]
    before = 0 if past is None else past.shape[3]
    if do_rotary:
        half = (rotary_embedding_dim or widths[0] // num_heads) // 2
        rates = build.math(
            "pow", _ROTARY_BASE, build.math("div", build.cast(build.iota(half, 3, 4), F32), -half)
        )
        places = build.cast(build.math("add", build.iota(x.shape[1], 2, 4), before), F32)
        angles = build.math("mul", places, rates)
        heads[:2] = (
            turned(each, build.math("cos", angles), build.math("sin", angles)) for each in heads[:2]
        )
    if past is not None:
        expect(past.rank == 5 and call.outputs > 1, "a past must have five axes, and a present")
        call.sizes.require_equal(past.shape[0], 2)
        for at in 1, 2:
            earlier = build.reshape(build.take_slice(past, 0, at - 1, 1), past.shape[1:])
            heads[at] = after_past(call, single(earlier), heads[at])
    results = [_attend(heads, mask, score_bias, before, unidirectional, **options)[0]]
    if call.outputs > 1:
        results.append(
            build.concat([build.reshape(each, (1, *each.shape)) for each in heads[1:]], 0)
        )
    return [build.cast(each, x.dtype) for each in results]


@translates("QAttention", MICROSOFT)
def quantized_attention(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node,
    x_scale: Node,
    w_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    past: Node | None = None,
    *,
    unidirectional: Flag = 0,
    do_rotary: Literal[0] = 0,  # ONNX Runtime ignores it on a CPU, and not on a GPU
    past_present_share_buffer: Literal[0] = 0,
    **attributes: Any,
) -> list[Node]:
    reals = real_of(x, x_scale, x_zero), real_of(weight, w_scale, w_zero)
    results = attention(call, *reals, bias, mask, past, unidirectional=unidirectional, **attributes)
    return [build.cast(each, bias.dtype) for each in results]


@translates("MultiHeadAttention", MICROSOFT)
def multi_head_attention(
    call: Call,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    score_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *beams: Node | None,
    num_heads: int,
    unidirectional: Flag = 0,
    **options: Any,
) -> list[Node]:
    if beams:
        raise UnsupportedError("a past that shares its buffer with the present is not supported")
    given = [each for x in (query, key, value) if x is not None for each in _unpacked(x)]
    expect(len(given) == 3, "queries, keys and values must all be given")
    if past_key is not None or past_value is not None:
        # In any other form, ONNX Runtime leaves the past out.
        expect(past_key is not None and past_value is not None, "a past needs keys and values")
        expect(call.outputs > 2, "a past needs both present outputs")
        expect(given[1].rank == 3, "keys that are in heads already cannot have a past")
    heads: list[Node] = []
    start: Dim = 0
    for x in map(single, given):
        width = x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3]
        if x.rank == 3:  # what is in heads already has had its bias
            x = split_heads(
                with_bias(x, bias and build.take_slice(bias, 0, start, width)), num_heads
            )
        imply_equal(call.sizes, [x.shape[1], num_heads])
        heads.append(x)
        start += width
    imply_equal(call.sizes, [x.shape[3] for x in heads[:2]])
    for at, past in enumerate((past_key, past_value), 1):
        heads[at] = after_past(call, past and single(past), heads[at])
    before = 0 if past_key is None else past_key.shape[2]
    result, scores = _attend(heads, mask, score_bias, before, unidirectional, **options)
    return [build.cast(each, query.dtype) for each in (result, *heads[1:], scores)]


def _unpacked(x: Node) -> list[Node]:
    """Five axes hold two or three operands: [batch, row, head, operand, term]."""
    if x.rank != 5:
        return [x]
    count, shape = static(x.shape[3], "the packing"), (*x.shape[:2], x.shape[2] * x.shape[4])
    return [build.reshape(build.take_slice(x, 3, at, 1), shape) for at in range(count)]
