"""Float8 weights, with a scale for each block of a matrix."""

from __future__ import annotations

import torch

from qcompile.errors import InputError
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight

# Despite its name, the first multiplies too.
SCALES = ("weight_scale_inv", "weight_scale")


def read(layer: Layer, settings: Settings) -> PackedWeight:
    codes, scales = layer.take("weight", rank=2), layer.take(next(filter(layer.has, SCALES)))
    if codes.itemsize != 1 or codes.dtype not in building.FLOATS:
        raise InputError(f"its weight is {codes.dtype}, and not float8")
    for unused in ("activation_scale", "input_scale"):  # activations stay float
        layer.take_any(unused)
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    height, width = settings.get("weight_block_size") or (0, 0)
    number = building.FLOATS[codes.dtype]
    return building.scaled(building.held(codes), number, None, scales, block=(height, width))
