"""Attention on the matrix unit. Where the machine has AMX, it runs on that and in software."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import qcompile
from qcompile.lowering import build
from qcompile.targets import find_target
from tests.passes.test_attention import (
    SCORINGS,
    SINKS,
    assert_close,
    heads,
    sdpa,
    spelled_out,
    with_sinks,
)
from tests.support.routes import backend_of
from tests.support.software_matrices import SoftwareUnit

AMX = find_target("x86-amx")
pytestmark = pytest.mark.skipif(find_target("cpu").machine != AMX.machine, reason="needs x86")
needs_amx = pytest.mark.skipif(bool(AMX.missing_here()), reason="needs AMX")
# For each kind of operand, heads that are wide enough.
WIDTHS = {
    torch.float32: [(128, 128), (136, 176)],
    torch.float16: [(144, 128)],
    torch.bfloat16: [(32, 32), (40, 47), (64, 80)],
}


@pytest.fixture(params=[pytest.param(False, marks=needs_amx), True], ids=["hardware", "software"])
def emulates(request):
    return request.param


def in_float32(model):
    return lambda *given: model(*(x if x.dtype == torch.float64 else x.float() for x in given))


def schedules(compiled):
    return "; ".join(kernel.schedule for kernel in compiled.report.kernels)


def on_the_unit(emulates, model, inputs, **options):
    backend = backend_of(AMX, emulates=emulates)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "backend_for", lambda _: backend)
        compiled = qcompile.compile(model, inputs, **options)
    assert "amx attention" in schedules(compiled)
    return compiled


@pytest.mark.slow
@settings(max_examples=max(settings.default.max_examples // 4, 3))
@given(st.data())
def test_any_shape_and_scoring(emulates, draws):
    def draw(choices):
        return draws.draw(st.sampled_from(list(choices)))

    dtype, model = draw(WIDTHS), in_float32(spelled_out(SCORINGS[draw(SCORINGS)]))
    shape = draw([61, 32, 90]), draw([147, 33, 128, 300]), *draw(WIDTHS[dtype])
    inputs = [x.to(dtype) for x in heads(*shape, batch=1)]
    inputs[0] /= 8
    assert_close(on_the_unit(emulates, model, inputs), model, inputs)


def test_sinks(emulates):
    model = in_float32(with_sinks(SCORINGS["causal"]))
    inputs = [*(x.bfloat16() for x in heads(61, 147, 32, batch=1)), SINKS]
    assert_close(on_the_unit(emulates, model, inputs), model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_symbolic_sizes_choose_for_each_block(emulates, dtype):
    def inputs(rows, keys):
        q, k, v = (x.to(dtype) for x in heads(rows, keys, *WIDTHS[dtype][-1], batch=1))
        return q / 8, k, v

    model, shapes = in_float32(spelled_out(SCORINGS["window"])), [({2: Dim.DYNAMIC},) * 3]
    compiled = on_the_unit(emulates, model, inputs(64, 70), dynamic_shapes=shapes)
    for sizes in (64, 70), (16, 200), (50, 9), (64, 131), (100, 300), (2, 40):
        assert_close(compiled, model, inputs(*sizes))


def test_numbers_that_the_parts_would_not_hold(emulates):
    def model(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    (q, k, v), scale = heads(64, 200, 128, count=1, groups=1, batch=1), torch.tensor(0.1)
    compiled = on_the_unit(emulates, model, (q, k, v, scale))
    endless, undefined = k.clone(), v.clone()
    endless[..., 150, 0], undefined[..., 3, 5] = -math.inf, math.nan
    for inputs in [
        (q * 1e-36, k, v, scale * 1e36),
        (q, k * 1e-36, v, scale * 1e36),
        (q, k, v * 1e-36, scale),
        (q.abs(), endless, v, scale),
        (q, k, undefined, scale),
    ]:
        assert_close(compiled, model, inputs)


def test_the_unit_does_ordinary_blocks_and_skips_hidden_keys(monkeypatch):
    (q, k, v), at = heads(64, 400, 128, count=1, groups=1, batch=1), torch.arange(400)[None]
    mask, k[..., :5], v[..., :5] = (at >= 140) & (at < 203), 0, 0
    expected = sdpa(q, k, v, mask)
    k[:, :, ~mask[0]] = v[:, :, ~mask[0]] = math.nan
    inputs = q, k, v, mask
    torch.testing.assert_close(on_the_unit(True, sdpa, inputs)(*inputs), expected)
    monkeypatch.setattr(SoftwareUnit, "add_parts", lambda *_: None)
    assert not on_the_unit(True, lambda *x: sdpa(*x), inputs)(*inputs).any()


@pytest.mark.parametrize(("rows", "depth"), [(512, 32), (128, 64), (32, 128)])
def test_vectors_keep_what_would_not_repay_its_splitting(rows, depth):
    inputs = heads(rows, rows, depth, groups=4, batch=1)
    assert "attention in tiles" in schedules(qcompile.compile(sdpa, inputs, "x86-amx"))
