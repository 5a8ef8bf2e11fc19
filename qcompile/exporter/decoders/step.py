"""One step of a language model: new tokens and a cache in, and their logits out."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

# Takes 0 for keys or 1 for values, and the new ones. Gives all of them so far.
Append = Callable[[int, torch.Tensor], torch.Tensor]


class _Cache:
    """What transformers asks of a cache. It keeps every token, so the masks apply any window."""

    is_compileable = False

    def __init__(self, past: int, append: Append) -> None:
        self._past, self._append = past, append

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._past

    get_query_offset = get_seq_length

    def get_mask_sizes(self, queries: Any, *_: Any, **__: Any) -> tuple[int, int]:
        return self._past + (len(queries) if isinstance(queries, torch.Tensor) else queries), 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self._append(0, keys), self._append(1, values)


def logits_of(model: Any, tokens: torch.Tensor, past: int, append: Append) -> torch.Tensor:
    """A row for each token. The passes leave out the work for those that nothing reads."""
    known = inspect.signature(model.forward).parameters
    options = {"cache" if "cache" in known else "past_key_values": _Cache(past, append)}
    return model(tokens[None], use_cache=True, return_dict=True, **options).logits[0].float()
