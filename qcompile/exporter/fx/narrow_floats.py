"""Weights in float8 and NF4, as codes that pick their values from a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from qcompile.exporter.fx.tensors import dtype_of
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


def from_nf4(tensor: Any, parts: Mapping[str, Any]) -> Node:
    """As torchao's `get_original_weight` does it, but in a form that a route can pack."""
    dtype, shape = dtype_of(tensor.dtype), tuple(tensor.shape)

    def rounded(function: str, *operands: Node) -> Node:
        return build.cast(build.math(function, *(build.cast(x, F32) for x in operands)), dtype)

    factors = ops.Repeat(0, tensor.scaler_block_size)(build.flatten(parts["quantization_factor"]))
    scales = rounded(
        "add", rounded("div", parts["quantized_scalers"], factors), parts["scaler_mean"]
    )
    levels = looked_up(parts["nf4"], nibbles(parts["quantized_data"], shape))
    return rounded("mul", levels, blockwise(scales, tensor.block_size, shape))
