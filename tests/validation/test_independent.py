"""Faults are planted in translators, which only an independent reference can show."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile.exporter.fx import registry
from qcompile.exporter.fx.native import module_ops
from qcompile.exporter.fx.translating import aliasing
from qcompile.exporter.onnx import capture
from qcompile.exporter.onnx import registry as onnx_registry
from qcompile.ir import build
from qcompile.validation.references import onnx_runtime
from tests.support.graphs import codes, dq, native, q
from tests.support.onnx_graphs import model_of


def off_by(share):
    return lambda node: build.math("mul", node, 1 + share)


def validated(model, *inputs):
    return qcompile.validate(qcompile.compile(model, inputs), model, inputs)


def deep(x):
    for w in WEIGHTS:
        x = q(F.gelu(F.layer_norm(F.linear(dq(x), dq(w, 0.01, 0)), (32,))), 0.02, 30)
    return dq(x).softmax(-1)


WEIGHTS = [codes(32, 32, dtype=torch.int8) for _ in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("op", ["gelu", "layer_norm", "softmax.int", "linear.default"])
def test_a_fault_in_a_pytorch_translator(op, monkeypatch):
    x = codes(9, 32)
    assert validated(deep, x).ok
    entry = registry.TRANSLATORS[f"aten::{op}"]
    faulty = replace(entry, run=lambda *args, **kwargs: off_by(1e-3)(entry.run(*args, **kwargs)))
    monkeypatch.setitem(registry.TRANSLATORS, f"aten::{op}", faulty)
    result = validated(deep, x)
    assert result.differences[0].startswith(op.partition(".")[0])
    assert (
        "translation differs from eager" in result.differences[0]
        and "source ops with eager" in result.method
    )


def test_a_fault_in_the_restatement_of_a_native_op(monkeypatch):
    monkeypatch.setitem(module_ops.ACTIVATIONS, "tanh", module_ops._fixed(torch.sin, 1 / 128, 128))
    assert validated(lambda x: x.tanh().mean(), native(99)).differences[0].startswith("tanh")


def test_a_fault_between_the_ops(monkeypatch):
    def model(x):
        y = x.exp()
        y[0].zero_()
        return y.softmax(0)

    monkeypatch.setattr(aliasing.View, "write", aliasing.Storage.write)
    assert "far from eager" in str(validated(model, torch.randn(3, 4)))


@pytest.mark.parametrize("has_runtime", [True, False])
@pytest.mark.parametrize("op", ["Softmax", "Neg"])
def test_a_fault_in_an_onnx_translator(op, has_runtime, monkeypatch):
    if not has_runtime:
        monkeypatch.setattr(onnx_runtime, "_onnx_runtime", lambda: None)
    name = "ONNX Runtime" if has_runtime else "onnx's reference evaluator"
    model = model_of(f"(float[3, 9] x) => (float[3, 9] y) {{ a = {op}(x) y = Abs(a) }}")
    x = np.random.default_rng(0).standard_normal((3, 9), np.float32)
    right = validated(model, x)
    assert right.ok and f"2 of 2 source ops with {name}" in right.method
    translator = onnx_registry.TRANSLATORS["", op]
    monkeypatch.setitem(
        onnx_registry.TRANSLATORS, ("", op), lambda *x: off_by(1e-3)(translator(*x))
    )
    assert (
        validated(model, x)
        .differences[0]
        .startswith(f"{op} (node 'a'): its translation differs from {name}")
    )


def test_a_product_that_saturates_in_onnx_runtime_is_still_checked():
    model = model_of(
        "(uint8[2, 8] x) => (float[2, 3] y) { y = com.microsoft.MatMulIntegerToFloat(x, w, s, s) }",
        w=np.full((8, 3), 127, np.int8),
        s=np.float32(0.1),
    )
    result = validated(model, np.full((2, 8), 255, np.uint8))
    assert result.ok and "1 of 1 source ops" in result.method


def test_an_overflow_is_reported_where_it_starts(monkeypatch):
    model = model_of(
        """(float16[2, 8] x) => (float16[2, 8] y) {
            square = Mul(x, x) m = ReduceMean(square) s = Sqrt(m) y = Div(x, s) }"""
    )
    x = np.full((2, 8), 300, np.float16)
    assert validated(model, x).ok and not validated(model, x).notes
    monkeypatch.setattr(capture, "without_inner_rounding", lambda graph: graph)
    result = validated(model, x)
    assert not result.ok and result.notes == (
        "Mul (node 'square') turns finite values into infinity, in 16 of 16 elements",
    )


def test_a_mask_is_no_overflow():
    x = torch.randn(4, 4)
    assert not validated(lambda x: x.masked_fill(x < 0, -torch.inf).exp(), x).notes
    assert "log" in validated(lambda x: x.log(), x).notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.layer_norm(x, (500,)).mean(1),
        lambda x: F.layer_norm(x + 1e4, (500,)),
        lambda x: F.batch_norm(x, x[0], x[1].abs(), x[2], x[3]),
        lambda x: F.gelu(-x.abs() - 4),
        lambda x: F.scaled_dot_product_attention(*[x[None, :, :64] * 9] * 3),
    ],
)
def test_rounding_is_no_alarm(model):
    result = validated(model, torch.randn(7, 500))
    assert result.ok, result


@pytest.mark.slow
@pytest.mark.parametrize("ending", [lambda x: q(x, 0.02, 0), lambda x: x.argmax(1)])
def test_a_fault_between_quantized_ops(ending, monkeypatch):
    def model(x):
        y = dq(q(x.tanh(), 0.01, 128), 0.01, 128) + 1
        y[:, :5].mul_(0.2)
        return ending(y)

    x = torch.randn(40, 16)
    assert validated(model, x).ok
    monkeypatch.setattr(aliasing.View, "write", aliasing.Storage.write)
    assert "the whole is far from eager" in validated(model, x).differences[0]
