from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcompile
from qcompile.lowering.codegen.fixed_point import find_line, results_of
from qcompile.targets import find_target
from tests.support import c_runner, programs
from tests.support.graphs import IN, dq, dq_channels, matches_eager, q, schedule_of
from tests.support.routes import NATIVE_TARGETS

ALL = torch.arange(256).to(torch.uint8)


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_calibrated_parameters_have_a_fixed_point_form(seed):
    random = np.random.default_rng(seed)
    scales, zeros = (
        np.exp(random.uniform(-5.5, -3, 2)).tolist(),
        random.integers(20, 236, 2).tolist(),
    )
    table = q(dq(ALL, scales[0], zeros[0]), scales[1], zeros[1]).numpy()
    line = find_line(table.tobytes())
    assert line is not None
    assert np.array_equal(np.clip(results_of(line), table[0], table[-1]), table)


def test_ties_to_even_lie_on_no_line():
    assert find_line(q(dq(ALL, 0.5, 0), 1.0, 0).numpy().tobytes()) is None


@pytest.mark.slow
@pytest.mark.parametrize("target", NATIVE_TARGETS)
@pytest.mark.parametrize("source", [torch.uint8, torch.int8])
@pytest.mark.parametrize(
    ("method", "function"),
    [
        ("saturating add", lambda x: q(x.relu(), IN[0], -100, torch.int8)),
        ("fixed-point", lambda x: q(x)),
        ("fixed-point", lambda x: q(x.relu(), 0.0317, -9, torch.int8, (-100, 20))),
        ("table", lambda x: q((x * 9).sin(), 0.008, 128)),
    ],
)
def test_every_code_in_every_width(method, function, source, target):
    def model(x):
        return [function(dq(x.view(-1, width), IN[0], 12).flip(0)) for width in (4, 8, 16, 32, 64)]

    compiled = matches_eager(model, ALL.view(source), target=target)
    assert method in schedule_of(compiled)
    if method == "table" and "avx2" in find_target(target).flags:
        assert "byte-shuffle" in schedule_of(compiled)


@pytest.mark.slow
@programs.needs(*programs.ARM)
def test_arm_rounds_and_looks_up_as_eager_does():
    def model(x):
        forms = [(torch.uint8, 37, (0, 255)), (torch.int8, -5, (-100, 20)), (torch.int8, 0, None)]
        rounded = [
            q(x.view(-1, width).flip(0), 0.5, zero, dtype, *filter(None, [limits])).flatten()
            for width in (4, 12, 96)
            for dtype, zero, limits in forms
        ]
        looked_up = q((dq(q(x, 0.5, 128)) * 9).sin(), 0.008, 128)
        return torch.cat([each.to(torch.int16) for each in (*rounded, looked_up)])

    x = torch.arange(-384, 384) / 4
    x[:6] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e10, -1e10, 20000])
    compiled = qcompile.compile(model, (x,), "arm-dotprod")
    assert torch.equal(c_runner.run(compiled, x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("target", [*NATIVE_TARGETS, programs.ARM_TARGET])
@pytest.mark.parametrize(
    ("source", "result"),
    [(torch.uint8, (0.5, 33, torch.uint8)), (torch.int8, (0.5, -9, torch.int8, (-100, 20)))],
)
def test_each_channel_has_its_own_line_or_else_its_formula(source, result, target):
    scales, zeros = torch.randn(40).mul(2).exp(), torch.randint(0, 128, (40,))
    scales[[3, 39]] = 0.25  # ties, which round to even

    def model(x, index):
        return q(dq_channels(x, scales, zeros, 1)[:, index], *result)

    x, index = torch.arange(300).to(torch.uint8).view(source).repeat(2, 40, 1), torch.randperm(40)
    compiled = qcompile.compile(model, (x, index), target)
    assert "fixed-point rescale by channel" in schedule_of(compiled)
    run = compiled if target in NATIVE_TARGETS else partial(c_runner.run, compiled)
    assert torch.equal(run(x, index), model(x, index))


def test_channels_that_lie_side_by_side_keep_the_formula():
    scales, zeros = torch.rand(64) + 0.1, torch.randint(0, 128, (64,))
    x = ALL[:, None].repeat(1, 64)
    compiled = matches_eager(lambda x: q(dq_channels(x, scales, zeros, 1).flip(0), 0.7, 9), x)
    assert "fixed-point" not in schedule_of(compiled)
    turned = x.T.contiguous()
    matches_eager(lambda x: q(dq_channels(x, scales, zeros, 0).T.contiguous(), 0.7, 9), turned)
