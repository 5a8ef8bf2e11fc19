"""Marks each of the model's own calls in the graph, so that validation can repeat it in eager."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from qcompile.exporter.fx import markers
from qcompile.exporter.fx.tensors import memory_order
from qcompile.torch_private import is_fake, is_wrapper_subclass, pytree

# These give no tensor, or hold traced graphs.
_NOT_REPEATED = {
    *("shape", "size", "dim", "ndim", "dtype", "device", "numel", "stride"),
    *("cond", "while_loop", "scan", "map_impl"),
}


@dataclass(frozen=True)
class Operand:
    """Stands for the call's next marked tensor, which has this order in memory."""

    order: tuple[int, ...]


@dataclass(frozen=True)
class EagerCall:
    name: str
    function: Callable[..., Any]
    arguments: Any  # the positional and the named ones


def _is_marked(x: Any) -> bool:
    """Native and subclass weights go to eager as they are."""
    return isinstance(x, torch.Tensor) and (
        is_fake(x) or not (x.is_quantized or is_wrapper_subclass(x))
    )


class Recording:
    def __init__(self) -> None:
        self.calls: list[EagerCall] = []

    def call(
        self, name: str, function: Callable[..., Any], given: Any, run: Callable[[], Any]
    ) -> Any:
        leaves = pytree.tree_leaves(given)
        operands = list(filter(_is_marked, leaves))
        is_symbolic = any(
            isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in leaves
        )
        if is_symbolic or name in _NOT_REPEATED or get_proxy_mode() is None:
            return run()
        number = len(self.calls)
        arguments = pytree.tree_map(
            lambda x: Operand(memory_order(x)) if _is_marked(x) else x, given
        )
        self.calls.append(EagerCall(name, function, arguments))
        markers.record(operands, number)
        result = run()
        if made := list(
            filter(is_fake, pytree.tree_leaves(given[0][0] if name == "__setitem__" else result))
        ):
            markers.record(made, number)
        return result
