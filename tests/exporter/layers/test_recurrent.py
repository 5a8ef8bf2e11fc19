import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic as quantize_file
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import qcompile
from qcompile.ir import ops
from qcompile.passes.pipeline import optimize
from qcompile.testing import snapshots
from tests.support.onnx_graphs import model_of
from tests.support.oracles import check, floats, randn

TARGETS = pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
STEPS = ({0: Dim.DYNAMIC},)


def operand_dtypes(compiled):
    graph, _ = optimize(compiled.source.captured.graph, compiled.source.captured.functions)
    return [x.inputs[0].dtype.name for x in graph.all_nodes() if isinstance(x.op, ops.Contraction)]


def quantized(layer, dtype=torch.qint8):
    return quantize_dynamic(nn.Sequential(layer).eval(), {type(layer)}, dtype)[0]


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, last = self.layer(packed)
        return pad_packed_sequence(outputs, padding_value=-1), last


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(6, 8, 2, bidirectional=True),
        lambda: nn.LSTM(6, 8, bias=False, proj_size=3),
        lambda: nn.GRU(6, 8, 2, bidirectional=True),
        lambda: nn.RNN(6, 8, nonlinearity="relu"),
        lambda: nn.RNN(6, 8, bias=False, bidirectional=True),
        lambda: quantized(nn.LSTM(6, 8), torch.float16),
    ],
)
def test_float_layers_over_any_number_of_steps(layer):
    check(layer().eval(), (randn(5, 3, 6),), (randn(11, 3, 6),), shapes=STEPS)


@pytest.mark.slow
@TARGETS
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dynamically_quantized_layers_multiply_integers(kind, target):
    model = quantized(kind(6, 16, batch_first=True, bidirectional=True))
    calls = (randn(2, 5, 6),), (randn(3, 9, 6),)
    compiled = check(model, *calls, target=target, shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert operand_dtypes(compiled) == ["uint8"] * 4
    assert qcompile.validate(compiled, model, calls[0]).ok


@pytest.mark.slow
def test_dynamically_quantized_cells():
    cells = nn.LSTMCell(6, 8), nn.GRUCell(6, 8), nn.RNNCell(6, 8), nn.RNNCell(6, 8, True, "relu")
    lstm, *others = map(quantized, cells)

    def model(x, state):
        return lstm(x, (state, -state)), [cell(x, state) for cell in others]

    compiled = check(model, (randn(3, 6), randn(3, 8)), target="cpu")
    assert operand_dtypes(compiled) == ["uint8"] * 8


@pytest.mark.slow
@pytest.mark.parametrize("prepared", [lambda x: x.eval(), quantized], ids=["float", "quantized"])
def test_packed_sequences(prepared):
    model = Packed(prepared(nn.LSTM(6, 8, bidirectional=True)))
    calls = [(randn(3, 7, 6), torch.tensor(x)) for x in ([2, 7, 4], [5, 1, 3])]
    compiled = check(model, *calls, target="cpu")
    with pytest.raises(qcompile.InputError, match="7"):
        compiled(randn(3, 7, 6), torch.tensor([2, 8, 4]))


def test_an_exported_layer_becomes_a_loop():
    model, x = nn.LSTM(6, 8).eval(), randn(40, 2, 6)
    compiled = qcompile.compile(torch.export.export(model, (x,)))
    torch.testing.assert_close(compiled(x), model(x))
    assert len(compiled.report.kernels) < 15


def test_the_snapshot_of_a_gru_shows_its_loop():
    compiled = qcompile.compile(nn.GRU(2, 2).eval(), (randn(3, 1, 2),))
    text = snapshots.snapshot_text(compiled)
    assert text.count(" = loop(") == text.count("tanh(") == 1


def onnx_layer(op, attributes, sides=2):
    gates, states = {"LSTM": (4, "hc"), "GRU": (3, "h"), "RNN": (1, "h")}[op]
    first = ", ".join(f"float[{sides}, b, 16] {x}" for x in states)
    last = ", ".join(f"float[{sides}, b, 16] {x}2" for x in states)
    peepholes = {"p": floats(sides, 48)} if "input_forget" in attributes else {}
    names = ", ".join([*states, *peepholes])
    model = model_of(
        f"""(float[s, b, 6] x, int32[b] lengths, {first}) => (float[s, {sides}, b, 16] y, {last}) {{
            y, {", ".join(x + "2" for x in states)} = {op}<hidden_size=16, {attributes}>
                (x, w, r, bias, lengths, {names}) }}""",
        w=floats(sides, gates * 16, 6) / 3,
        r=floats(sides, gates * 16, 16) / 4,
        bias=floats(sides, gates * 32),
        **peepholes,
    )
    calls = [
        (floats(max(x), len(x), 6), np.int32(x), *[floats(sides, len(x), 16)] * len(states))
        for x in ([4], [2, 9, 0, 5])
    ]
    return model, calls


@pytest.mark.parametrize(
    ("op", "attributes", "sides"),
    [
        ("LSTM", 'direction="bidirectional"', 2),
        ("LSTM", 'direction="reverse", clip=0.7, input_forget=1', 1),
        ("GRU", 'direction="bidirectional", linear_before_reset=1', 2),
        (
            "GRU",
            'activations=["HardSigmoid", "Softsign"], '
            "activation_alpha=[0.3], activation_beta=[0.4]",
            1,
        ),
        ("RNN", 'direction="bidirectional", activations=["Relu", "Tanh"]', 2),
    ],
)
def test_onnx_layers_with_lengths(op, attributes, sides):
    model, calls = onnx_layer(op, attributes, sides)
    check(model, *calls)


@pytest.mark.slow
@TARGETS
def test_onnx_runtimes_quantized_lstm_multiplies_integers(tmp_path, target):
    model, calls = onnx_layer("LSTM", 'direction="bidirectional"')
    quantize_file(model, tmp_path / "q.onnx", reduce_range=True, per_channel=True)
    compiled = check(onnx.load(tmp_path / "q.onnx"), calls[0], target=target)
    assert operand_dtypes(compiled) == ["uint8"] * 4
    with pytest.raises(qcompile.InputError, match="length"):
        compiled(calls[0][0], np.int32([5]), *calls[0][2:])
