"""The ways in which a layer rounds its activations before its product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F

from qcompile.exporter.fx import markers
from qcompile.exporter.fx.registry import Call, translates
from qcompile.ir import ops
from qcompile.ir.graph import Node

_LARGEST_FLOAT8, _LEAST_NORMAL_FLOAT8, _FLOAT8_STEPS = 448.0, 2.0**-6, 8
_EXPONENT_BITS = 0x7F800000


def _in_blocks(x: torch.Tensor, size: int) -> torch.Tensor:
    blocks = F.pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    reach = blocks.abs().amax(2, keepdim=True)
    most = reach.new_tensor(127)
    codes = (blocks * torch.where(reach == 0, 0, most / reach)).round().clamp(-127, 127)
    return (codes * (reach / most)).flatten(1)[:, : x.shape[1]].contiguous()


_round_in_blocks = markers.define(
    "round_in_blocks(Tensor x, int size) -> Tensor", lambda x, _: x.new_empty(x.shape), _in_blocks
)


@translates("qcompile::round_in_blocks")
def round_in_blocks(call: Call, x: Node, size: int) -> Node:
    return ops.RoundInBlocks(size)(x)


@dataclass(frozen=True)
class InBlocks:
    """To int8, with a scale for each block of a row."""

    size: int = 32

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return _round_in_blocks(x, self.size)


@dataclass(frozen=True)
class Scheme:
    """To int8 or float8, as compressed-tensors does it."""

    is_float8: bool
    is_symmetric: bool
    span: Literal["stored", "tensor", "token"] | int  # what has a scale of its own

    def __call__(
        self, x: torch.Tensor, scale: torch.Tensor | None = None, zero: torch.Tensor | None = None
    ) -> torch.Tensor:
        spans = x.unflatten(1, (-1, self.span)) if isinstance(self.span, int) else x
        if scale is None:
            scale, zero = self._measured(spans)
        steps = spans / scale if zero is None else spans / scale + zero.float()
        if self.is_float8:
            return (_to_float8(steps) * scale).reshape(x.shape)
        codes = steps.round().clamp(-128, 127).to(torch.int8).float()
        return ((codes if zero is None else codes - zero.float()) * scale).reshape(x.shape)

    def _measured(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        axes = (0, 1) if self.span == "tensor" else (-1,)
        width, zero = 2 * _LARGEST_FLOAT8 if self.is_float8 else 255.0, None
        if self.is_symmetric:
            scale = x.abs().amax(axes, keepdim=True) / (width / 2)
        else:
            low = x.amin(axes, keepdim=True).clamp(max=0)
            scale = (x.amax(axes, keepdim=True).clamp(min=0) - low) / width
        scale = torch.where(scale == 0, torch.finfo(torch.float32).eps, scale)
        if not self.is_symmetric:
            zero = (-128 - low / scale).clamp(-128, 127).round().to(torch.int8)
        return scale, zero


def _to_float8(x: torch.Tensor) -> torch.Tensor:
    """The nearest value of E4M3, which has eight steps from one power of two to the next."""
    x = x.clamp(-_LARGEST_FLOAT8, _LARGEST_FLOAT8)
    power = (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    step = power.clamp(min=_LEAST_NORMAL_FLOAT8) / _FLOAT8_STEPS
    return (x / step).round() * step


Rounding = InBlocks | Scheme
