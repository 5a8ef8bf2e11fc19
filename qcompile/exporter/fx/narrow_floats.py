"""Weights in float8 and NF4, as codes that pick their values from a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qcompile.exporter.fx import markers
from qcompile.exporter.layers.tables import blockwise, looked_up, nibbles
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, U8
from qcompile.torch_private import without_dispatch_modes

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def as_codes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a float8 tensor, or any other as it is."""
    with without_dispatch_modes():
        return tensor.detach().view(torch.uint8) if tensor.dtype in FLOAT8 else tensor


def from_float8(codes: Node, dtype: torch.dtype) -> Node:
    values = np.arange(256, dtype=U8).view(str(dtype).removeprefix("torch.")).astype(F32)
    return looked_up(build.constant(values), codes)


def is_nf4(tensor: Any) -> bool:
    return type(tensor).__name__ == "NF4Tensor"


def nf4_operands(tensor: Any, parts: Mapping[str, Any]) -> tuple[Any, ...]:
    """Those of `decode_nf4`, given what stands for each of the tensor's parts."""
    names = "quantized_data", "nf4", "quantized_scalers", "quantization_factor", "scaler_mean"
    return *map(parts.get, names), list(tensor.shape), tensor.block_size, tensor.scaler_block_size


def _decoded_nf4(*operands: Any) -> torch.Tensor:
    codes, levels, scales, factors, mean, shape, block, scale_block = operands
    scales = (scales.view(-1, scale_block) / factors.view(-1, 1)).flatten().to(mean.dtype) + mean
    values = levels[torch.stack([codes >> 4, codes & 15], -1).long()]
    decoded: torch.Tensor = values.view(-1, block) * scales[:, None]
    return decoded.view(shape)


decode_nf4 = markers.define(
    "decode_nf4(Tensor codes, Tensor levels, Tensor scales, Tensor factors, Tensor mean, "
    "int[] shape, int block, int scale_block) -> Tensor",
    lambda *operands: operands[1].new_empty(operands[5]),
    _decoded_nf4,
)


def from_nf4(
    codes: Node,
    levels: Node,
    scales: Node,
    factors: Node,
    mean: Node,
    shape: Sequence[int],
    block: int,
    scale_block: int,
) -> Node:
    """As torchao's `get_original_weight` does it, but in a form that a route can pack."""

    def rounded(function: str, *operands: Node) -> Node:
        exact = build.math(function, *(build.cast(x, F32) for x in operands))
        return build.cast(exact, levels.dtype)

    factors = ops.Repeat(0, scale_block)(build.flatten(factors))
    scales = rounded("add", rounded("div", scales, factors), mean)
    values = looked_up(levels, nibbles(codes, tuple(shape)))
    return rounded("mul", values, blockwise(scales, block, tuple(shape)))
