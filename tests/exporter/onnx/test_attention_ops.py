"""Each attribute and optional input of the attention ops is honoured or refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qcompile
from tests.exporter.onnx.single_nodes import (
    agrees,
    assert_close,
    codes,
    node_model,
    normal,
    refused,
    translated,
)
from tests.support.graphs import schedule_of
from tests.support.onnx_graphs import all_as_written, model_of

GROUPS = {"num_heads": 4, "kv_num_heads": 2}
# The numbers of queries, of new keys and of places in the past, and the sequences' lengths.
STEPS = {
    "padded prompt": (4, 4, 0, [4, 2]),
    "prompt into a buffer": (3, 3, 6, [3, 3]),
    "token": (1, 1, 6, [7, 3]),
    "chunk": (3, 3, 8, [7]),
    "borrowed prompt": (5, 0, 5, [5]),
    "borrowed token": (1, 0, 7, [6, 4]),
}


def some_of(**choices):
    return st.fixed_dictionaries({}, optional={k: st.sampled_from(x) for k, x in choices.items()})


def group_operands(step):
    rows, new, room, lengths = STEPS[step]
    batch, sizes = len(lengths), (np.int32(lengths) - 1, np.array(max(lengths), np.int32))
    shapes = (rows, 64), (new, 32), (new, 32), (2, room, 16), (2, room, 16)
    return [*(normal(batch, *shape) for shape in shapes), *sizes]


@settings(max_examples=120)
@given(
    st.sampled_from(list(STEPS)),
    some_of(
        scale=[0.0, 0.3],
        softcap=[0.0, 2.0],
        causal=[0, 1],
        local_window_size=[-1, 2],
        do_rotary=[0, 1],
        rotary_interleaved=[0, 1],
        smooth_softmax=[-1, 1],
        qk_output=[0, 1, 2],
        sliding_window_cache=[0],
        k_quant_type=["NONE"],
        kv_cache_bit_width=[0],
        qk_norm_epsilon=[1e-5],
    ),
    st.tuples(*[st.booleans()] * 3),
)
def test_group_query_attention(step, options, has):
    operands = group_operands(step)
    batch, rows, _ = operands[0].shape
    positions, bias = codes(batch, rows, high=9, dtype=np.int64), normal(1, 4, rows, operands[6])
    more = [
        x if is_given else None
        for x, is_given in zip((positions, bias, normal(4)), has, strict=True)
    ]
    if not options.get("causal", 1):
        options["local_window_size"] = -1
    outputs = 4 if options.get("qk_output") else 3
    operands += [normal(20, 8), normal(20, 8), *more]
    agrees("ms.GroupQueryAttention", operands, outputs=outputs, **GROUPS, **options)


@pytest.mark.parametrize(
    ("cause", "more", "options"),
    [
        ("sliding_window_cache=1", [], {"sliding_window_cache": 1}),
        ("k_quant_type='PER_TENSOR'", [], {"k_quant_type": "PER_TENSOR"}),
        ("do_rotary needs both tables", [], {"do_rotary": 1}),
        ("do_rotary=2", [], {"do_rotary": 2}),
        ("norms of queries and keys", [*[None] * 7, normal(16), normal(16)], {}),
        ("query_seqlens", [*[None] * 9, np.int32([1, 1])], {}),
    ],
)
def test_forms_of_group_query_attention_that_are_refused(cause, more, options):
    operands = [*group_operands("token"), *more]
    refused(cause, "ms.GroupQueryAttention", operands, outputs=3, **GROUPS, **options)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", ", cos, sin, at", ", cos, sin, at, , sinks"])
def test_one_build_takes_prompts_tokens_and_borrowed_caches(more):
    model = model_of(
        f"""(float[b, s, 64] q, float[b, n, 32] k, float[b, n, 32] v, float[b, 2, p, 16] pk,
             float[b, 2, p, 16] pv, int32[b] last, int32 total, int64[b, s] at)
        => (float[b, s, 64] y, float[b, 2, t, 16] nk, float[b, 2, t, 16] nv)
        {{ y, nk, nv = com.microsoft.GroupQueryAttention
               <num_heads=4, kv_num_heads=2, local_window_size=3, do_rotary={int(bool(more))}>
               (q, k, v, pk, pv, last, total{more}) }}""",
        cos=normal(20, 8),
        sin=normal(20, 8),
        sinks=normal(4),
    )
    compiled = qcompile.compile(model)
    assert "attention" in schedule_of(compiled)
    for operands in map(group_operands, STEPS):
        operands.append(codes(*operands[0].shape[:2], high=9, dtype=np.int64))
        assert_close(compiled(*operands), all_as_written(model, *operands))


@settings(max_examples=80)
@given(
    st.sampled_from([1, 3]),
    st.sampled_from([2, 3, 4]),
    st.sampled_from([None, 0, 2]),
    st.sampled_from(["none", "ends", "ends and starts", "keys", "scores"]),
    some_of(unidirectional=[0, 1], scale=[0.0, 0.3], mask_filter_value=[-2.0, -3e38]),
)
def test_multi_head_attention(rows, new, past, mask, options):
    total = new + (past or 0)
    masks = {
        "ends": np.int32([total, 1]),
        "ends and starts": np.int32([total, 1, 1, 0]),
        "keys": codes(2, total, high=2, dtype=np.int32),
        "scores": codes(2, rows, total, high=2, dtype=np.int32),
    }
    pasts = [] if past is None else [normal(2, 2, past, 8), normal(2, 2, past, 8)]
    given = [normal(2, n, 16) for n in (rows, new, new)]
    operands = [*given, normal(48), masks.get(mask), normal(2, 1, rows, total), *pasts]
    if mask != "ends and starts":
        agrees("ms.MultiHeadAttention", operands, 1e-3, outputs=3, num_heads=2, **options)
    if mask != "scores" or new == rows:
        x = normal(2, new, 12)
        past = None if past is None else np.stack(pasts)
        operands = [x, normal(12, 48) / 3, normal(48), masks.get(mask), past]
        agrees("ms.Attention", operands, 1e-3, outputs=2, num_heads=2, **options)


def test_a_lone_causal_query_sees_every_key():
    model = model_of(
        """(float[1, s, 32] q, float[1, t, 32] k) => (float[1, s, 32] y)
        { y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k) }"""
    )
    compiled = qcompile.compile(model)
    assert "attention" in schedule_of(compiled)
    for rows, keys in (5, 5), (1, 6):
        operands = normal(1, rows, 32), normal(1, keys, 32)
        assert_close([compiled(*operands)], all_as_written(model, *operands))


def test_forms_of_microsofts_attention_that_are_refused():
    x, past = normal(1, 3, 16), normal(1, 2, 2, 8)
    operands = [x, x, x, None, None, None, past, past]
    refused("both present outputs", "ms.MultiHeadAttention", operands, num_heads=2)
    refused("shares its buffer", "ms.MultiHeadAttention", [*operands, np.int32([2])], num_heads=2)
    operands = [x, normal(16, 48), normal(48)]
    refused("three projections", "ms.Attention", operands, num_heads=2, qkv_hidden_sizes=[8] * 3)
    refused("share_buffer=1", "ms.Attention", operands, num_heads=2, past_present_share_buffer=1)
    operands = [x, np.int64([0]), normal(9, 4), normal(9, 4)]
    refused("scale=0.5", "ms.RotaryEmbedding", operands, scale=0.5)
    refused("half as wide", "ms.RotaryEmbedding", operands, num_heads=2, rotary_embedding_dim=4)


@settings(max_examples=80)
@given(
    st.sampled_from(["plain", "past", "buffer"]),
    st.sampled_from([None, bool, np.float32]),
    st.booleans(),
    some_of(
        is_causal=[0, 1],
        scale=[0.3],
        softcap=[0.0, 2.0],
        softmax_precision=[1],
        qk_matmul_output_mode=[0, 1, 3],
    ),
)
def test_the_standard_attention(cache, dtype, in_heads, options):
    sizes = (4, 3, 8), (2, 5, 8), (2, 5, 4)
    given = [normal(2, n, rows, d) if in_heads else normal(2, rows, n * d) for n, rows, d in sizes]
    heads = {} if in_heads else {"q_num_heads": 4, "kv_num_heads": 2}
    mask = dtype and np.maximum(normal(2, 1, 3, 7 if cache == "past" else 5), 0).astype(dtype)
    caches = {
        "past": [normal(2, 2, 2, 8), normal(2, 2, 2, 4)],
        "buffer": [None, None, np.int64([5, 2])],
    }
    operands, outputs = [*given, mask, *caches.get(cache, [])], 1 if cache == "buffer" else 4
    agrees("Attention", operands, opset=24, outputs=outputs, **heads, **options)


@pytest.mark.parametrize(
    ("options", "mask", "seen"),
    [
        ({"is_causal": 1}, [[True, False, True]], [[1, 0, 0], [1, 0, 0], [1, 0, 1]]),
        ({}, [[False, True]], [[0, 1, 0]] * 3),
        ({}, np.full((3, 3), np.finfo("f").min), [[1, 1, 1]] * 3),
        ({"left_window_size": 1, "right_window_size": 0}, None, [[1, 0, 0], [1, 1, 0], [0, 1, 1]]),
        ({"left_window_size": 0, "right_window_size": 2**63 - 1}, None, np.tri(3).T),
    ],
)
def test_what_each_row_of_the_standard_attention_sees(options, mask, seen):
    x, values = np.zeros((1, 1, 3, 3), "f"), np.eye(3, dtype="f")[None, None]
    (shares,) = translated(node_model("Attention", [x, x, values, mask], opset=25, **options), x)
    np.testing.assert_allclose(shares[0, 0], seen / np.sum(seen, 1, keepdims=True), 1e-6)


@pytest.mark.parametrize(
    "call",
    [
        "y = Attention<is_causal=1, q_num_heads=1, kv_num_heads=1>(x, x, x)",
        "y = com.microsoft.MultiHeadAttention<num_heads=1, unidirectional=1>(x, x, x, , last)",
        "y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, "
        "local_window_size=9>(x, x, x, , , last, total, , , , , sinks)",
    ],
)
def test_a_causal_mask_is_not_stored(call, tmp_path):
    length = 4096
    graph = f"(float[1, {length}, 8] x, int32[1] last) => (float[1, {length}, 8] y) {{ {call} }}"
    compiled = qcompile.compile(model_of(graph, 23, total=np.int32(length), sinks=normal(1)))
    compiled.save(path := tmp_path / "model.qcm")
    assert compiled.report.arena_bytes + path.stat().st_size < 256 * length


@pytest.mark.slow
@pytest.mark.parametrize(
    "calls",
    [
        """y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>
               (x, x, x, past, past, last, total)""",
        "y, k, v = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, , , , past, past)",
        "y, k, v = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, , past, past)",
        """r = Reshape(x, shape)  new = Transpose<perm=[0, 2, 1, 3]>(r)
           k = Concat<axis=2>(past, new)
           y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, k)""",
    ],
)
def test_the_size_of_a_head_is_worked_out(calls):
    model = model_of(
        f"""(float[b, s, 32] x, float[b, heads, p, kv_cache_dim] past, int32[b] last, int32 total)
        => (float[b, s, 32] y, float[b, heads, t, kv_cache_dim] k) {{ {calls} }}""",
        23,
        shape=[0, 0, 2, 16],
    )
    compiled = qcompile.compile(model)
    assert "attention" in schedule_of(compiled)
    x, sizes = normal(1, 3, 32), (np.int32([6]), np.array(7, np.int32))
    operands = x, normal(1, 2, 4, 16), *sizes
    assert_close(compiled(*operands), all_as_written(model, *operands))
    with pytest.raises(qcompile.InputError, match="past"):
        compiled(x, normal(1, 2, 4, 8), *sizes)
