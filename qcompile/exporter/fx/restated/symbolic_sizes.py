"""Other spellings of the functions whose own code in PyTorch would fix a size, or fail to trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from qcompile.exporter.fx import markers
from qcompile.torch_private import is_fake, pytree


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


def _grouped_mm(
    original: Callable[..., Any], rows: torch.Tensor, weights: torch.Tensor, **options: Any
) -> Any:
    given = {key for key, value in options.items() if value is not None}
    if given == {"offs"} and (rows.dim(), weights.dim()) == (2, 3):
        return markers.grouped(rows, weights, options["offs"])
    return original(rows, weights, **options)


def _scan(original: Callable[..., Any], *operands: Any) -> Any:
    """Torch's tracing of it cannot take a real tensor, such as a weight that the body uses."""
    traced = pytree.tree_map_only(torch.Tensor, lambda x: x if is_fake(x) else x[...], operands)
    return original(*traced)


def _affine_grid(
    own: Callable[..., Any], theta: torch.Tensor, size: Sequence[int], align_corners: Any = None
) -> Any:
    if all(isinstance(count, int) for count in size[2:]):
        return own(theta, size, align_corners)
    counts = size[2:]
    *columns, grid = theta.reshape(size[0], *[1] * len(counts), len(counts), -1).unbind(-1)
    for at, (count, column) in enumerate(zip(reversed(counts), columns, strict=True), 1):
        offsets = torch.arange(count, device=theta.device) * 2 - (count - 1)
        places = offsets.double() / torch.sym_max(count - int(bool(align_corners)), 1)
        grid = grid + places.to(theta.dtype).reshape(-1, *[1] * at) * column
    return grid


# These take the function itself first, and apply whatever the sizes are.
_AROUND: dict[str, Callable[..., Any]] = {
    "affine_grid": _affine_grid,
    "_grouped_mm": _grouped_mm,
    "scan": _scan,
}
_FORMS: dict[str, Callable[..., Any]] = {
    "max_pool1d": _max_pool1d,
    "take_along_dim": _take_along_dim,
}


def symbolic_form(
    name: str, function: Callable[..., Any], tensors: Sequence[torch.Tensor]
) -> Callable[..., Any]:
    if name in _FORMS and any(isinstance(n, torch.SymInt) for x in tensors for n in x.shape):
        return _FORMS[name]
    return partial(_AROUND[name], function) if name in _AROUND else function
