"""The modules and functions of `torch.ao.nn.quantized`, each against eager on equal codes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import quantizable
from torch.ao.nn import quantized as nnq
from torch.ao.nn.intrinsic import quantized as fused
from torch.ao.nn.quantized import dynamic
from torch.ao.nn.quantized import functional as qF

import qcompile
from qcompile.api import capture
from qcompile.validation.references.as_written import run_as_written
from tests.support.oracles import check, integer_products, randn

ops = torch.ops.quantized
OUTPUT = {"scale": 0.031, "zero_point": 97}


@pytest.fixture(autouse=True)
def _fbgemm(monkeypatch):
    """With VNNI, the default engine gets transposed convolutions wrong."""
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def quantized(*shape, scale=0.043, zero=61):
    return torch.quantize_per_tensor(randn(*shape), scale, zero, torch.quint8)


def weights(*shape):
    """Small enough that no engine saturates."""
    return torch.quantize_per_tensor(randn(*shape).clamp(-3, 3) / 8, 0.007, 0, torch.qint8)


def filled(layer):
    layer.set_weight_bias(weights(*layer.weight().shape), randn(len(layer.bias())))
    layer.scale, layer.zero_point = OUTPUT.values()
    return layer


def with_statistics(norm):
    for at, name in enumerate(("weight", "bias", "running_mean", "running_var")):
        getattr(norm, name).copy_(randn(at + 1, norm.num_features)[0].abs() + 0.1)
    norm.scale, norm.zero_point = map(torch.tensor, OUTPUT.values())
    return norm


def by_rank(volume):
    return {1: volume[:, :, 0, 0], 2: volume[:, :, 0], 3: volume}


def validated(model, *inputs, target="cpu"):
    compiled = check(model, inputs, target=target, steps=1)
    validation = qcompile.validate(compiled, model, inputs)
    assert validation.ok, validation
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_layers_on_volumes_compile(target):
    convolve, spread = (
        filled(fused.ConvReLU3d(4, 6, 3, 2, 1)),
        filled(nnq.ConvTranspose3d(4, 2, 3, 2)),
    )
    scale, shift = nn.Parameter(randn(4)), nn.Parameter(randn(1, 4)[0])
    norm, leak = nnq.InstanceNorm3d(4, scale, shift, **OUTPUT, affine=True), nnq.PReLU(0.03, 90, 4)
    leak.set_weight(quantized(4))

    def model(real):
        x = torch.quantize_per_tensor(real, 0.043, 61, torch.quint8)
        return convolve(x), spread(x), norm(x), leak(x), x.max(1), x > 0.5

    compiled = validated(model, randn(1, 4, 3, 4, 5), target=target)
    assert integer_products(compiled) == 2


def test_convolutions():
    layers = [
        (rank, filled(getattr(module, f"{kind}{rank}d")(4, 6, 3, 2, 1, **options)))
        for rank in (1, 2, 3)
        for module, kind, options in [
            (nnq, "Conv", {"dilation": 2, "groups": 2}),
            (fused, "ConvReLU", {}),
            (nnq, "ConvTranspose", {"output_padding": 1}),
        ]
    ]
    layers += [(2, filled(nnq.Conv2d(4, 6, 3, padding=1, padding_mode="reflect")))]
    layers += [(3, filled(nnq.ConvTranspose3d(4, 6, (2, 3, 1), 2, groups=2)))]
    kernels, rows, bias = by_rank(weights(6, 2, 3, 2, 3)), weights(6, 9), randn(6)

    def model(x):
        parts = by_rank(x)
        return (
            [layer(parts[rank]) for rank, layer in layers],
            [
                getattr(qF, f"conv{rank}d")(part, kernels[rank], bias, 2, 1, groups=2, **OUTPUT)
                for rank, part in parts.items()
            ],
            (qF.linear(x, rows, bias, **OUTPUT), qF.linear(x, rows)),
        )

    check(model, (quantized(2, 4, 5, 6, 9),), steps=1)


def test_onednn_fusions(monkeypatch):
    if "onednn" not in torch.backends.quantized.supported_engines:
        pytest.skip("needs the onednn engine")
    monkeypatch.setattr(torch.backends.quantized, "engine", "onednn")
    rows = [filled(fused.LinearTanh(9, 5)), filled(fused.LinearLeakyReLU(9, 5, 0.2))]
    sums = [filled(kind(4, 4, 3, padding=1)) for kind in (fused.ConvAdd2d, fused.ConvAddReLU2d)]

    def model(x):
        return [layer(x) for layer in rows], [layer(x, x.clone()) for layer in sums]

    check(model, (quantized(2, 4, 6, 9),), steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fbgemm", "qnnpack"])
def test_dynamic_layers(engine, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", engine)
    layers = [
        (rank, filled(getattr(dynamic, f"{kind}{rank}d")(4, 6, 3, 2, 1)))
        for rank in ((1, 2, 3) if engine == "fbgemm" else (2,))
        for kind in ("Conv", "ConvTranspose")
    ]
    linear = filled(dynamic.Linear(9, 5))

    def model(x):
        # Eager reads the wrong elements for the range of a strided operand.
        return [layer(by_rank(x)[rank].contiguous()) for rank, layer in layers]

    x = randn(2, 4, 5, 6, 9)
    check(linear, (x,), (x.abs(),))
    results = run_as_written(capture(model, (x,), None), (x,))
    if engine == "fbgemm":
        compiled = qcompile.compile(layers[2][1], (image := by_rank(x)[2].contiguous(),))
        assert integer_products(compiled) == 1
        assert qcompile.validate(compiled, layers[2][1], (image,)).ok
    for (rank, _), ours, theirs in zip(layers, results, model(x), strict=True):
        step = (by_rank(x)[rank].max() - by_rank(x)[rank].min()) / (
            127 if engine == "fbgemm" else 255
        )
        steps = ((ours - theirs) / step).abs()
        assert steps.max() < 1.001
        assert (steps > 0.001).float().mean() < 0.02


def test_norms():
    scale, shift = nn.Parameter(randn(4)), nn.Parameter(randn(1, 4)[0])
    layers = [
        (rank, getattr(nnq, f"InstanceNorm{rank}d")(4, *given, **OUTPUT, affine=given[0] is scale))
        for rank in (1, 2, 3)
        for given in ((scale, shift), (None, None))
    ]
    layers += [(2, with_statistics(kind(4))) for kind in (nnq.BatchNorm2d, fused.BNReLU2d)]
    layers += [(3, with_statistics(kind(4))) for kind in (nnq.BatchNorm3d, fused.BNReLU3d)]
    layers += [(3, nnq.GroupNorm(2, 4, scale, shift, **OUTPUT))]
    layers += [(1, nnq.LayerNorm([9], None, None, **OUTPUT, elementwise_affine=False))]
    check(
        lambda x: [f(by_rank(x)[rank]) for rank, f in layers], (quantized(2, 4, 5, 6, 9),), steps=1
    )


@pytest.mark.slow
def test_activations_of_every_code():
    layers = [
        nnq.ELU(**OUTPUT, alpha=0.7),
        nnq.Hardswish(**OUTPUT),
        nnq.LeakyReLU(**OUTPUT, negative_slope=0.3),
        nnq.Sigmoid(0.004, 3),
        nnq.Softmax(1, 1 / 256, 0),
        nnq.ReLU6(),
        nnq.Dropout(),
        nnq.PReLU(0.03, 90),
        nnq.PReLU(0.03, 90, 4),
    ]
    slopes = quantized(4)
    layers[-1].set_weight(slopes)

    def model(x):
        return (
            [layer(x) for layer in layers],
            (qF.celu(x, **OUTPUT, alpha=0.7), ops.elu(x, 0.03, 90, 0.7, 1.2, 0.4)),
            (qF.leaky_relu(x, 0.2, **OUTPUT), F.leaky_relu_(x.clone(), 0.2), F.prelu(x, slopes)),
            (qF.threshold(x, 0.3, -1.0), F.threshold(x, -0.2, 9.0), ops.dropout(x, 0.03, 90)),
            (qF.hardtanh(x), qF.hardsigmoid(x), qF.clamp(x, -0.3, 1.0), ops.clamp(x, max=0.4)),
        )

    every = torch.arange(256, dtype=torch.uint8).repeat(4).reshape(1, 4, 16, 16)
    validated(model, torch._make_per_tensor_quantized_tensor(every, 0.043, 130))


def test_pooling_and_sampling():
    def model(x, grid):
        line, image, _ = by_rank(x).values()
        return (
            (qF.avg_pool3d(x, 2), qF.adaptive_avg_pool3d(x, (2, 4, 3)), F.max_pool3d(x, 2)),
            (qF.max_pool1d(line, 3), ops.max_pool2d(image, [2, 3], [2, 1], [1, 0], [1, 1], True)),
            (torch.quantized_max_pool2d(image, [2, 2]), qF.upsample_bilinear(image, (7, 4))),
            (qF.interpolate(x, scale_factor=1.5), F.grid_sample(image, grid, align_corners=False)),
            x.std(1),
        )

    check(model, (quantized(2, 4, 5, 6, 9), randn(2, 3, 7, 2)), steps=1)


def test_extremes_and_comparisons():
    def model(x, y):
        return x.max(), x.min(), x.max(1), x.min(0, keepdim=True), x == y, x < y, x >= 0.3, x != 0

    check(model, (quantized(5, 40), quantized(5, 40, scale=0.086, zero=100)))


@pytest.mark.slow
def test_multihead_attention():
    layer = nn.MultiheadAttention(16, 2, add_bias_kv=True, add_zero_attn=True).eval()
    layer.qconfig = ao.get_default_qconfig("fbgemm")
    observed, x, hidden = (
        quantizable.MultiheadAttention.from_float(layer),
        randn(5, 2, 16),
        randn(2, 5) > 1,
    )
    observed(x, x, x)
    layer = nnq.MultiheadAttention.from_observed(observed)

    def model(x, hidden):
        return layer(x, x, x, key_padding_mask=hidden)

    compiled = validated(model, quantized(5, 2, 16), hidden)
    assert (
        sum(
            "tiles" in k.schedule and "float" not in k.schedule and "mat_mul" in k.name
            for k in compiled.report.kernels
        )
        >= 4
    )


@pytest.mark.parametrize("size", ["byte", "4bit", "2bit"])
def test_pruned_tables(size):
    table = getattr(ops, f"embedding_bag_{size}_prepack")(randn(4, 16))
    bag, mapping = (
        getattr(ops, f"embedding_bag_{size}_rowwise_offsets"),
        torch.tensor([2, -1, 0, 3, -1, 1]).int(),
    )

    def model(indices, offsets, shares):
        return [
            bag(table, indices, offsets, False, 0, True, each, mapping) for each in (None, shares)
        ]

    check(model, (torch.tensor([0, 1, 5, 4, 3, 2, 1]), torch.tensor([0, 3, 4]), randn(7)))
