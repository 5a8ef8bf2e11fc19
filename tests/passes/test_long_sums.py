"""Integer products with more terms than 32 bits can add."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import qcompile
from tests.support.graphs import codes, dq
from tests.support.oracles import check, integer_products, of_calls


def high(*shape):
    """Nearly the largest codes, so that long sums do overflow."""
    return codes(*shape) | 0xF8


def exactly(model):
    """Every scale is one, so doubles hold the sums."""
    return lambda *x: [y.float() for y in model(*x, real=lambda x, zero: x.double() - zero)]


def real(x, zero):
    return dq(x, 1.0, zero)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_long_matmuls_and_convolutions_are_exact(target):
    rows, planes, taps = high(3, 40_000), high(4, 4200, 3, 3), high(2, 1, 40_000)

    def model(x, real=real):
        image, signal = x[:, :100_800].reshape(1, 8400, 3, 4), x[None, :, :80_010]
        results = (
            F.linear(real(x[:, :40_000], 1), real(rows, 2)),
            F.conv2d(real(image, 3), real(planes, 0), groups=2),
            F.conv1d(real(signal, 0), real(taps, 1), stride=3, dilation=2),
        )
        return list(results)

    x = high(1, 100_800)
    compiled, expected = qcompile.compile(model, (x,), target), exactly(model)(x)
    assert all(y.min() > 2**31 for y in expected)
    assert all(map(torch.equal, compiled(x), expected))
    assert integer_products(compiled) == 6


def test_onnx_takes_the_sums_themselves():
    random = np.random.default_rng(0)
    model = of_calls(
        "uint8[n, 70000] x",
        ["MatMulInteger(x, w, z)"],
        w=random.integers(-60, 60, (70_000, 5), np.int8),
        z=np.uint8(7),
    )
    compiled = check(model, (random.integers(0, 256, (2, 70_000), np.uint8),), target="cpu")
    assert integer_products(compiled) == 3


@pytest.mark.slow
@pytest.mark.parametrize("most", [None, 99_999])
def test_a_symbolic_length_is_split_once_it_is_known_to_get_long(most):
    def model(a, b, real=real):
        return [real(a, 1) @ real(b, 2)]

    def operands(length):
        return high(2, 3, length), high(2, length, 2)

    length = Dim("length", max=most)
    compiled = qcompile.compile(model, operands(8), dynamic_shapes=({2: length}, {1: length}))
    assert any("reduce" in kernel.name for kernel in compiled.report.kernels) == bool(most)
    for inputs in map(operands, (0, 5, 32_769, 70_001)):
        assert torch.equal(*compiled(*inputs), *exactly(model)(*inputs))
