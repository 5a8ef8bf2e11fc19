"""Faults are planted in the middle of a deep model, and validation must say where."""

import copy
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.ao import quantization as native_quantization

import qcompile
from qcompile.cli import main
from qcompile.lowering.cpu.products.without_vnni import pairing
from qcompile.targets import find_target
from tests.support.graphs import assert_same, codes, dq, dq_channels, native, q

WIDTH, FAULTY = 48, "blocks.3"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", (torch.randn(WIDTH, WIDTH) * 9).to(torch.int8))
        self.register_buffer("scales", torch.rand(WIDTH) * 0.02 + 0.01)
        self.register_buffer("calls", torch.zeros(2))
        self.step, self.axis, self.counts = 0.05, 0, True

    def forward(self, x):
        if self.counts:
            self.calls.add_(1)
        weight = dq_channels(self.weight, self.scales, None, self.axis)
        real = F.linear(dq(x, self.step, 128), weight)
        return q(real, 0.05, 128)


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(7)))

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture
def model():
    return Deep()


X = torch.randint(
    88, 168, (40, WIDTH), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


def with_fault(model, **settings):
    faulty = copy.deepcopy(model)
    vars(faulty.get_submodule(FAULTY)).update(settings)
    return qcompile.validate(qcompile.compile(faulty, (X,)), model, (X,))


def test_no_fault_and_a_table_of_layers(model):
    result = with_fault(model)
    assert result.ok and [layer.module for layer in result.layers] == [
        f"blocks.{n}" for n in range(7)
    ]
    assert all(layer.snr > 30 and 0 <= layer.clipped < 0.2 for layer in result.layers)
    assert not model.blocks[0].calls.any()


def test_a_wrong_scale(model):
    result = with_fault(model, step=0.053)
    (found,) = result.differences
    code = dq.__code__
    assert found.startswith(
        f"dequantize_per_tensor ({FAULTY}, {code.co_filename}:{code.co_firstlineno + 1}): "
    )
    assert "of 1,920 elements differ" in found and "steps); the first is at [0, 0]" in found
    assert result.layers[2].snr > result.layers[3].snr + 10


@pytest.mark.slow
def test_a_scale_that_changes_after_compiling(model):
    compiled = qcompile.compile(model, (X,))
    model.blocks[3].scales[5] *= 2
    first = qcompile.validate(compiled, model, (X,)).differences[0]
    assert first.startswith(f"dequantize_per_channel ({FAULTY}") and "the first is at [5, " in first


@pytest.mark.slow
def test_a_stale_channel_axis(model):
    (found,) = with_fault(model, axis=1).differences
    assert found.startswith(f"dequantize_per_channel ({FAULTY}")


@pytest.mark.slow
def test_a_missed_and_a_stray_mutation(model):
    missed = with_fault(model, counts=False).differences
    assert any(
        x.startswith(f"add_ ({FAULTY}")
        and f"changes buffer '{FAULTY}.calls', but the compiled" in x
        for x in missed
    )
    assert len(missed) == 1
    compiled = qcompile.compile(model, (X,))
    model.blocks[3].counts = False
    assert f"compiled model changes buffer '{FAULTY}.calls'" in str(
        qcompile.validate(compiled, model, (X,))
    )


@pytest.mark.slow
@pytest.mark.skipif(bool(find_target("x86-avx2").missing_here()), reason="needs AVX2")
def test_a_saturating_product_and_its_reproducer(model, monkeypatch, tmp_path):
    model.blocks[3].weight[7, :2] = 127
    monkeypatch.setattr(
        "qcompile.lowering.cpu.products.without_vnni.clipped._FEWEST_COLUMNS", 1 << 30
    )
    monkeypatch.setattr(pairing, "_any_per_row", lambda flags: np.zeros(len(flags), bool))
    monkeypatch.setattr(pairing, "_ROUNDS", 0)
    monkeypatch.setattr("qcompile.lowering.cpu.products.without_vnni.paired._FEW_ROWS", 1 << 30)
    result = qcompile.validate(qcompile.compile(model, (X,), "x86-avx2"), model, (X,))
    (found,) = result.differences
    assert found.startswith(f"linear ({FAULTY}") and ", 7]" in found and "steps" in found

    result.save(tmp_path / "failure.zip")
    assert (tmp_path / "failure.zip").stat().st_size < 50_000
    zipfile.ZipFile(tmp_path / "failure.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["run", "op.qcm", "--inputs", "inputs.npz", "-o", "actual.npy"]) == 0
    wrong = ~np.isclose(np.load("actual.npy"), np.load("expected.npy"), atol=1e-4)
    assert wrong[:, 7].any() and wrong.sum() == wrong[:, 7].sum()

    fast = torch.compile(model, backend="qcompile", options={"validate": True})
    if find_target("cpu").name == "x86-avx2":
        with pytest.raises(qcompile.ValidationError, match=FAULTY.replace(".", ".*")) as caught:
            fast(X)
        assert not pickle.loads(pickle.dumps(caught.value)).validation.ok


def test_noise_against_the_float_model_shows_the_layer_that_clips():
    class Layer(torch.nn.Linear):
        step = None

        def forward(self, x):
            real = super().forward(x)
            return dq(q(real, self.step, 128), self.step, 128) if self.step else real

    plain = torch.nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(4)))
    model, x = copy.deepcopy(plain), torch.randn(50, WIDTH)
    for layer, step in zip(model, (0.03, 0.001, 0.02, 0.02), strict=True):
        layer.step = step
    layers = qcompile.validate(qcompile.compile(model, (x,)), model, (x,), float_model=plain).layers
    assert [layer.clipped > 0.3 for layer in layers] == [False, True, False, False]
    assert layers[1].float_snr > 30 > 15 > layers[2].float_snr


@pytest.mark.parametrize(
    "make", [lambda: torch.nn.Linear(8, 4), lambda: torch.nn.Conv2d(8, 4, 3, padding=1, groups=2)]
)
def test_saturation_in_eager_is_eagers_fault(make):
    layer = make()
    layer.weight.data.fill_(1)
    model = torch.nn.Sequential(
        native_quantization.QuantStub(), layer, native_quantization.DeQuantStub()
    ).eval()
    model.qconfig = native_quantization.QConfig(
        native_quantization.MinMaxObserver, native_quantization.default_weight_observer
    )
    x = torch.rand(2, 8, 5, 8) * 0.2 + 0.8
    prepared = native_quantization.prepare(model)
    prepared(x)
    converted = native_quantization.convert(prepared)
    saturates = bool((converted(x) - model(x)).abs().max() > 1)
    result = qcompile.validate(qcompile.compile(converted, (x,)), converted, (x,))
    assert result.ok and bool(result.notes) == saturates
    if saturates:
        layer_note, whole_note = result.notes
        assert "saturated in" in layer_note and "(1)" in layer_note
        assert "output differs from eager" in whole_note and "saturat" in whole_note


@pytest.mark.parametrize(
    ("value", "write"),
    [
        (torch.tensor([0.0, torch.nan]), lambda x: x[:1].neg_()),
        (torch.tensor([1.0, torch.nan]), lambda x: x[1:].zero_()),
        (
            native(4),
            lambda x: x.copy_(torch._make_per_tensor_quantized_tensor(x.int_repr(), 0.5, 3)),
        ),
        (native(4), lambda x: x.fill_(1.0)),
    ],
)
def test_mutation_counts_bit_for_bit(value, write):
    def writing(x):
        write(x)
        return x.shape[0]

    before = value.clone()
    assert qcompile.validate(qcompile.compile(writing, (value,)), writing, (value,)).ok
    assert not qcompile.validate(
        qcompile.compile(lambda x: x.shape[0], (value,)), writing, (value,)
    ).ok
    assert_same(value, before)


def test_validating_restores_buffers_that_eager_replaces_or_requantizes():
    class Unruly(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.tensor([-0.0]))
            self.register_buffer("kept", native(3))

        def forward(self, x):
            self.total = self.total + 0.0
            self.kept.copy_(native(3, scale=0.9))
            return x + 1

    model, x = Unruly(), codes(3)
    total, before = model.total, copy.deepcopy(model.state_dict())
    text = str(qcompile.validate(qcompile.compile(lambda x: x + 1, (x,)), model, (x,)))
    assert "changes buffer 'total'" in text and "changes buffer 'kept'" in text
    assert model.total is total
    assert_same(model.state_dict(), before)
