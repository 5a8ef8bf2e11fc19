"""Every argument, dtype and mode is honoured or refused."""

import importlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import qcompile
from qcompile.exporter.fx import aten, registry  # noqa: F401
from qcompile.exporter.onnx import registry as onnx_registry
from qcompile.testing import snapshots
from tests.support.graphs import (
    assert_same,
    codes,
    decomposed,
    dq,
    matches_eager,
    native,
    schedule_of,
)
from tests.support.onnx_graphs import as_written, model_of
from tests.support.op_samples import assert_keeps_tolerance
from tests.support.vision_ops import vision_ops


def test_no_translator_drops_an_argument_without_saying_so(monkeypatch):
    # These ops exist only once their libraries are loaded.
    vision_ops(monkeypatch), importlib.import_module("transformers.integrations.moe")
    dropped = []
    for key, entry in (*registry.TRANSLATORS.items(), *registry.NATIVE_TRANSLATORS.items()):
        namespace, _, name = key.partition("::")
        name, _, only = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name)
        for op in (getattr(packet, x) for x in ([only] if only else packet.overloads())):
            takes_tensors = any(
                "Tensor" in str(x.type) for x in (*op._schema.arguments, *op._schema.returns)
            )
            if takes_tensors and not op._schema.is_mutable:
                dropped += ((str(op), x.name) for _, x in registry.dropped_arguments(entry, op))
    assert dropped == []


def test_an_argument_that_is_not_read_is_refused(monkeypatch):
    monkeypatch.setattr(registry, "TRANSLATORS", dict(registry.TRANSLATORS))
    registry.translates("gelu")(lambda call, x, *, approximate="none": x)
    qcompile.compile(F.gelu, (torch.ones(2),))
    with pytest.raises(qcompile.UnsupportedError, match="the argument 'approximate' is not"):
        qcompile.compile(lambda x: F.gelu(x, approximate="tanh"), (torch.ones(2),))
    with pytest.raises(TypeError, match=r"read or ignore \['alpha'\]"):
        onnx_registry.translates("Careless")(lambda call, x, *, alpha=1: x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("choose", [decomposed.choose_qparams, decomposed.choose_qparams_symmetric])
def test_parameters_are_chosen_in_the_precision_of_the_input(choose, dtype):
    matches_eager(
        lambda x: choose.tensor(x, -128, 127, 1e-7, torch.int8), torch.randn(400).to(dtype)
    )


@pytest.mark.parametrize("function", [torch.sigmoid, torch.tanh, F.hardsigmoid])
def test_activations_of_32_bit_codes_are_refused(function):
    with pytest.raises(qcompile.UnsupportedError, match="qint32"):
        qcompile.compile(lambda x: function(x), (native(9, dtype=torch.int32),))


@pytest.mark.parametrize("is_quantized", [False, True])
def test_autocast(is_quantized):
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)),
        torch.randn(4, 64),
    )
    if is_quantized:
        quantize_(model, Int8WeightOnlyConfig())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actual, expected = qcompile.compile(model, (x,))(x), model(x)
    assert actual.dtype == expected.dtype
    assert_keeps_tolerance(actual.bfloat16(), expected.bfloat16())


@pytest.mark.parametrize("pool", [F.max_pool2d, F.adaptive_max_pool2d])
def test_the_position_of_nan_in_a_window_is_the_last(pool):
    x = torch.randint(3, (1, 2, 4, 4)).float()
    matches_eager(lambda x: pool(x, 2, return_indices=True), x.where(x > 0, torch.nan))


@pytest.mark.parametrize("padding", [None, 1, -1])
def test_the_padding_index_of_a_bag(padding):
    table, rows = torch.randint(9, (5, 8)).float() * 6, torch.tensor([4, 1, 0, 4, 4, 1])
    matches_eager(
        lambda x: F.embedding_bag(
            rows,
            x,
            torch.tensor([0, 3, 5]),
            mode="sum" if padding is None else "mean",
            padding_idx=padding,
        ),
        table,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_accumulating_16_bit_floats(dtype):
    x = torch.arange(4.0).to(dtype)
    matches_eager(lambda x: x.scatter_add(0, torch.tensor([1, 1, 3]), x), x)


def test_integer_linspace_and_float64_resizing():
    matches_eager(lambda x: x + torch.linspace(4.3, -2.9, 50, dtype=torch.int64), torch.arange(50))
    x = torch.randn(1, 2, 7).double()
    compiled = qcompile.compile(lambda x: F.interpolate(x, 10, mode="linear"), (x,))
    assert_keeps_tolerance(compiled(x), F.interpolate(x, 10, mode="linear"))


def test_a_mask_that_is_larger_than_its_tensor():
    matches_eager(torch.masked_select, torch.arange(3.0), torch.ones(2, 3, dtype=torch.bool))


def test_a_decomposition_may_edit_its_list():
    inputs = torch.rand(5), torch.tensor([True, False]), torch.tensor([1, 9])
    matches_eager(lambda x, m, i: torch.ops.aten._unsafe_masked_index(x, m, [i], 0.0), *inputs)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_zero_point_that_is_no_code_is_refused_by_an_integer_product(target):
    w, x, one = codes(8, 8, dtype=torch.int8), codes(2, 8), torch.tensor(1.0)

    def model(x, zero):
        return decomposed.dequantize_per_tensor.tensor(x, one, zero, 0, 255, torch.uint8) @ dq(
            w, 1.0, 0
        )

    compiled = qcompile.compile(model, (x, torch.tensor(3)), target)
    for zero in map(torch.tensor, (-1, 256, 40000, 2**32)):
        with pytest.raises(qcompile.InputError, match=r"zero point .* must lie in \[0, 255\]"):
            compiled(x, zero)
    for zero in map(torch.tensor, (0, 255)):
        assert_same(compiled(x, zero), model(x, zero))
    assert "float" not in schedule_of(compiled) and "check" in snapshots.snapshot_text(compiled)


def test_a_large_zero_point_is_subtracted_before_rounding():
    zeros = torch.tensor([2**24 + 1, -(2**30) - 63, 7])
    matches_eager(
        lambda x, zeros: decomposed.dequantize_per_channel(
            x, torch.ones(3), zeros, 0, 0, 255, torch.uint8
        ),
        torch.arange(256).byte().repeat(3, 1),
        zeros,
    )


def test_cat_warns_of_unequal_parameters_as_eager_does(recwarn):
    qcompile.compile(lambda a, b: torch.cat([a, b]), (native(3), native(3)))
    assert not [x for x in recwarn if "quantization parameters" in str(x.message)]
    with pytest.warns(UserWarning, match="same quantization parameters"):
        qcompile.compile(lambda a, b: torch.cat([a, b]), (native(3), native(3, scale=9.0)))


RANDOM = np.random.default_rng(0)
LIKE_ONNX_RUNTIME = {
    "float16 keeps float32 between ops": (
        """(float[2, 64] x) => (float[2, 64] y) { h = Cast<to=10>(x) p = Mul(h, h)
            m = ReduceMean<axes=[-1]>(p) s = Sqrt(m) d = Div(h, s) y = Cast<to=1>(d) }""",
        RANDOM.standard_normal((2, 64), np.float32) * 200,
        {},
    ),
    "a round trip through float16 rounds": (
        "(float[3] x) => (float[3] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }",
        np.float32([1001.3, 1e6, 3]),
        {},
    ),
    "a size from a float32 product": (
        '(float[1, 1, h, w] x) => (float[1, 1, a, b] y) { y = Resize<mode="linear">(x, "", s) }',
        RANDOM.standard_normal((1, 1, 10, 10), np.float32),
        {"s": np.float32([1, 1, 0.7, 1.3])},
    ),
    "swapped scales": (
        """(uint8[4, 16] x) => (float[4, 4] y) {
            y = com.microsoft.MatMulIntegerToFloat(x, w, a, b) }""",
        RANDOM.integers(0, 128, (4, 16), np.uint8),
        {
            "w": RANDOM.integers(-60, 60, (16, 4), np.int8),
            "a": np.float32([1, 2, 3, 4]) / 99,
            "b": np.float32(0.02),
        },
    ),
    "a window past the padding": (
        """(uint8[1, 1, 6, 6] x) => (uint8[1, 1, 3, 3] y) { y = com.microsoft.QLinearAveragePool
            <kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>
            (x, s, z, s, z) }""",
        RANDOM.integers(0, 25, (1, 1, 6, 6), np.uint8) * 9,
        {"s": np.float32(0.5), "z": np.uint8(0)},
    ),
}


@pytest.mark.parametrize("name", LIKE_ONNX_RUNTIME)
def test_where_onnx_runtime_defines_the_result(name):
    text, x, weights = LIKE_ONNX_RUNTIME[name]
    model = model_of(text, 17, **weights)
    np.testing.assert_allclose(qcompile.compile(model)(x), as_written(model, x), 1e-5, 1e-5)
