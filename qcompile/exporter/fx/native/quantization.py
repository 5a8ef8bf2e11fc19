"""What PyTorch's own native tensors and ops say of themselves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers
from qcompile.signature import Scheme
from qcompile.torch_private import qualified_name


@dataclass(frozen=True)
class Quantization:
    """What Python code may ask of a native tensor without reading its parameters."""

    dtype: torch.dtype
    scheme: Scheme = "per_tensor"
    axis: int | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Quantization:
        markers.codes_dtype(tensor.dtype)
        if "tensor" in str(tensor.qscheme()):
            return cls(tensor.dtype)
        return cls.per_channel(
            tensor.dtype, tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()
        )

    @classmethod
    def per_channel(cls, dtype: torch.dtype, zeros: torch.Tensor, axis: int) -> Quantization:
        return cls(dtype, "per_channel_float" if zeros.is_floating_point() else "per_channel", axis)

    def known_axis(self) -> int:
        if self.axis is None:
            raise UnsupportedError(
                "read a per-channel tensor's parameters before moving it, not after"
            )
        return self.axis


def float_stand_in(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32)


def split_native(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if Quantization.of(tensor).axis is not None:
        return tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.int_repr(), *scalar_parameters(tensor.q_scale(), tensor.q_zero_point())


def scalar_parameters(scale: Any, zero: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.as_tensor(scale, dtype=torch.float64), torch.as_tensor(zero, dtype=torch.int64)


def native_name(func: Callable[..., Any]) -> str | None:
    """Its name in `torch.ops.quantized`, if it is there."""
    namespace, _, name = qualified_name(func).partition("::")
    return name.partition(".")[0] if namespace == "quantized" else None
