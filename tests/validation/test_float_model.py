"""Against the float model, a bad scale is named, and the usual noise of quantizing is not."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.ao import quantization as ao

import qcompile
from qcompile.cli import main
from qcompile.testing import assert_close_to_float
from tests.support.onnx_graphs import model_of

X = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))


class Layer(torch.nn.Linear):
    """Its scales are the given multiples of the right ones."""

    bits, result_factor, weight_factor = 0, 1, 1

    def calibrate(self, x):
        self.step = float(super().forward(x).detach().abs().max()) / 127

    def forward(self, x):
        if not self.bits:
            return super().forward(x).relu()
        most = 2 ** (self.bits - 1) - 1
        step = self.weight.abs().amax(1, keepdim=True) / most
        real = F.linear(x, (self.weight / step).round() * step * self.weight_factor, self.bias)
        step = self.step * self.result_factor
        return torch.fake_quantize_per_tensor_affine(real, step, 0, -128, 127).relu()


def models(bits=8, **fault):
    plain = torch.nn.Sequential(*(Layer(32, 32, bias=False) for _ in range(4)))
    model, x = copy.deepcopy(plain.requires_grad_(False)), X
    for layer in model:
        layer.calibrate(x)
        x, layer.bits = layer(x), bits
    vars(model[1]).update(fault)
    return qcompile.compile(model, (X,)), model, plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"result_factor": 0.02}, "too narrow"),
        ({"result_factor": 150}, "too wide"),
        ({"weight_factor": 0.1}, "A scale of its weights"),
    ],
)
def test_a_ruined_layer_is_named_in_the_headline(fault, cause):
    compiled, model, plain = models(**fault)
    result = qcompile.validate(compiled, model, (X,), float_model=plain)
    assert result.ok and str(result).startswith("ok, but a bad scale ruins 1 (")
    assert cause in result.notes[0]
    with pytest.raises(AssertionError, match=f"(?s)must be at least 20 dB.*{cause}"):
        assert_close_to_float(compiled, plain, (X,), 20)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "least_db"), [(8, 25), (4, 10)])
def test_good_scales_get_no_note(bits, least_db):
    compiled, model, plain = models(bits)
    assert str(qcompile.validate(compiled, model, (X,), float_model=plain)).startswith("ok: ")
    assert_close_to_float(compiled, plain, (X,), least_db)
    with pytest.raises(AssertionError, match=r"output is \d+\.\d dB"):
        assert_close_to_float(compiled, plain, (X,), least_db=60)


@pytest.mark.slow
def test_native_layers_with_a_folded_norm_and_a_quantized_result():
    nn, x = torch.nn, X.view(5, 4, 8, 8)
    layers = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    plain = nn.Sequential(ao.QuantStub(), *layers).eval()
    plain[2].running_var.fill_(0.1)
    model = ao.fuse_modules(plain, ["1", "2", "3"])
    model.qconfig = ao.default_qconfig
    ao.prepare(model, inplace=True)(x)
    model = ao.convert(model)
    result = qcompile.validate(qcompile.compile(model, (x,)), model, (x,), float_model=plain)
    assert not result.notes and [x.float_snr > 20 for x in result.layers] == [True, True], result
    model[1].scale /= 30
    result = qcompile.validate(qcompile.compile(model, (x,)), model, (x,), float_model=plain)
    assert result.headline.startswith("ok, but a bad scale ruins 1 "), result


def test_each_result_counts_alone():
    compiled = qcompile.compile(lambda x: (x * 1e6, x.round()), (X,))
    with pytest.raises(AssertionError, match=r"^output\[1\] is"):
        assert_close_to_float(compiled, lambda x: (x * 1e6, x), (X,), 30)


def test_closeness_needs_real_results():
    with pytest.raises(AssertionError, match="nothing was compared"):
        assert_close_to_float(qcompile.compile(torch.argmax, (X,)), torch.argmax, (X,), 30)
    with pytest.raises(qcompile.InputError, match="number of decibels"):
        assert_close_to_float(torch.neg, torch.abs, (X,), float("nan"))


def test_the_command_and_the_page_lead_with_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, between in {
        "float": "b = Identity(a)",
        "model": "q = QuantizeLinear(a, s, z) b = DequantizeLinear(q, s, z)",
    }.items():
        body = f"a = MatMul(x, w) {between} y = MatMul(b, w)"
        model = model_of(
            f"(float[40, 32] x) => (float[40, 32] y) {{ {body} }}",
            w=X[:32].numpy(),
            s=np.float32(0.002),
            z=np.int8(0),
        )
        onnx.save(model, f"{name}.onnx")
    assert main(["validate", "model.onnx", "--float-model", "float.onnx"]) == 0
    headline = "ok, but a bad scale ruins MatMul (node 'a')"
    assert capsys.readouterr().out.startswith(headline)
    assert (
        main(["explain", "model.onnx", "--float-model", "float.onnx", "--html", "page.html"]) == 0
    )
    top = (tmp_path / "page.html").read_text().partition("Time by kind of layer")[0]
    assert headline.replace("'", "&#x27;") in top and "its range is too narrow" in top
