"""The ops of ONNX Runtime's fused decoders: rotary embedding, and attention over a cache."""

from __future__ import annotations

from typing import Literal

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.heads import joined_heads, split_heads, turned
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.products import zero_padded
from qcompile.exporter.onnx.operators.scores import after_past, capped, hidden, mixed, scores_of
from qcompile.exporter.onnx.registry import MICROSOFT, Call, Flag, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build
from qcompile.ir.arithmetic import maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, I64, expect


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
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Node:
    if scale != 1:
        raise UnsupportedError(f"the attribute scale={scale} is not supported")
    half = static(cos.shape[1], "the size of a head")
    if rotary_embedding_dim not in (0, 2 * half):  # ONNX Runtime would misread wider tables
        raise UnsupportedError(f"turning {rotary_embedding_dim} terms needs tables half as wide")
    count = num_heads or static(x.shape[-1], "the hidden size") // (2 * half)
    heads = single(x) if x.rank == 4 else split_heads(single(x), count)
    heads = _turned_at(heads, _places(positions, heads.shape[2]), (cos, sin), interleaved)
    return build.cast(heads if x.rank == 4 else joined_heads(heads), x.dtype)


def _present(call: Call, past: Node | None, new: Node, before: Node, length: Dim) -> Node:
    """Each sequence's first `before` of the past, then the new ones, and then zeros."""
    joined = after_past(call, past, new)
    (batch, heads, rows, _), size = new.shape, joined.shape[2]
    places = build.iota(length, 2, 3)
    since = build.math(
        "add", build.math("min", build.math("sub", places, before), rows), size - rows
    )
    source = build.where(build.math("lt", places, before), places, since)
    indices = [build.iota(batch, 0, 3), build.iota(heads, 1, 3), source]
    return build.gather(zero_padded(joined, [0], [1], 2), 0, indices)


@translates(
    "GroupQueryAttention", MICROSOFT, ignores="qk_norm_epsilon q_norm_epsilon k_norm_epsilon"
)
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
    *later: Node | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: Flag = 1,
    local_window_size: int = -1,
    do_rotary: Flag = 0,
    rotary_interleaved: Flag = 0,
    smooth_softmax: int = -1,
    qk_output: Literal[0, 1, 2] = 0,
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 1e-6,
    k_norm_epsilon: float = 1e-6,
) -> list[Node]:
    if any(later[2:]):  # the first two scale a quantized cache, and mean nothing to another
        raise UnsupportedError("norms of queries and keys, and query_seqlens, are not supported")
    expect(causal == 1 or local_window_size < 0, "only causal attention can have a window")
    expect((past_key is None) == (past_value is None), "a past needs keys and values")
    queries, keys, values = _heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, rows, _), new = queries.shape, keys.shape[2]
    (longest,), room = call.sizes.dims(total), 0 if past_key is None else past_key.shape[2]
    if past_value is not None:
        call.sizes.require_equal(past_value.shape[2], room)
    # Known from the sizes alone, if the graph is for one sequence with no padding.
    is_plain = (
        batch == 1 and new == rows and longest == room + rows and call.sizes.is_derived(last_places)
    )
    is_plain = is_plain and call.sizes.dims(last_places) == [longest - 1]
    length = longest if is_plain else maximum(longest, room)
    call.sizes.require(longest - rows, f"{rows} <= {longest}")
    # A layer that borrows another's cache adds nothing to it.
    call.sizes.require(minimum(rows - new, maximum(new - rows, -new)), f"{new} in (0, {rows})")

    ends = build.math("add", build.reshape(build.cast(last_places, I64), (batch, 1, 1)), 1)
    # A first prompt starts at 0 even where it is padded, and so longer than its sequence.
    is_later = build.math("lt", rows, build.scalar(longest, I64))
    start = build.where(is_later, build.math("sub", ends, rows), build.scalar(0, I64))
    start = build.checked(start, length - rows + 1, wrap=False)
    kept = (
        start
        if new == rows
        else build.where(build.math("eq", build.scalar(new, I64), 0), ends, start)
    )
    kept = build.checked(kept, room + 1, wrap=False)
    own = build.math("add", room if is_plain else start, build.iota(rows, 2, 3))

    if do_rotary:
        if cos is None or sin is None:
            raise UnsupportedError("do_rotary needs both tables")
        places = own if positions is None else _given_places(positions, batch, rows, is_later)
        queries, keys = (
            _turned_at(
                x, build.take_slice(places, 2, 0, x.shape[2]), (cos, sin), rotary_interleaved
            )
            for x in (queries, keys)
        )
    presents = [
        after_past(call, past, x) if is_plain else _present(call, past, x, kept, length)
        for past, x in zip(
            (past_key, past_value),
            (build.cast(x, query.dtype) for x in (keys, values)),
            strict=True,
        )
    ]

    has_sink = sinks is not None or smooth_softmax == 1
    keys, values = map(single, presents)
    scores = capped(scores_of(queries, keys, scale or None), softcap)
    if bias is not None:
        call.sizes.require_equal(bias.shape[3], longest)
        padded = zero_padded(single(bias), [0], [length - bias.shape[3]], 3)
        scores = build.math("add", scores, padded)
    at, own = build.iota(length, 3, 4), build.reshape(own, (batch, 1, rows, 1))
    last = build.math("sub", build.reshape(ends, (batch, 1, 1, 1)), 1)
    latest = last if not causal else own if is_plain else build.math("min", own, last)
    seen = build.math("le", at, latest)
    if local_window_size >= 0:
        # ONNX Runtime's two kernels differ on where the window of a row of padding ends.
        end = latest if softcap or has_sink or qk_output or query.dtype != F32 else own
        is_near = build.math("lt", build.math("sub", end, local_window_size), at)
        seen = build.math("and", seen, is_near)
    masked = hidden(scores, seen)
    if has_sink:  # one more score, whose share is dropped
        sink = build.scalar(0, F32) if sinks is None else build.along(single(sinks), 1, 4)
        masked = build.concat([masked, build.broadcast(sink, (*masked.shape[:3], 1))], 3)
    shares = build.take_slice(build.softmax(masked, 3, safe=True)[0], 3, 0, length)
    results = [build.cast(joined_heads(mixed(shares, values)), query.dtype), *presents]
    if qk_output:
        shown = build.where(seen, scores, build.scalar(0, F32)) if qk_output == 1 else shares
        results.append(build.cast(build.take_slice(shown, 3, 0, longest), query.dtype))
    return results


def _heads(
    query: Node, key: Node | None, value: Node | None, count: int, shared: int
) -> list[Node]:
    counts = count, shared, shared
    if key is None or value is None:
        expect(key is value, "keys and values must be given together")
        packed = split_heads(single(query), sum(counts))
        return [build.take_slice(packed, 1, sum(counts[:at]), counts[at]) for at in range(3)]
    return [split_heads(single(x), n) for x, n in zip((query, key, value), counts, strict=True)]


def _given_places(positions: Node, batch: Dim, rows: Dim, is_later: Node) -> Node:
    """In a first prompt, every sequence counts on from the very first position."""
    given = build.reshape(positions, (batch, 1, rows))
    first = build.take_slice(build.take_slice(given, 0, 0, 1), 2, 0, 1)
    return build.where(is_later, given, build.math("add", first, build.iota(rows, 2, 3)))
