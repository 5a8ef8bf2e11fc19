"""The decomposed ops that quantize each token or group, in plain ops with eager's roundings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _symmetric(x: Tensor, _: torch.dtype) -> tuple[Tensor, Tensor]:
    reach = x.abs().amax(-1, keepdim=True)
    scales = (reach.float() if x.dtype == torch.float16 else reach).clamp(min=1e-5) / 127
    return scales, torch.zeros_like(scales)


def _asymmetric(x: Tensor, _: torch.dtype) -> tuple[Tensor, Tensor]:
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scales = ((high - low) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    below, above = low / scales, high / scales
    zeros = torch.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return scales.double(), zeros.clamp(-128, 127).round().long()


def _quantize(x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any) -> Tensor:
    return (x * (1.0 / scales) + zeros).round().clamp(low, high).to(dtype)


def _quantize_groups(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: Any, size: int = 128
) -> Tensor:
    groups = x.reshape(-1, min(size, x.shape[-1]))
    codes = _quantize(groups, scales.reshape(-1, 1), zeros.reshape(-1, 1), low, high, dtype)
    return codes.reshape(x.shape)


PER_TOKEN: dict[str, Callable[..., Any]] = {
    "choose_qparams_per_token": _symmetric,
    "choose_qparams_per_token_asymmetric": _asymmetric,
    "_choose_qparams_per_token_asymmetric_impl": _asymmetric,
    "quantize_per_token": _quantize,
    "quantize_per_channel_group": _quantize_groups,
}
