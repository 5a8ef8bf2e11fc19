"""Other spellings of the functions whose own code in PyTorch would fix a symbolic size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    def plane(height: int, width: Any) -> tuple[int, int]:
        return height, width[0] if isinstance(width, Sequence) else width

    window = plane(1, kernel_size), plane(1, stride or kernel_size), plane(0, padding)
    pooled = functional.max_pool2d(input.unsqueeze(-2), *window, plane(1, dilation), ceil_mode)
    return pooled.squeeze(-2)


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    shape = list(torch.broadcast_shapes(*(_without(x.shape, dim) for x in (input, indices))))
    shape.insert(dim % input.dim(), -1)
    # Eager wraps an index of any size.
    return input.expand(shape).gather(dim, indices.expand(shape) % input.shape[dim])


def _without(shape: Sequence[int], axis: int) -> list[int]:
    return [size for at, size in enumerate(shape) if at != axis % len(shape)]


_FORMS: dict[str, Callable[..., Any]] = {
    "max_pool1d": _max_pool1d,
    "take_along_dim": _take_along_dim,
}


def symbolic_form(
    name: str, function: Callable[..., Any], tensors: Sequence[torch.Tensor]
) -> Callable[..., Any]:
    if name in _FORMS and any(isinstance(n, torch.SymInt) for x in tensors for n in x.shape):
        return _FORMS[name]
    return function
