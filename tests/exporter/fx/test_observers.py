"""Prepared models: observers and fake quantization."""

import copy
import io
import warnings

import pytest
import torch
from torch.ao import quantization as eager_mode
from torchao.quantization import pt2e

import qcompile
from examples.calibrate_and_convert import prepared
from tests.support.graphs import assert_same, codes, dq, q, schedule_of

SYMMETRIC = {
    "dtype": torch.int8,
    "qscheme": torch.per_channel_symmetric,
    "quant_min": -128,
    "quant_max": 127,
}
MODULES = {
    "min max": lambda lib: lib.MinMaxObserver(),
    "moving": lambda lib: lib.MovingAverageMinMaxObserver(averaging_constant=0.3),
    "channels": lambda lib: lib.PerChannelMinMaxObserver(ch_axis=1),
    "moving channels": lambda lib: lib.MovingAveragePerChannelMinMaxObserver(),
    "fake": lambda lib: lib.FakeQuantize(
        lib.MovingAverageMinMaxObserver, 0, 255, dtype=torch.uint8
    ),
    "fake channels": lambda lib: lib.FakeQuantize(lib.PerChannelMinMaxObserver, **SYMMETRIC),
    "fused": lambda lib: lib.FusedMovingAvgObsFakeQuantize(
        quant_min=0, quant_max=127, dtype=torch.uint8
    ),
    "fused channels": lambda lib: lib.FusedMovingAvgObsFakeQuantize(
        lib.MovingAveragePerChannelMinMaxObserver, **SYMMETRIC
    ),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("library", [eager_mode, pt2e])
@pytest.mark.parametrize("name", MODULES)
def test_statistics_are_eagers(name, library):
    module, x = MODULES[name](library), torch.randn(5, 6, 40)
    twin, buffers = (
        copy.deepcopy(module),
        [(b, b.data_ptr()) for b in module.buffers() if not b.dim()],
    )
    compiled = qcompile.compile(module, (x,))
    assert qcompile.validate(compiled, module, (x,)).ok
    assert_same(module.state_dict(), twin.state_dict())  # neither of those observed anything
    for each in (x * 1e-6, x, x.abs() * 7, x - 9):
        assert_same(compiled(each), twin(each))
        assert_same(module.state_dict(), twin.state_dict())
    assert all(b.data_ptr() == address and not b.dim() for b, address in buffers)
    torch.save(module.state_dict(), file := io.BytesIO())
    (fresh := MODULES[name](library)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(tuple(fresh.calculate_qparams()), tuple(twin.calculate_qparams()))


def test_one_kernel_reads_the_tensor_for_both_extremes():
    observer, x = eager_mode.MinMaxObserver(), torch.randn(64, 1000)
    compiled = qcompile.compile(lambda x: torch.aminmax(x), (x,))
    assert [kernel.operands for kernel in compiled.report.kernels].count(()) == 1
    assert_same(tuple(compiled(x)), tuple(torch.aminmax(x)))
    x[63, 999] = torch.nan
    qcompile.compile(observer, (x,))(x)
    assert observer.min_val.isnan() and observer.max_val.isnan()


@pytest.mark.parametrize(("limit", "other", "kernels"), [(0, 0, 1), (0.5, 0, 2), (0, 1, 2)])
def test_one_kernel_finds_a_symmetric_range(limit, other, kernels):
    def model(*given):
        low, high = given[0].amin(1, keepdim=True), given[other].amax(1, keepdim=True)
        zeros = torch.full_like(low, limit)
        return torch.max(-torch.min(low, zeros), torch.max(high, zeros))

    x, y = torch.randn(2, 6, 300)
    x[0], x[1], x[2], x[3, 7], x[4, 299] = x[0].abs(), -x[1].abs(), 0, torch.nan, -torch.inf
    compiled = qcompile.compile(model, (x, y))
    assert len(compiled.report.kernels) == kernels
    torch.testing.assert_close(compiled(x, y), model(x, y), rtol=0, atol=0, equal_nan=True)


def test_a_failed_first_call_leaves_a_per_channel_observer_empty(tmp_path):
    observer, x = eager_mode.PerChannelMinMaxObserver(), torch.randn(3, 4)
    compiled = qcompile.compile(observer, (x,))
    with pytest.raises(qcompile.InputError):
        compiled(x.T)
    assert observer.min_val.shape == (0,)
    compiled.save(tmp_path / "observer.qcm")
    assert_same(qcompile.load(tmp_path / "observer.qcm")(x), x)


def network():
    layers = (
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(8 * 36, 4),
    )
    return torch.nn.Sequential(eager_mode.QuantStub(), *layers, eager_mode.DeQuantStub())


@pytest.mark.slow
def test_evaluating_after_training_with_fake_quantization_runs_in_integers():
    model, x = network(), torch.randn(4, 3, 8, 8)
    model.qconfig = eager_mode.get_default_qat_qconfig("x86")
    model = eager_mode.prepare_qat(model.train())
    model(x)
    model.eval().apply(eager_mode.disable_observer)
    compiled = qcompile.compile(model, (x,))
    assert "float" not in schedule_of(compiled)
    assert qcompile.validate(compiled, model, (x,)).ok
    assert (compiled(x) - model(x)).abs().max() <= 1.01 * model[4].activation_post_process.scale


@pytest.mark.slow
@pytest.mark.parametrize("way", ["compile", "backend"])
def test_a_pt2e_model_calibrates(way):
    x = torch.randn(4, 3, 8, 8)
    model = network()[1:-1].eval()
    ours, theirs = prepared(model, x), prepared(model, x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = (
            qcompile.compile(ours, (x,))
            if way == "compile"
            else torch.compile(ours, backend="qcompile")
        )
        with pytest.raises(
            AssertionError, match=r"activation_post_process_\d, on 1.weight, never ran"
        ):
            qcompile.testing.assert_calibrated(ours)
        for each in (x, x * 3):
            torch.testing.assert_close(run(each), theirs(each))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    qcompile.testing.assert_calibrated(ours)


@pytest.mark.slow
def test_a_histogram_is_refused_but_calibrates_under_the_backend():
    model, x = network().eval(), torch.randn(4, 3, 8, 8)
    model.qconfig = eager_mode.get_default_qconfig("x86")
    ours, theirs = eager_mode.prepare(model), eager_mode.prepare(model)
    with pytest.raises(
        qcompile.UnsupportedError,
        match=r"0.activation_post_process is a HistogramObserver.*QConfig",
    ):
        qcompile.compile(ours, (x,))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.compile(ours, backend="qcompile")(x)
    theirs(x)
    chosen = (each[4].activation_post_process.calculate_qparams() for each in (ours, theirs))
    torch.testing.assert_close(*chosen, rtol=1e-2, atol=0)


def test_observers_that_cannot_be_right_are_named():
    model, x = (
        torch.nn.Sequential(MODULES["fake"](eager_mode), eager_mode.MinMaxObserver()),
        torch.randn(3),
    )
    model[0].disable_observer()
    model[1](x * torch.nan)
    with pytest.warns(
        UserWarning, match="0.activation_post_process never ran; the observer 1 saw NaN"
    ):
        assert len(qcompile.compile(model, (x,)).report.diagnostics) == 2


@pytest.mark.parametrize(
    ("scale", "kind"), [(0.0, "zero"), (float("nan"), "NaN"), (float("inf"), "infinite")]
)
def test_scales_that_cannot_be_right_are_named(scale, kind):
    class Rescale(torch.nn.Module):
        def forward(self, x):
            return q(dq(x, scale))

    model = torch.nn.Sequential(torch.nn.Identity(), Rescale())
    with pytest.warns(UserWarning, match=rf"dequantize_per_tensor \(1, .*its scale is {kind}"):
        assert f"is {kind}" in str(qcompile.compile(model, (codes(4),)).report)
