"""Makes eager give what qcompile promises, wherever PyTorch leaves a result open.

That is the order of equal elements, and the contents of a new tensor. All that follows from those
would otherwise differ too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qcompile import torch_private

_UNFILLED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
_SYNONYMS = {"self": "input", "axis": "dim", "keepdims": "keepdim"}


def _order(x: Tensor, dim: int, descending: bool = False) -> Tensor:
    keys = x.int_repr() if x.is_quantized else x
    return torch.sort(torch.atleast_1d(keys), stable=True, dim=dim, descending=descending).indices


def _sort(input: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, int, Tensor]:
    return input, dim, _order(input, dim, descending)


def _topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, int, Tensor]:
    return input, dim, _order(input, dim, largest).narrow(dim, 0, k if input.dim() else 1)


def _kthvalue(
    input: Tensor, k: int, dim: int = -1, keepdim: bool = False
) -> tuple[Tensor, int, Tensor]:
    return input, dim, _order(input, dim).narrow(dim, k - 1, 1)


def _nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, int, Tensor]:
    numbers = torch.atleast_1d(~input.isnan()).sum(dim, keepdim=True)
    return input, dim, _order(input, dim).gather(dim, (numbers - 1).clamp(min=0) // 2)


def _median(input: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, int, Tensor]:
    has_nan, first = torch.atleast_1d(input.isnan()).max(dim, keepdim=True)
    return input, dim, torch.where(has_nan, first, _nanmedian(input, dim)[2])


def _mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, int, Tensor]:
    rows, order = torch.atleast_1d(input).movedim(dim, -1).sort(stable=True)
    places = torch.arange(rows.shape[-1], device=rows.device)
    run_starts = (places * (rows != rows.roll(1, -1))).cummax(-1).values
    longest = (places - run_starts).argmax(-1, keepdim=True)
    return input, dim, order.gather(-1, longest).movedim(-1, dim)


# Each takes the op's arguments, and gives its operand, its axis and the positions along that.
_POSITIONS: dict[str, Callable[..., tuple[Tensor, int, Tensor]]] = {
    "sort": _sort,
    "argsort": _sort,
    "topk": _topk,
    "kthvalue": _kthvalue,
    "median": _median,
    "nanmedian": _nanmedian,
    "mode": _mode,
}


class Settling(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_dynamo_compiling():  # `torch.cond` has Dynamo trace its branches
            return result
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _UNFILLED and not result.is_quantized:
            return result.zero_()
        gives_positions = name == "argsort" or isinstance(result, tuple)
        if name not in _POSITIONS or not gives_positions:
            return result
        values, positions = (None, result) if name == "argsort" else result
        if not positions.numel():
            return result
        named = {
            _SYNONYMS.get(key, key): value
            for key, value in (kwargs or {}).items()
            if key not in ("stable", "out")
        }
        x, dim, settled = _POSITIONS[name](*args, **named)
        positions.copy_(settled.reshape(positions.shape))
        if values is not None:
            values.copy_(_picked(x, dim, settled).reshape(values.shape))
        return result


def _picked(x: Tensor, dim: int, positions: Tensor) -> Tensor:
    if not x.is_quantized:
        return torch.atleast_1d(x).gather(dim, positions)
    codes = _picked(x.int_repr(), dim, positions)
    return torch_private.native_from_codes(codes, x.q_scale(), x.q_zero_point())
