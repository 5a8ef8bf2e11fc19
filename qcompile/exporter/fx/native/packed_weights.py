"""The packed weights of native linear and convolution ops, and their products in float."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from qcompile.errors import UnsupportedError
from qcompile.torch_private import untraced

Tensor = torch.Tensor
_SETTINGS = ("stride", "padding", "dilation", "groups", "output_padding", "transpose")


@dataclass(frozen=True)
class Unpacked:
    """It also stands in for weights that a model packs at each call, as the functional forms do."""

    weight: Tensor
    bias: Tensor | None = None
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    groups: int = 1
    output_padding: Sequence[int] = (0,)
    transpose: bool = False


def _transposed(
    weight: Tensor, bias: Any, stride: Any, padding: Any, extra: Any, dilation: Any, groups: int
) -> Unpacked:
    return Unpacked(weight, bias, stride, padding, dilation, groups, extra, transpose=True)


def unpacked(packed: Any) -> Unpacked:
    if isinstance(packed, Unpacked):
        return packed
    with untraced():
        settings = (getattr(packed, name)() for name in _SETTINGS if hasattr(packed, name))
        found = Unpacked(*packed.unpack(), *settings)
        shape = found.weight.shape
    if found.transpose and len(shape) == 4 and torch.backends.quantized.engine in ("x86", "fbgemm"):
        inputs, outputs, height = shape[:3]
        is_direct = (found.groups, inputs % 8, outputs % 8, height) == (1, 0, 0, 2)
        if is_direct and not any(found.padding):
            # On this path fbgemm's unpack returns uninitialised memory.
            raise UnsupportedError(
                "fbgemm cannot give back the weights of an unpadded transposed convolution of "
                "height 2; convert the model with the qnnpack engine, or with PT2E"
            )
    return found


def multiplied(x: Tensor, packed: Any) -> Tensor:
    layer = unpacked(packed)
    return F.linear(x.dequantize(), layer.weight.dequantize(), layer.bias)


def convolved(x: Tensor, packed: Any, *, pads_codes: bool = False) -> Tensor:
    """`pads_codes` keeps the product in integers even if the parameters are not constant."""
    layer = unpacked(packed)
    weight = layer.weight.dequantize()
    if weight.dim() > x.dim():  # a 1-d convolution is packed as a 2-d one
        weight = weight.squeeze(2)
    stride, padding, dilation, extra = (
        list(values[2 - x.dim() :])
        for values in (layer.stride, layer.padding, layer.dilation, layer.output_padding)
    )
    if pads_codes and not layer.transpose:
        x, padding = F.pad(x, [width for width in padding[::-1] for _ in range(2)]), [0]
    geometry = stride, padding, dilation, layer.transpose, extra, layer.groups
    return torch.convolution(x.dequantize(), weight, layer.bias, *geometry)


CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
# By name in `torch.ops.quantized`.
PACKING_OPS: dict[str, Callable[..., Any]] = {
    "linear_prepack": Unpacked,
    **{f"{name}_prepack": _transposed if "trans" in name else Unpacked for name in CONVOLUTIONS},
}
