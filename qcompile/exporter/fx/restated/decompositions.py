"""PyTorch's definitions of ops by other ops, with ours added."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from qcompile import torch_private
from qcompile.exporter.fx.restated.kernel_only import RESTATED
from qcompile.exporter.fx.restated.per_token import PER_TOKEN


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:

    pointwise = {
        op: f
        for op, f in torch_private.decomposition_table.items()
        if torch.Tag.pointwise in getattr(op, "tags", ())
    }
    table = {**RESTATED, **pointwise, **torch_private.core_decompositions()}
    spaced = (
        getattr(torch.ops.aten.linspace, name) for name in torch.ops.aten.linspace.overloads()
    )
    for name, definition in PER_TOKEN.items():
        if op := getattr(torch.ops.quantized_decomposed, name, None):
            table[op.default] = definition
    isin = torch.ops.aten.isin.Tensor_Tensor
    table[isin] = partial(_isin, table[isin])
    return table | {op: partial(_linspace, table[op]) for op in spaced if op in table}


def _linspace(general: Callable[..., Any], start: Any, end: Any, steps: int, **options: Any) -> Any:
    """For integers, the kernel truncates both ends first, and PyTorch's definition does not."""
    dtype = options.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return general(start, end, steps, **options)
    start, end = (
        (x if isinstance(x, torch.Tensor) else torch.full((), int(x))).long().to(dtype).double()
        for x in (start, end)
    )
    at, step = torch.arange(steps, dtype=torch.float64), (end - start) / max(steps - 1, 1)
    is_early = at < max(steps // 2, 1)
    return torch.where(is_early, start + step * at, end - step * (steps - 1 - at)).to(dtype)


def _isin(
    general: Callable[..., Any], x: torch.Tensor, members: torch.Tensor, **options: Any
) -> Any:
    """PyTorch's definition chooses its method by the sizes, and so cannot take symbolic ones."""
    if all(isinstance(each.numel(), int) for each in (x, members)):
        return general(x, members, **options)
    dtype = torch.result_type(x, members)
    x, members = x.to(dtype), members.to(dtype).flatten()
    # A NaN would mislead the search, so it stands as infinity, with the true ones counted apart.
    keys = torch.where(members.isnan(), torch.inf, members) if dtype.is_floating_point else members
    rows = keys.sort().values
    found = torch.searchsorted(rows, x, right=True) > torch.searchsorted(rows, x)
    if dtype.is_floating_point:
        found = torch.where(x == torch.inf, (members == torch.inf).any(), found)
    return ~found if options.get("invert") else found


def op_name(target: Any) -> str:
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", target))
