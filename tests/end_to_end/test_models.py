"""Whole networks from every source."""

import pytest
import torch
import transformers
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn import quantized as nnq
from torch.ao.quantization import quantize_fx
from torch.export import Dim

import qcompile
from qcompile import api
from qcompile.lowering.codegen import functions
from tests.support import models
from tests.support.graphs import assert_same, matches_eager, native


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def decibels(actual, expected):
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))


def check(compiled, model, inputs, least_decibels=30):
    validation = qcompile.validate(compiled, model, inputs)
    assert validation.ok, validation
    assert decibels(compiled(*inputs), model(*inputs)) > least_decibels


def products(compiled):
    """The schedules of the matrix products and the convolutions."""
    return [
        k.schedule
        for k in compiled.report.kernels
        if "tiles" in k.schedule and not k.schedule.startswith(("transpose", "attention"))
    ]


def integer_products(compiled):
    return sum("float" not in schedule for schedule in products(compiled))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"is_dynamic": True}])
def test_bert_with_symbolic_batch_and_length(options):
    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2
    inputs = models.tokens(2, 40)
    model = models.pt2e(models.Encoder(), inputs, shapes, **options)
    compiled = qcompile.compile(model, inputs, dynamic_shapes=shapes)
    assert integer_products(compiled) == 12
    for size in [(2, 40), (3, 7), (5, 65)]:
        check(compiled, model, models.tokens(*size))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"is_qat": True}])
def test_a_convolutional_network(options, tmp_path):
    shapes, x = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},), torch.randn(2, 3, 33, 40)
    model = models.pt2e(models.Mobile(), (x,), shapes, **options)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=shapes), tmp_path / "m.pt2")
    compiled = qcompile.compile(tmp_path / "m.pt2")
    assert integer_products(compiled) == len(products(compiled)) == 7
    for each in (x, torch.randn(3, 3, 61, 29)):
        check(compiled, model, (each,))


@pytest.mark.slow
def test_validation_names_the_op_that_breaks_its_promise(monkeypatch):
    x = torch.randn(1, 3, 32, 32)
    model = models.pt2e(models.Mobile(), (x,))
    right = qcompile.compile(model, (x,))
    other = models.pt2e(models.Mobile(), (x,))
    assert "on the way to stem.0" in qcompile.validate(right, other, (x,)).differences[0]
    monkeypatch.setitem(functions.FUNCTIONS, "sigmoid", lambda x: functions.FUNCTIONS["tanh"](x))
    (difference,) = qcompile.validate(qcompile.compile(model, (x,)), model, (x,)).differences
    assert difference.startswith("sigmoid (gate.2, ")


def test_the_backend_packs_weights_and_notices_when_they_change(monkeypatch):
    built, model_of = [], api.model_of
    monkeypatch.setattr(api, "model_of", lambda *a: built.append(model_of(*a)) or built[-1])
    x = torch.randn(1, 3, 32, 32)
    model = models.pt2e(nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)), (x,))
    compiled = torch.compile(model, backend="qcompile", options={"strict": True, "validate": True})
    weight = next(b for b in model.buffers() if b.dtype == torch.int8)
    changes = [
        (lambda: None, 1),
        (lambda: weight.numpy(), 1),
        (lambda: weight.data[3, 1].neg_(), 2),
        (lambda: weight.numpy().__setitem__(0, 5), 3),
        (lambda: next(model.parameters()).add_(1), 3),
    ]
    for change, builds in changes:
        change()
        for _ in range(3):
            assert decibels(compiled(x), model(x)) > 45
        assert len(built) == builds
    assert built[0].entry.program.weights.size >= weight.numel()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"is_dynamic": True}])
def test_bert_through_the_backend(options):
    shapes, inputs = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}] * 2, models.tokens(2, 12)
    model = models.pt2e(models.Encoder(), inputs, shapes, **options)
    compiled = torch.compile(model, backend="qcompile", dynamic=True, options={"strict": True})
    for each in (inputs, models.tokens(3, 33)):
        assert decibels(compiled(*each), model(*each)) > 30


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
HUGGING_FACE = {
    "Roberta": {**SMALL, "vocab_size": 99},
    "DistilBert": {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 48, "vocab_size": 99},
    "GPT2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 99, "use_cache": False},
    "Llama": {**SMALL, "num_key_value_heads": 1, "vocab_size": 99, "use_cache": False},
    "ViT": {**SMALL, "image_size": 32, "patch_size": 8},
    "ConvNext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "Swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_face_models_compile_whole(name):
    model = transformers.AutoModel.from_config(
        getattr(transformers, f"{name}Config")(**HUGGING_FACE[name])
    ).eval()
    inputs = (
        torch.randint(3, 99, (2, 9))
        if "vocab_size" in HUGGING_FACE[name]
        else torch.randn(2, 3, 32, 32),
    )
    result = qcompile.compile(model, inputs)(*inputs)
    torch.testing.assert_close(result.last_hidden_state, model(*inputs)[0], rtol=1e-4, atol=1e-4)


class Stubbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant, self.add, self.cat = (
            ao.QuantStub(),
            ao.DeQuantStub(),
            nnq.FloatFunctional(),
            nnq.FloatFunctional(),
        )
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, 1, 1, groups=16),
            nn.Hardswish(),
            nn.BatchNorm2d(16),
            nn.LeakyReLU(),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(32, 8, 4, 2, 1),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(2),
        )
        self.head = nn.Sequential(
            nn.Conv1d(8, 8, 3), nn.LayerNorm(14), nn.Dropout(), nn.Linear(14, 9), nn.Sigmoid()
        )

    def forward(self, x):
        x = self.stem(self.quant(x))
        return self.dequant(
            self.head(self.up(self.cat.cat([self.add.add_relu(x, self.block(x)), x], 1)))
        )


@pytest.mark.slow
def test_an_eager_mode_converted_model(monkeypatch):
    # With VNNI, the default engine gets the transposed convolution wrong.
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    model, x = Stubbed().eval(), torch.randn(2, 3, 32, 32)
    # Seven-bit activations, at which eager's own engines cannot saturate.
    model.qconfig = ao.get_default_qconfig("fbgemm")
    model.up.qconfig = ao.QConfig(model.qconfig.activation, ao.default_weight_observer)
    prepared = ao.prepare(ao.fuse_modules(model, ["stem.0", "stem.1", "stem.2"]))
    prepared(x)
    model = ao.convert(prepared)
    compiled = qcompile.compile(model, (x,))
    assert integer_products(compiled) == len(products(compiled)) == 5
    check(compiled, model, (x,))


def test_weights_that_fbgemm_cannot_unpack_are_refused():
    layer = nnq.ConvTranspose2d(8, 8, 2, 2)
    with pytest.raises(qcompile.UnsupportedError, match="fbgemm cannot give back"):
        qcompile.compile(layer, (native(1, 8, 4, 4),))


@pytest.mark.slow
def test_a_model_from_convert_fx():
    x = torch.randn(2, 3, 32, 32)
    prepared = quantize_fx.prepare_fx(
        models.Mobile().eval(), ao.get_default_qconfig_mapping("x86"), (x,)
    )
    prepared(x)
    model = quantize_fx.convert_fx(prepared)
    compiled = qcompile.compile(model, (x,))
    assert integer_products(compiled) == len(products(compiled)) == 7
    check(compiled, model, (x,))


@pytest.mark.slow
def test_quantize_dynamic():
    model, inputs = ao.quantize_dynamic(models.Encoder().eval(), {nn.Linear}), models.tokens(2, 12)
    compiled = qcompile.compile(model, inputs)
    assert integer_products(compiled) == 12
    check(compiled, model, inputs, 50)


def test_a_dynamically_quantized_layer_takes_an_empty_batch():
    model, x = ao.quantize_dynamic(nn.Sequential(nn.Linear(6, 4)).eval()), torch.randn(3, 6)
    compiled = qcompile.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert integer_products(compiled) == 1
    for each in (x, x[:0]):
        torch.testing.assert_close(compiled(each), model(each))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_native_add_and_mul_have_eagers_bits(dtype):
    def model(a, b):
        ops = torch.ops.quantized
        scalars = [
            op(a, number)
            for op in (ops.add_scalar, ops.mul_scalar)
            for number in (0.3, -0.2, 9.0, -9.0, 0.0)
        ]
        return [
            op(a, b, 0.037, 21) for op in (ops.add, ops.add_relu, ops.mul, ops.mul_relu)
        ], scalars

    # Whole vectors: eager rounds the last few elements of a tensor by another formula.
    matches_eager(
        model,
        native(64, 1024, scale=0.0123, zero=40, dtype=dtype),
        native(64, 1024, scale=0.05, zero=3, dtype=dtype),
    )


@pytest.mark.slow
def test_the_arena_is_close_to_the_largest_set_of_live_tensors():
    layers = [
        nn.Sequential(nn.Conv2d(a, b, 1), nn.ReLU())
        for a, b in [(32, 64), (64, 32), (32, 128), (128, 16), (16, 64), (64, 4)]
    ]
    x = torch.randn(1, 32, 40, 40)
    model = models.pt2e(nn.Sequential(*layers), (x,))
    compiled = qcompile.compile(model, (x,), "generic")
    live = (32 + 128) * 40 * 40 * 2  # this target multiplies 16-bit codes
    assert live <= compiled.report.arena_bytes <= 1.25 * live
    assert_same(compiled(x), qcompile.compile(model, (x,))(x))
