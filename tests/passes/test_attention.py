"""Attention is one kernel, however it is spelled."""

import math
from functools import partial, reduce

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from tests.support import c_runner, programs
from tests.support.graphs import codes, dq

sdpa = F.scaled_dot_product_attention


def heads(rows, keys, depth=16, width=None, count=4, groups=2, batch=2):
    shapes = (count, rows, depth), (groups, keys, depth), (groups, keys, width or depth)
    return tuple(torch.randn(batch, *shape) for shape in shapes)


def assert_close(compiled, model, inputs):
    expected = model(*(x.double() if x.is_floating_point() else x for x in inputs)).float()
    reach = float(expected.nan_to_num().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(
        compiled(*inputs), expected, rtol=1e-5, atol=1e-5 * reach, equal_nan=True
    )


def fused(model, *inputs, **options):
    compiled = qcompile.compile(model, inputs, **options)
    qcompile.testing.assert_kernels(compiled, {"attention": 1, "mat_mul": 0})
    return compiled


def check(model, *inputs, **options):
    assert_close(compiled := fused(model, *inputs, **options), model, inputs)
    return compiled


def spelled_out(scoring):
    def model(q, k, v, *rest):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        return scoring(q @ k.mT, *rest).softmax(-1) @ v

    return model


def distances(scores):
    rows, keys = scores.shape[-2:]
    return torch.arange(rows)[:, None] + (keys - rows) - torch.arange(keys)


SCORINGS = {
    "plain": lambda s: s,
    "capped": lambda s: torch.tanh(s / 30) * 30,
    "causal": lambda s: (s / 4).masked_fill(distances(s) < 0, -math.inf),
    "window": lambda s: torch.where((distances(s) >= 0) & (distances(s) < 9), s, -math.inf),
    "least float": lambda s: s + (distances(s) < 0) * torch.finfo(torch.float32).min,
    "slopes": lambda s: s - distances(s).abs() * torch.arange(s.shape[1]).view(-1, 1, 1) / 64,
    "a mask that is undone": lambda s: s.masked_fill(distances(s) < 0, -math.inf).clamp(min=0),
}


@pytest.mark.slow
@given(
    st.sampled_from(list(SCORINGS)),
    st.sampled_from([1, 3, 7, 8, 9, 25, 210]),
    st.sampled_from([2, 7, 33, 128, 300]),
    st.sampled_from([(8, 8), (20, 4), (7, 13), (64, 64), (16, 112)]),
    st.sampled_from([(1, 1), (3, 1), (4, 4), (14, 2)]),
)
def test_any_shape_and_scoring(name, rows, keys, widths, counts):
    check(spelled_out(SCORINGS[name]), *heads(rows, keys, *widths, *counts))


def with_sinks(scoring, shifts=False):
    """As GPT-OSS spells it."""

    def model(q, k, v, sinks):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = scoring(q @ k.mT)
        both = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        both = both - both.max(-1, keepdim=True).values if shifts else both
        return both.softmax(-1)[..., :-1] @ v

    return model


SINKS = torch.tensor([3.0, -2, 9, 0.5])
EXTREME_SINKS = [[-1e30, 1e30, -95, 95], [math.inf, -math.inf, math.nan, 75]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shifts", "target"),
    [("causal", True, "cpu"), ("least float", False, "cpu"), ("plain", True, "generic")],
)
def test_a_sink_takes_its_share_in_the_kernel(name, shifts, target):
    model, shapes = with_sinks(SCORINGS[name], shifts), [*[{2: Dim.DYNAMIC}] * 3, None]
    compiled = check(model, *heads(20, 30), SINKS, target=target, dynamic_shapes=shapes)
    for rows, keys in (1, 700), (5, 3), (40, 9), (200, 270):  # with few keys, some rows see none
        for sinks in SINKS, *map(torch.tensor, EXTREME_SINKS):
            inputs = *heads(rows, keys), sinks
            assert compiled.takes(inputs)
            assert_close(compiled, model, inputs)


@pytest.mark.parametrize("depth", [16, 256, 288])
def test_queries_and_keys_that_are_codes_fuse_while_their_sums_are_exact(depth):
    def model(q, k, v):
        scores = dq(q, 2.0**-9, 0) @ dq(k, 2.0**-7, 255).mT
        return scores.masked_fill(torch.ones(40, 50).triu(11) > 0, -math.inf).softmax(-1) @ dq(v)

    inputs = codes(2, 3, 40, depth), codes(2, 3, 50, depth), codes(2, 3, 50, 16)
    compiled = qcompile.compile(model, inputs)
    qcompile.testing.assert_kernels(compiled, {"attention": int(depth <= 258)})
    assert_close(compiled, model, inputs)


def test_a_sink_for_each_row_is_left_apart():
    def model(q, k, v, sinks):
        return torch.cat([q @ k.mT, sinks], -1).softmax(-1)[..., :-1] @ v

    inputs = *heads(19, 30, groups=4), torch.randn(2, 4, 19, 1) * 5
    qcompile.testing.assert_kernels(compiled := qcompile.compile(model, inputs), {"attention": 0})
    assert_close(compiled, model, inputs)


LEAST = torch.finfo(torch.float32).min
STEPS = {
    "scale": lambda s, pad, bias: s / 4,
    "negate": lambda s, pad, bias: (s * -1).clamp(max=50),
    "cap": lambda s, pad, bias: torch.tanh(s / 30) * 30,
    "bias": lambda s, pad, bias: s + bias,
    "causal": lambda s, pad, bias: s.masked_fill(distances(s) < 0, -math.inf),
    "finite causal": lambda s, pad, bias: s.masked_fill(distances(s) < 0, LEAST),
    "window": lambda s, pad, bias: torch.where(distances(s) < 9, s, -1e37),
    "added padding": lambda s, pad, bias: s + pad * LEAST,
    "filled padding": lambda s, pad, bias: s.masked_fill(pad, -math.inf),
    "mild padding": lambda s, pad, bias: s + pad * -(2.0**40),
    "unpadding": lambda s, pad, bias: s - pad * LEAST,
}


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=4), st.sampled_from([3, 43]))
@example(["causal", "scale", "added padding"], 43)
@example(["finite causal", "scale", "added padding"], 43)
@example(["added padding", "unpadding", "window"], 3)
@example(["causal", "cap", "filled padding"], 43)
def test_masks_scales_and_caps_in_any_order(steps, rows):
    def scoring(scores, *masks):
        return reduce(lambda s, name: STEPS[name](s, *masks), steps, scores)

    padding = torch.arange(43) < torch.tensor([5, 42]).view(2, 1, 1, 1)
    model, inputs = spelled_out(scoring), (*heads(rows, 43), padding, torch.randn(rows, 43))
    compiled = fused(model, *inputs)
    # In float32, since a wider sum would keep the scores that a mask absorbs.
    torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=1e-4, equal_nan=True)


def test_keys_are_skipped_whichever_side_of_the_scale_their_mask_is():
    def scoring(scores, padding):
        return scores.masked_fill(distances(scores) < 0, -math.inf) / 4 + padding

    (q, k, v), model = heads(900, 900, groups=4), spelled_out(scoring)
    padding = (torch.arange(900) >= 600) * LEAST
    expected, compiled = model(q, k, v, padding), fused(model, q, k, v, padding)
    v[:, :, 600:] = math.nan
    torch.testing.assert_close(compiled(q, k, v, padding), expected)
    assert compiled.report.arena_bytes < 900 * 900


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "generic"])
def test_symbolic_sizes_choose_the_kernel_at_each_call(target):
    def model(q, k, v):
        return sdpa(q, k, v, distances(q @ k[:, :1].mT) >= 0, enable_gqa=True)

    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 3
    compiled = check(model, *heads(20, 30), target=target, dynamic_shapes=shapes)
    for rows, keys, batch in (1, 1, 1), (1, 700, 3), (5, 3, 2), (8, 8, 1), (200, 270, 2), (0, 4, 2):
        inputs = heads(rows, keys, batch=batch)
        assert compiled.takes(inputs)
        assert_close(compiled, model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 19])
def test_masks_that_are_inputs_and_rows_that_see_nothing(rows):
    mask = torch.rand(2, 1, rows, 150) > 0.7
    mask[0, 0, 1], mask[1, ..., :131] = False, False
    inputs, bias = heads(rows, 150), torch.randn(4, rows, 150)
    check(lambda *x: sdpa(*x, enable_gqa=True), *inputs, mask)
    check(spelled_out(lambda s, m, b: (s + b).masked_fill(~m, -math.inf)), *inputs, mask, bias)
    check(
        spelled_out(lambda s, m: s.masked_fill(~m, torch.finfo(torch.float32).min)), *inputs, mask
    )


@pytest.mark.parametrize("rows", [1, 16])
def test_what_is_hidden_from_every_row_is_not_read(rows):
    (q, k, v), mask = heads(rows, 400, groups=4), torch.arange(400)[None] < 37
    expected = sdpa(q, k[:, :, :37], v[:, :, :37])
    k[:, :, 37:] = v[:, :, 37:] = math.nan
    torch.testing.assert_close(fused(sdpa, q, k, v, mask)(q, k, v, mask), expected)


@pytest.mark.parametrize("rows", [1, 16])
def test_extreme_scores(rows):
    q, k, v = heads(rows, 200, groups=4)
    q[0, 0], q[0, 1, 0, 0], k[1, 0, 150, 0] = q[0, 0] * 8, math.nan, math.nan
    check(sdpa, q, k, v)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 16])
def test_rows_that_are_cleared_after_the_softmax(rows):
    def model(q, k, v, bias, by_nan):
        shares = (q @ k.mT + bias).softmax(-1)
        empty = shares != shares if by_nan else bias.amax(-1, keepdim=True) == -math.inf
        return torch.where(empty, 0, shares) @ v

    bias = torch.randn(rows, 40)
    bias[1] = -math.inf
    for by_nan in False, True:
        check(partial(model, by_nan=by_nan), *heads(rows, 40, groups=4), bias)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8])
def test_a_long_row_does_not_drift(rows):
    q, k = torch.zeros(1, 1, rows, 8), torch.zeros(1, 1, 1 << 21, 8)
    check(sdpa, q, k, torch.full_like(k, 0.1))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (1, 23), (30, 16), (30, 23)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
def test_a_narrow_cache_is_read_as_it_is(dtype, rows, depth):
    q, *cache = heads(rows, 300, depth)
    cache = [codes(*x.shape, dtype=dtype) if dtype == torch.int8 else x.to(dtype) for x in cache]

    def model(q, *cache):
        reals = (dq(x, 0.01, 3) if dtype == torch.int8 else x for x in cache)
        return sdpa(q, *(x.to(q.dtype) for x in reals), enable_gqa=True)

    compiled = fused(model, q, *cache)
    torch.testing.assert_close(compiled(q, *cache), model(q, *cache))
    assert compiled.report.arena_bytes < cache[0].numel() * 4


def test_memory_is_linear_and_the_bits_are_the_same_on_any_threads():
    inputs = heads(1500, 1500, count=2, batch=1)
    compiled = check(spelled_out(SCORINGS["window"]), *inputs)
    assert compiled.report.arena_bytes < 1500 * 1500 // 2
    results = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(compiled(*inputs))
    assert torch.equal(*results)


@programs.needs(*programs.ARM)
@pytest.mark.parametrize("rows", [1, 30])
def test_on_arm(rows):
    model, inputs = spelled_out(SCORINGS["causal"]), heads(rows, 140)
    compiled = fused(model, *inputs, target="arm-dotprod")
    assert_close(lambda *given: c_runner.run(compiled, *given), model, inputs)


def test_a_softmax_along_another_axis_is_not_attention():
    def model(q, k, v):
        return (q @ k.mT).softmax(-2) @ v

    compiled = qcompile.compile(model, inputs := heads(9, 9, groups=4))
    qcompile.testing.assert_kernels(compiled, {"attention": 0})
    assert_close(compiled, model, inputs)
