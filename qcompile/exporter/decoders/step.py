"""One step of a language model: new tokens and a cache in, and the last tokens' logits out."""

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


def last_logits(
    model: Any, tokens: torch.Tensor, past: int, rows: int, append: Append
) -> torch.Tensor:
    """The passes leave out the work that only the other rows need."""
    known = inspect.signature(model.forward).parameters
    options = {"cache" if "cache" in known else "past_key_values": _Cache(past, append)}
    logits = model(tokens[None], use_cache=True, return_dict=True, **options).logits[0]
    return logits.narrow(0, tokens.shape[0] - rows, rows).float()


class EagerStep(torch.nn.Module):
    """The same calls as a decoder's compiled step, for validation to compare it with."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.lm = model

    def forward(self, tokens: torch.Tensor, past: int, *rest: Any) -> torch.Tensor:
        """A step from before `all_logits` takes no number of rows, and gives a vector."""
        rows = None if isinstance(rest[0], torch.Tensor) else rest[0]
        buffers, end = iter(rest[rows is not None :]), past + len(tokens)

        def append(_: int, new: torch.Tensor) -> torch.Tensor:
            buffer = next(buffers)
            buffer[:, :, past:end] = new
            return buffer[:, :, :end].to(new.dtype)

        logits = last_logits(self.lm, tokens, past, rows or 1, append)
        return logits[0] if rows is None else logits
