"""The ops of ONNX Runtime's fused decoders: rotary embedding, and attention over a cache."""

from __future__ import annotations

import math

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers import statistics
from qcompile.exporter.layers.heads import joined_heads, split_heads, turned
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.products import matmul_of, zero_padded
from qcompile.exporter.onnx.operators.products import transposed
from qcompile.exporter.onnx.registry import MICROSOFT, Call, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose, maximum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, I64


def _turned_at(heads: Node, places: Node, tables: tuple[Node, Node], interleaved: int) -> Node:
    """`places` is [batch, 1, row], or broadcasts to that."""
    rows = build.checked(places, tables[0].shape[0], wrap=False)
    cos, sin = (single(build.gather(table, 0, [rows])) for table in tables)
    return turned(heads, cos, sin, interleaved=bool(interleaved))


def _places(given: Node, rows: Dim) -> Node:
    """From a position for each token, or from that of the first."""
    if given.type.size == 1:
        return build.math("add", build.iota(rows, 2, 3), build.reshape(given, ()))
    return build.reshape(given, (given.shape[0], 1, rows))


@translates("RotaryEmbedding", MICROSOFT)
def rotary_embedding(
    call: Call,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Node:
    if scale != 1 or is_packed_batching:
        raise UnsupportedError("a scale and packed batches are not supported")
    half = rotary_embedding_dim // 2 or static(cos.shape[1], "the size of a head")
    count = num_heads or static(x.shape[-1], "the hidden size") // (2 * half)
    heads = single(x) if x.rank == 4 else split_heads(single(x), count)
    tables = build.take_slice(cos, 1, 0, half), build.take_slice(sin, 1, 0, half)
    heads = _turned_at(heads, _places(positions, heads.shape[2]), tables, interleaved)
    return build.cast(heads if x.rank == 4 else joined_heads(heads), x.dtype)


def _present(past: Node | None, new: Node, before: Node, length: Dim) -> Node:
    """Each sequence's first `before` of the past, then the new ones, and then zeros."""
    joined = new if past is None else build.concat([past, new], 2)
    (batch, heads, rows, _), size = new.shape, joined.shape[2]
    places = build.iota(length, 2, 3)
    since = build.math(
        "add", build.math("min", build.math("sub", places, before), rows), size - rows
    )
    source = build.where(build.math("lt", places, before), places, since)
    indices = [build.iota(batch, 0, 3), build.iota(heads, 1, 3), source]
    return build.gather(zero_padded(joined, [0], [1], 2), 0, indices)


@translates("GroupQueryAttention", MICROSOFT)
def group_query_attention(
    call: Call,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_places: Node,
    total: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sinks: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[Node]:
    counts, (batch, rows, _) = (num_heads, kv_num_heads, kv_num_heads), query.shape
    if key is None or value is None:
        packed = split_heads(single(query), sum(counts))
        heads = [build.take_slice(packed, 1, sum(counts[:at]), counts[at]) for at in range(3)]
    else:
        heads = [
            split_heads(single(x), n) for x, n in zip((query, key, value), counts, strict=True)
        ]
    (longest,), room = call.sizes.dims(total), 0 if past_key is None else past_key.shape[2]
    call.sizes.require(longest - rows, f"{rows} <= {longest}")
    ends = build.math("add", build.reshape(build.cast(last_places, I64), (batch, 1, 1)), 1)
    # A first prompt starts at 0 even where it is padded, and so longer than its sequence.
    before = build.math("mul", build.math("sub", ends, rows), choose(longest - rows - 1, 1, 0))
    before = build.checked(
        build.checked(before, room + 1, wrap=False), longest - rows + 1, wrap=False
    )
    own = build.math("add", before, build.iota(rows, 2, 3))
    if do_rotary and cos is not None and sin is not None:
        places = own if positions is None else _places(positions, rows)
        heads[:2] = (_turned_at(x, places, (cos, sin), rotary_interleaved) for x in heads[:2])
    length = maximum(longest, room)
    presents = [
        _present(past, build.cast(new, query.dtype), before, length)
        for past, new in zip((past_key, past_value), heads[1:], strict=True)
    ]
    keys, values = (ops.Repeat(1, num_heads // kv_num_heads)(single(x)) for x in presents)
    factor = scale or static(keys.shape[3], "the size of a head") ** -0.5
    scores = build.math("mul", matmul_of(heads[0], transposed(keys)), factor)
    if softcap:
        scores = build.math("mul", build.math("tanh", build.math("div", scores, softcap)), softcap)
    if bias is not None:
        scores = build.math(
            "add", scores, zero_padded(single(bias), [0], [length - bias.shape[3]], 3)
        )
    ages = build.math("sub", build.reshape(own, (batch, 1, rows, 1)), build.iota(length, 3, 4))
    seen = build.math("le", 0, ages)
    if local_window_size >= 0:
        seen = build.math("and", seen, build.math("lt", ages, local_window_size))
    scores = build.where(seen, scores, build.scalar(-math.inf, F32))
    if sinks is not None or smooth_softmax == 1:  # one more score, whose share is dropped
        extra = build.scalar(0, F32) if sinks is None else build.along(single(sinks), 1, 4)
        scores, values = build.pad_with(scores, 3, 0, 1, extra), zero_padded(values, [0], [1], 2)
    mixed = joined_heads(matmul_of(statistics.softmax_of(scores, 3, safe=False)[0], values))
    return [build.cast(mixed, query.dtype), *presents]
