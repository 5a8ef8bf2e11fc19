"""Single layers beside ONNX Runtime and OpenVINO: prints a table in docs/benchmarks.md."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import qcompile
from benchmarks import rivals
from benchmarks.onnx_files import FOLDER
from benchmarks.timing import chosen_rows, print_row, side_by_side


class Layer(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    is_quantized: bool = False  # by ONNX Runtime's dynamic quantizer, which OpenVINO cannot read


class Applying(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def recurrent(kind: type[nn.RNNBase], width: int) -> nn.Module:
    layer = kind(width, width, bidirectional=True)
    for weights in layer.parameters():  # trained weights are not spread evenly
        weights.normal_(0, (3 * width) ** -0.5)
    return nn.Sequential(layer, Applying(lambda results: results[0]))


def in_a_network(channels: int, *layers: nn.Module) -> nn.Module:
    """Between two thin convolutions, so that each runtime gives it the layout that it prefers."""
    return nn.Sequential(nn.Conv2d(4, channels, 1), *layers, nn.Conv2d(channels, 8, 1))


LAYERS = {
    "lstm": Layer(partial(recurrent, nn.LSTM, 256), (100, 1, 256)),
    "lstm, int8": Layer(partial(recurrent, nn.LSTM, 256), (100, 1, 256), is_quantized=True),
    "lstm, batch of 8": Layer(partial(recurrent, nn.LSTM, 256), (50, 8, 256)),
    "lstm, batch of 8, int8": Layer(partial(recurrent, nn.LSTM, 256), (50, 8, 256), True),
    "gru": Layer(partial(recurrent, nn.GRU, 256), (100, 1, 256)),
    "tiny": Layer(lambda: nn.Sequential(nn.Linear(40, 128), nn.ReLU(), nn.Linear(128, 2)), (1, 40)),
    "classifier": Layer(partial(nn.Linear, 2048, 1000), (1, 2048)),
    "matrix by vector": Layer(partial(Applying, lambda x: x @ x[0]), (10_000, 384)),
    "group norm": Layer(
        lambda: in_a_network(320, nn.GroupNorm(32, 320), nn.SiLU()), (1, 4, 64, 64)
    ),
    "max pool": Layer(lambda: in_a_network(256, nn.MaxPool2d(13, 1, 6)), (1, 4, 20, 20)),
    "depthwise": Layer(
        lambda: in_a_network(200, nn.Conv2d(200, 200, 5, padding=2, groups=200)), (1, 4, 28, 28)
    ),
    "column sums": Layer(partial(Applying, lambda x: x.sum(0)), (4096, 512)),
    "softmax": Layer(partial(nn.Softmax, -1), (40, 6625)),
    "argmax": Layer(partial(Applying, lambda x: x.argmax(-1)), (40, 6625)),
}


def measure(name: str) -> None:
    from onnxruntime.quantization import quantize_dynamic

    torch.manual_seed(0)
    layer, path = LAYERS[name], Path(FOLDER.name) / "layer.onnx"
    x = torch.randn(layer.shape)
    torch.onnx.export(layer.make().eval(), (x,), path, input_names=["x"], dynamo=False)
    if layer.is_quantized:
        quantize_dynamic(path, path)
    source, arrays = path.read_bytes(), [x.numpy()]
    calls = {
        "qcompile": partial(qcompile.InferenceSession(source).run, None, {"x": arrays[0]}),
        "ort": rivals.with_onnxruntime(source, arrays),
    }
    if not layer.is_quantized:
        calls["openvino"] = rivals.with_openvino(source, arrays)
    own, *peers = side_by_side(calls).values()
    print_row([name, own, min(peers), min(peers) / own])


def main() -> None:
    names = chosen_rows(__doc__, LAYERS)
    print_row(["Layer", "qcompile", "Faster peer", "x faster peer"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
