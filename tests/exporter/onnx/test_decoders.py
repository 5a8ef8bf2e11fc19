"""The ops of fused ONNX decoders, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import qcompile
from tests.support.graphs import schedule_of
from tests.support.onnx_graphs import as_written, model_of

RANDOM = np.random.default_rng(0)
TURNS = np.arange(64)[:, None] * 100.0 ** (-np.arange(8) / 8)
TABLES = {"cos": np.cos(TURNS).astype("f"), "sin": np.sin(TURNS).astype("f")}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def agrees(model, *calls, schedule=""):
    compiled = qcompile.compile(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert schedule in schedule_of(compiled)
    for inputs in calls:
        ours, names = compiled(*inputs), (x.name for x in session.get_inputs())
        theirs = session.run(None, dict(zip(names, inputs, strict=True)))
        for a, b in zip(ours if isinstance(ours, tuple) else [ours], theirs, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max(), rtol=1e-5, strict=True)
    result = qcompile.validate(compiled, model, calls[-1])
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "more"),
    [
        ("", ""),
        (", do_rotary=1, scale=0.1", ", cos, sin"),
        (", do_rotary=1, rotary_interleaved=1, local_window_size=4", ", cos, sin"),
        (", softcap=2.0", ""),
        (", smooth_softmax=1", ""),
        ("", ", , , , , sinks"),
    ],
)
def test_group_query_attention(options, more):
    model = model_of(
        f"""(float[b, s, 64] q, float[b, s, 32] k, float[b, s, 32] v, float[b, 2, p, 16] pk,
             float[b, 2, p, 16] pv, int32[b] last, int32 total)
        => (float[b, s, 64] y, float[b, 2, t, 16] nk, float[b, 2, t, 16] nv)
        {{ y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{options}>
                       (q, k, v, pk, pv, last, total{more}) }}""",
        sinks=normal(4),
        **TABLES,
    )

    def call(rows, room, lengths):
        new = (normal(len(lengths), rows, width) for width in (64, 32, 32))
        pasts = (normal(len(lengths), 2, room, 16) for _ in range(2))
        return *new, *pasts, np.int32(lengths) - 1, np.array(max(lengths), np.int32)

    calls = call(11, 0, [11, 11]), call(1, 20, [21, 9]), call(9, 13, [22]), call(1, 30, [7])
    agrees(model, *calls, schedule="attention")
    with pytest.raises(IndexError):
        qcompile.compile(model)(*call(1, 3, [9]))


@pytest.mark.slow
def test_packed_heads_with_positions_and_a_bias():
    model = model_of(
        """(float[1, s, 128] x, float[1, 2, p, 16] pk, int32[1] last, int32 total, int64[1, s] at,
            float[1, 4, s, t] bias)
        => (float[1, s, 64] y, float[1, 2, t, 16] k, float[1, 2, t, 16] v)
        { y, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
                    (x, , , pk, pk, last, total, cos, sin, at, bias) }""",
        **TABLES,
    )
    sizes, at = (np.int32([7]), np.array(8, np.int32)), np.array([[9, 2, 30]])
    call = normal(1, 3, 128), normal(1, 2, 5, 16), *sizes, at, normal(1, 4, 3, 8)
    agrees(model, call, schedule="attention")


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", ", unidirectional=1, scale=0.3"])
@pytest.mark.parametrize("mask", ["b", "b, t", "b, s, t"])
def test_attention_with_a_cache_a_mask_and_a_bias(mask, options):
    shared = f"int32[{mask}] m, float[1, 2, s, t] a, float[b, s, 32] x"
    heads = model_of(
        f"""({shared}, float[b, 2, p, 16] past) => (float[b, s, 32] y, float[b, 2, t, 16] k)
        {{ y, k, v = com.microsoft.MultiHeadAttention<num_heads=2{options}>
                     (x, x, x, bias, m, a, past, past) }}""",
        bias=normal(96),
    )
    seen = np.int32(RANDOM.random((3, 9, 13)) > 0.3) | (np.arange(13) == 0)
    given = {"b": np.int32([13, 2, 8]), "b, t": seen[:, 0], "b, s, t": seen}[mask]
    inputs = given, normal(1, 2, 9, 13), normal(3, 9, 32)
    agrees(heads, (*inputs, normal(3, 2, 4, 16)), schedule="attention")
    fused = model_of(
        f"""({shared}, float[2, b, 2, p, 16] past) => (float[b, s, 32] y, float[2, b, 2, t, 16] kv)
        {{ y, kv = com.microsoft.Attention<num_heads=2{options}>(x, w, bias, m, past) }}""",
        w=normal(32, 96) / 6,
        bias=normal(96),
    )
    agrees(fused, (*inputs, normal(2, 3, 2, 4, 16)), schedule="attention")


def test_attention_that_is_spelled_out_in_float16():
    model = model_of(
        """(float16[4, 30, 16] q, float16[4, 16, 50] k, float16[4, 50, 16] v)
        => (float16[4, 30, 16] y)
        { s = MatMul(q, k)  p = Softmax<axis=-1>(s)  y = MatMul(p, v) }"""
    )
    inputs = tuple(normal(4, *x).astype(np.float16) for x in ((30, 16), (16, 50), (50, 16)))
    compiled = qcompile.compile(model)
    assert "attention" in schedule_of(compiled)
    np.testing.assert_allclose(compiled(*inputs), as_written(model, *inputs), rtol=2e-3, atol=1e-3)


def test_cross_attention_over_heads():
    model = model_of(
        """(float[2, s, 32] q, float[2, 2, t, 16] k, float[2, 2, t, 16] v) => (float[2, s, 32] y)
        { y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v) }"""
    )
    agrees(
        model, (normal(2, 3, 32), normal(2, 2, 20, 16), normal(2, 2, 20, 16)), schedule="attention"
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", ["is_causal=1", "softcap=3.0"])
def test_the_standard_attention_op(options):
    model = model_of(
        f"""(float[2, 4, s, 16] q, float[2, 2, s, 16] k, float[2, 2, s, 16] v)
        => (float[2, 4, s, 16] y) {{ y = Attention<{options}>(q, k, v) }}""",
        23,
    )
    agrees(model, tuple(normal(2, n, 20, 16) for n in (4, 2, 2)), schedule="attention")


@pytest.mark.parametrize(
    ("shape", "options", "positions"),
    [
        ((2, 5, 48), "interleaved=0", np.array([7])),
        ((2, 3, 5, 16), "interleaved=1", RANDOM.integers(0, 64, (2, 5))),
        ((2, 5, 48), "num_heads=2, rotary_embedding_dim=16", RANDOM.integers(0, 64, (2, 5))),
    ],
)
def test_rotary_embedding(shape, options, positions):
    model = model_of(
        f"""(float{list(shape)} x, int64{list(positions.shape)} at) => (float{list(shape)} y)
        {{ y = com.microsoft.RotaryEmbedding<{options}>(x, at, cos, sin) }}""",
        **TABLES,
    )
    agrees(model, (normal(*shape), positions))


def test_simplified_norms():
    model = model_of(
        """(float[b, s, 40] x) => (float[b, s, 40] y, float[b, s, 40] sums) {
            t = SimplifiedLayerNormalization<axis=-1, epsilon=1e-3>(x, g)
            y, , , sums = com.microsoft.SkipSimplifiedLayerNormalization(t, x, g, g) }""",
        g=normal(40),
    )
    agrees(model, (normal(2, 3, 40),))


@pytest.mark.parametrize("kind", [0, 1])
def test_weights_from_a_table(kind):
    model = model_of(
        f"""(float[n, 192] x) => (float[n, 40] y) {{
        y = com.microsoft.MatMulBnb4<K=192, N=40, block_size=64, quant_type={kind}>(x, w, s) }}""",
        w=RANDOM.integers(0, 256, 192 * 20, np.uint8),
        s=normal(120),
    )
    agrees(model, (normal(1, 192),), (normal(9, 192),), schedule="4-bit weights from a table")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "groups", "schedule"),
    [
        (", accuracy_level=4", None, "grouped integers, 4-bit"),
        ("", RANDOM.permutation(128) // 32, "4-bit weights"),
        ("", RANDOM.integers(0, 4, 128), "float"),
    ],
)
def test_rounded_activations_and_reordered_groups(options, groups, schedule):
    model = model_of(
        f"""(float[n, 128] x) => (float[n, 40] y) {{ y = com.microsoft.MatMulNBits
            <K=128, N=40, bits=4, block_size=32{options}>
            (x, w, s, {"z" if groups is None else ", g"}) }}""",
        w=RANDOM.integers(0, 256, (40, 4, 16), np.uint8),
        s=normal(40, 4),
        z=RANDOM.integers(0, 256, (40, 2), np.uint8),
        g=np.int32(0 if groups is None else groups),
    )
    # These round without ties, so every runtime's formula gives the same codes.
    x = RANDOM.integers(-126, 126, (9, 4, 32)) + RANDOM.uniform(-0.4, 0.4, (9, 4, 32))
    x[..., 0] = 127
    x = (x * RANDOM.random((9, 4, 1))).reshape(9, 128).astype("f")
    agrees(model, (x[:1],), (x,), schedule=schedule)
