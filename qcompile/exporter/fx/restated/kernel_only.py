"""Ops that PyTorch computes by kernels alone, restated by other ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _addmv(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x.unsqueeze(-1), a, b.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


def _length(differences: Tensor, p: float) -> Tensor:
    """The p-norm along the last axis."""
    sizes = differences.abs()
    if p == 0:
        return torch.where(sizes.isnan(), sizes, (sizes != 0).to(sizes.dtype)).sum(-1)
    if p in (1, 2, math.inf):
        return torch.linalg.vector_norm(sizes, p, -1)
    return sizes.pow(p).sum(-1).pow(1 / p)


def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return _length(a.unsqueeze(-2) - b.unsqueeze(-3), p)


def _euclidean_distances(a: Tensor, b: Tensor) -> Tensor:
    """By a product, which is what `cdist` asks of this op."""
    squares = (a * a).sum(-1).unsqueeze(-1) + (b * b).sum(-1).unsqueeze(-2)
    return (squares - 2 * (a @ b.mT)).clamp_min(0).sqrt()


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device).unbind()
    return _length(x.index_select(0, first) - x.index_select(0, second), p)


def _dist(a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return torch.linalg.vector_norm(a - b, p)


def _trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    a_new: Sequence[int],
    b_new: Sequence[int],
    c_new: Sequence[int],
    summed: Sequence[int],
    unrolled: int = 1,
) -> Any:
    """Only as `bilinear` uses it: two operands on either side of a weight."""
    if list(map(list, (a_new, b_new, c_new, summed))) != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    halfway = a @ b.transpose(0, 1).flatten(1)
    return (halfway.unflatten(1, (b.shape[0], b.shape[2])) * c.unsqueeze(1)).sum(2)


def _written(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(x: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = x.clone()
        view(result, *args, **kwargs).copy_(values)
        return result

    return scatter


def _copied(view: Callable[..., Any]) -> Callable[..., Any]:
    def copy(*args: Any, **kwargs: Any) -> Any:
        found = view(*args, **kwargs)
        if isinstance(found, Tensor):
            return found.clone(memory_format=torch.contiguous_format)
        return [x.clone(memory_format=torch.contiguous_format) for x in found]

    return copy


_PRIVATE: dict[str, Callable[..., Any]] = {
    "_cdist_forward": _cdist,
    "_euclidean_dist": _euclidean_distances,
    "_pdist_forward": _pdist,
    "_trilinear": _trilinear,
}
RESTATED: dict[Any, Callable[..., Any]] = {
    aten.addbmm.default: _addbmm,
    aten.addmv.default: _addmv,
    aten.dist.default: _dist,
    **{
        op.default: restated
        for name, restated in _PRIVATE.items()
        if (op := getattr(aten, name, None))
    },
    aten.diagonal_scatter.default: _written(torch.diagonal),
    aten.narrow_copy.default: _copied(torch.narrow),
    aten.permute_copy.default: _copied(torch.permute),
    aten.unbind_copy.int: _copied(torch.unbind),
    aten.select_copy.int: _copied(torch.select),
    aten.slice_copy.Tensor: _copied(aten.slice.Tensor),
    aten.split_copy.Tensor: _copied(aten.split.Tensor),
    aten.detach_copy.default: _copied(torch.detach),
}
