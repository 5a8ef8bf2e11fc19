"""The standard `Attention`.

Its defining function builds a mask of every row by every key, and misplaces the causal part beside
a mask that broadcasts over rows.
"""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Literal

from qcompile.exporter.captured import MOST_ELEMENTS
from qcompile.exporter.layers.heads import joined_heads, split_heads
from qcompile.exporter.layers.precision import single
from qcompile.exporter.onnx.dimensions import imply_equal
from qcompile.exporter.onnx.operators.scores import after_past, capped, hidden, mixed, scores_of
from qcompile.exporter.onnx.registry import Call, Flag, translates
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL, I64, expect

_FIRST_WITH_SHORT_MASKS = 24


@translates("Attention", ignores="softmax_precision")
def attention(
    call: Call,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    filled: Node | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    is_causal: Flag = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    softmax_precision: int = 0,
) -> list[Node]:
    """`filled` has the number of real keys in each sequence's cache, the new ones included."""
    expect((past_key is None) == (past_value is None), "a past needs keys and values")
    expect(past_key is None or filled is None, "a past cannot have nonpad_kv_seqlen")
    queries, keys, values = (
        x if x.rank == 4 else split_heads(x, count)
        for x, count in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    )
    imply_equal(call.sizes, [queries.shape[3], keys.shape[3]])
    keys, values = after_past(call, past_key, keys), after_past(call, past_value, values)
    products = scores_of(single(queries), single(keys), scale)
    scores = bounded = capped(products, softcap)
    if mask is not None:
        scores = _masked(call, scores, mask)

    rows, at = queries.shape[2], build.iota(keys.shape[2], 3, 4)
    start, limits = build.scalar(0 if past_key is None else past_key.shape[2], I64), []
    if filled is not None:
        ends = build.reshape(filled, (queries.shape[0], 1, 1, 1))
        start = build.math("sub", ends, rows)
        limits.append(build.math("lt", at, ends))
    own = build.math("add", build.iota(rows, 2, 4), start)
    if is_causal or right_window_size >= 0:
        ahead = 0 if is_causal else min(right_window_size, MOST_ELEMENTS)
        limits.append(build.math("le", at, build.math("add", own, ahead)))
    if left_window_size >= 0:
        behind = min(left_window_size, MOST_ELEMENTS)
        limits.append(build.math("le", build.math("sub", own, behind), at))
    if limits:
        scores = hidden(scores, reduce(partial(build.math, "and"), limits))

    shares = build.softmax(scores, 3, safe=True)[0]
    result = mixed(shares, single(values))
    result = result if query.rank == 4 else joined_heads(result)
    shown = (products, bounded, scores, shares)[qk_matmul_output_mode]
    return [build.cast(result, query.dtype), keys, values, build.cast(shown, query.dtype)]


def _masked(call: Call, scores: Node, mask: Node) -> Node:
    if call.opset >= _FIRST_WITH_SHORT_MASKS and mask.rank:
        mask = mask if mask.dtype == BOOL else build.cast(mask, scores.dtype)
        missing = scores.shape[3] - mask.shape[-1]
        expect(not isinstance(missing, int) or missing >= 0, f"the mask {mask.type} is too long")
        call.sizes.require(missing, f"{mask.shape[-1]} <= {scores.shape[3]}")
        hiding = build.scalar(False if mask.dtype == BOOL else -math.inf, mask.dtype)
        mask = build.pad_with(mask, mask.rank - 1, 0, missing, hiding)
    mask = build.fitted(mask, scores.shape)
    if mask.dtype == BOOL:
        return hidden(scores, mask)
    return build.math("add", scores, build.cast(mask, scores.dtype))
