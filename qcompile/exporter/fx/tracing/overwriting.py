"""Undoes the writes to a model's own tensors that really happen while it is traced.

Fake tensor mode really runs arithmetic between real tensors and numbers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from qcompile.torch_private import is_fake, pytree, untraced

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class Overwritten:
    def __init__(self) -> None:
        # Each tensor, with a copy and whether it required gradients.
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor, bool]] = {}

    def note(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before a call of the function of this name."""
        in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        writes_first = in_place or name == "__set__" or kwargs.get("inplace")
        if not writes_first and "out" not in kwargs:
            return
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(map(is_fake, tensors)):
            return
        with untraced():
            for x in pytree.tree_leaves(args[:1] if writes_first else kwargs["out"]):
                is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
                if is_dense and id(x) not in self._saved:
                    self._saved[id(x)] = x, x.detach().clone(), x.requires_grad

    def undo(self) -> None:
        for tensor, before, required in reversed(self._saved.values()):
            if not torch.equal(_bytes_of(tensor), _bytes_of(before)):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(before)
            if tensor.requires_grad != required:
                tensor.requires_grad_(required)
