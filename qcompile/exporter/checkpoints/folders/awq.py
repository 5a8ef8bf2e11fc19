"""AWQ. Codes and zero points are both packed along the outputs."""

from __future__ import annotations

from typing import Any

import torch

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.coding import unpacked
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir import ops
from qcompile.ir.formats import Integers

_NIBBLE = Integers(4)
_EVEN_OUTPUTS_FIRST = (ops.Bits(0, 4, ((4, 4), (2, 16))),)


def read(layer: Layer, settings: Settings) -> PackedWeight:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if not layout.endswith("gemm") or settings.get("bits", settings.get("w_bit", 4)) != 4:
        raise UnsupportedError(f"only the layout gemm of 4 bits is supported, not {layout!r}")
    words, zero_words = (layer.take(key, torch.int32, 2) for key in ("qweight", "qzeros"))
    scales = layer.take("scales", rank=2)
    if not 8 * words.shape[1] == 8 * zero_words.shape[1] == scales.shape[1]:
        raise InputError(f"its qweight, qzeros and scales do not fit {scales.shape[1]} outputs")
    op = ops.Unpack(4, _EVEN_OUTPUTS_FIRST, scales.shape[1])
    codes, zeros = (unpacked(op, building.as_bytes(x)).T for x in (words, zero_words))
    unpack = building.end_to_end(_NIBBLE, len(words))
    return building.scaled(building.packed(codes, 4), _NIBBLE, unpack, scales.T, (zeros, _NIBBLE))


class Divided(torch.nn.Module):
    """An activation whose results AWQ scaled down, to scale the next layer's weights up."""

    def __init__(self, activation: Any, scales: torch.Tensor) -> None:
        super().__init__()
        self.act, self.scales = activation, torch.nn.Buffer(scales.float())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.act(x) / self.scales
