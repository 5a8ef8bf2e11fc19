"""Every heavy kernel can keep 32 threads evenly busy, also at batch 1 and for one token."""

import pytest
import torch
import torch.nn.functional as F

from qcompile import api
from qcompile.targets import find_target
from tests.support.graphs import codes, dq, dq_channels, q

THREADS = 32


def convolution(channels, side, outputs, size, groups=1):
    w = codes(outputs, channels // groups, size, size, dtype=torch.int8)
    image = codes(1, channels, side, side).to(memory_format=torch.channels_last)
    return lambda x: q(F.conv2d(dq(x), dq(w, 0.01, 0), None, 1, size // 2, 1, groups)), image


def linear(rows, terms, columns):
    w = codes(columns, terms, dtype=torch.int8)
    return lambda x: F.linear(dq(x), dq(w, 0.01, 0)), codes(rows, terms)


def four_bits(data, columns):
    w = torch.randint(-8, 8, (columns * data.shape[1] // 32, 32), dtype=torch.int8)
    scales, zeros = torch.rand(len(w)) + 1, torch.zeros(len(w), dtype=torch.int64)

    def model(x):
        real = x if x.is_floating_point() else dq(x)
        return F.linear(real, dq_channels(w, scales, zeros, 0).view(columns, -1))

    return model, data


def attention(heads, rows, keys):
    cache = torch.randn(1, heads, keys, 64)
    return F.scaled_dot_product_attention, torch.randn(1, heads, rows, 64), cache, cache.clone()


CASES = {
    "early convolution": lambda: convolution(64, 56, 256, 1),
    "last convolution": lambda: convolution(512, 7, 512, 3),
    "winograd": lambda: convolution(256, 14, 256, 3),
    "depthwise": lambda: convolution(144, 56, 144, 3, 144),
    "a sentence": lambda: linear(128, 1536, 384),
    "a token": lambda: linear(1, 2048, 2048),
    "a token, in groups": lambda: four_bits(codes(1, 2048), 2048),
    "a token, weight-only": lambda: four_bits(torch.randn(1, 2048), 2048),
    "a prompt, in groups": lambda: four_bits(codes(256, 576), 1536),
    "attention": lambda: attention(4, 512, 512),
    "attention for a token": lambda: attention(3, 1, 2048),
    "softmax": lambda: (lambda x: x.softmax(-1), torch.randn(512, 1000)),
    "a gather": lambda: (lambda x, at: x[at], codes(5000, 384), torch.arange(4096)),
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-avx2", "x86-avx512vnni", "x86-amx"])
@pytest.mark.parametrize("name", CASES)
def test_the_main_kernel_has_enough_even_pieces(name, target):
    model, *inputs = CASES[name]()
    captured = api.capture(lambda *given: model(*given), inputs)
    pieces = max(api.lowered(captured, find_target(target))[0].pieces)
    assert pieces / (pieces + -pieces % THREADS) >= 0.75


def test_attention_over_a_few_tokens_is_shared():
    model, *inputs = attention(12, 5, 5)
    captured = api.capture(lambda *given: model(*given), inputs)
    assert max(api.lowered(captured, find_target("x86-avx2"))[0].pieces) >= 12


@pytest.mark.parametrize(("function", "is_shared"), [(torch.tanh, True), (torch.relu, False)])
def test_a_small_tensor_is_shared_if_its_formula_is_long(function, is_shared):
    captured = api.capture(lambda x: function(x), [torch.randn(8, 1024)])
    assert (max(api.lowered(captured, find_target("x86-avx2"))[0].pieces) > 1) == is_shared


def test_a_row_is_not_cut_into_pieces_that_would_each_reduce_it():
    captured = api.capture(lambda x: x - x.amax(1, keepdim=True), [torch.randn(3, 40_000)])
    assert max(api.lowered(captured, find_target("x86-avx2"))[0].pieces) == 3
