"""Byte products that sum in 16 bits are exact for any data, also right at their limits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.lowering import build
from qcompile.lowering.codegen.values import joined
from qcompile.lowering.cpu.backend import CpuBackend
from qcompile.lowering.cpu.isa.avx512 import AVX512
from qcompile.lowering.cpu.products.without_vnni import clipping
from qcompile.lowering.cpu.products.without_vnni.clipped import ClippedRoute
from qcompile.targets import find_target
from tests.lowering.operands import weights
from tests.support.graphs import codes, dq, schedule_of


def _in_halves(function):
    def wide(*operands):
        if operands[0].lanes * operands[0].dtype.itemsize <= 32:
            return function(*operands)
        halves = [x.parts(x.lanes // 2) if getattr(x, "lanes", 1) > 1 else [x, x] for x in operands]
        return joined([function(*each) for each in zip(*halves, strict=True)])

    return wide


_WIDE = AVX512.byte_pairs
_EMULATED = replace(_WIDE, multiply=_in_halves(_WIDE.multiply), widen=_in_halves(_WIDE.widen))


@pytest.fixture(scope="module", params=["x86-avx2", "x86-avx512"])
def target(request):
    """Without AVX-512, its tiles run on pairs of AVX2's instructions."""
    if find_target("x86-avx2").missing_here():
        pytest.skip("needs AVX2")
    if not find_target(request.param).missing_here():
        yield request.param
        return
    backend = CpuBackend(find_target("x86-avx2"))
    backend.routes = [ClippedRoute(backend.isa, _EMULATED)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "backend_for", lambda _: backend)
        yield "x86-avx2"


def layer(w, target):
    compiled = qcompile.compile(
        lambda x: F.linear(dq(x, 1.0, 128), dq(w, 1.0, 0)),
        (codes(24, w.shape[1]),),
        target,
        dynamic_shapes=({0: Dim.AUTO},),
    )
    assert "clipped bytes" in schedule_of(compiled)
    return compiled


def assert_exact(compiled, x, w):
    x = x.round().clamp(0, 255).to(torch.uint8)
    assert torch.equal(compiled(x), F.linear(x.double() - 128, w.double()).float())


@pytest.mark.slow
@settings(max_examples=10)
@given(
    draws=st.data(),
    channels=st.sampled_from([32, 35, 64, 96, 100]),
    columns=st.sampled_from([48, 49, 272, 600]),
    window=st.sampled_from([(1, 1, 1), (3, 2, 1), (2, 1, 2)]),
)
def test_any_share_of_outliers(target, draws, channels, columns, window):
    size, stride, groups = window
    w = draws.draw(weights(columns * groups, channels, size, size))

    def convolve(x, w):
        return F.conv2d(x, w, None, stride, 0, 1, groups)

    compiled = qcompile.compile(
        lambda x: convolve(dq(x, 1.0, 128), dq(w, 1.0, 0)),
        (codes(1, channels * groups, 9, 9),),
        target,
        dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},),
    )
    assert "clipped bytes" in schedule_of(compiled)
    kinds = [(0, 20, 0.01), (128, 5, 0.02), (255, 20, 0.003), (90, 0, 1), (0, 0, 0), (99, 35, 0)]
    for width, (centre, spread, share) in enumerate(kinds, 5):
        x = torch.randn(1, channels * groups, 5, width) * spread + centre
        x = x.clamp(0, 255).to(torch.uint8)
        x = torch.where(torch.rand(x.shape) < share, codes(*x.shape) // 85 * 85, x)
        assert torch.equal(compiled(x), convolve(x.double() - 128, w.double()).float())


@pytest.mark.slow
@pytest.mark.parametrize("depth", [48, 96, 192, 256])
def test_data_in_line_with_the_weights_makes_the_largest_sums(target, depth):
    """Each unit has weights of its own size, so a limit that is read from another one fails."""
    sizes = torch.randint(70, 128, (depth // 16,)).repeat_interleave(16)
    w = ((torch.randint(0, 2, (64, depth)) * 2 - 1) * sizes).to(torch.int8)
    compiled = layer(w, target)
    for length in (16, 32, 64):
        for size in np.linspace(0.9, 1.1, 9) * 32767 / (length / 2):
            for row, start in np.ndindex(5, depth // length):
                x, run = torch.full((7, depth), 128.0), slice(start * length, (start + 1) * length)
                line = w[row, run].float()
                x[row + 2, run] += (-1) ** row * line * size / line.square().mean()
                assert_exact(compiled, x, w)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [-128, 1, 127])
def test_one_loud_pair_of_codes_around_any_centre(target, weight):
    w = torch.zeros(48, 64, dtype=torch.int8)
    w[:, 20:22] = weight
    compiled = layer(w, target)
    for centre in (0, 127, 128, 255):
        for first, second in np.ndindex(9, 9):
            x, steps = (
                torch.full((2, 64), float(centre)),
                (-255, -129, -128, -64, 0, 64, 65, 128, 255),
            )
            x[1, 20:22] += torch.tensor([steps[first], steps[second]])
            assert_exact(compiled, x, w)


@pytest.mark.parametrize("depth", [48, 64])
def test_digits_fit_with_the_largest_weights(target, depth):
    w = torch.tensor([-128, 127], dtype=torch.int8).repeat(24)[:, None].repeat(1, depth)
    compiled = layer(w, target)
    for centre in (0, 255):
        x = torch.full((12, depth), 255.0 - centre)
        x[0] = centre
        assert_exact(compiled, x, w)


@given(weights(3, 40, 64))
def test_codes_within_the_bound_cannot_overflow_a_unit(panels):
    arranged = clipping.arrange(panels.numpy())
    assert np.array_equal(arranged.weights.astype(int) - 128, panels)
    sizes = abs(panels.numpy().astype(int)).reshape(-1, clipping.UNIT_STEPS, 32, 2).sum((1, 3))
    assert 31 <= arranged.bound <= 64 and (sizes * int(arranged.bound[0]) <= 32767).all()
