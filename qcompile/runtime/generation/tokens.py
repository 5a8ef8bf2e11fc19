"""Token ids, from any of the forms that tokenizers give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.runtime.memory import Array


def ids_and_mask(given: Any) -> tuple[Any, Any]:
    """Of transformers' `BatchEncoding`, of tokenizers' `Encoding`, or of plain ids."""
    if not isinstance(given, Mapping):
        return getattr(given, "ids", given), getattr(given, "attention_mask", None)
    if "input_ids" not in given:
        raise InputError(f"tokens in a mapping must be its 'input_ids', but it has {list(given)}")
    return given["input_ids"], given.get("attention_mask")


def checked_tokens(given: Any, vocabulary: int, mask: Any = None) -> list[int]:
    """Without the padding that a mask marks."""
    ids, own_mask = ids_and_mask(given)
    tokens = _row(ids, "tokens", "iu")
    if (mask := own_mask if mask is None else mask) is not None:
        if len(kept := _row(mask, "attention_mask", "iubf")) != len(tokens):
            raise InputError(f"attention_mask has {len(kept)} elements, for {len(tokens)} tokens")
        if not (tokens := tokens[kept != 0]).size:
            raise InputError("attention_mask hides every token")
    listed: list[int] = tokens.tolist()
    for token in min(listed), max(listed):
        if not 0 <= token < vocabulary:
            raise IndexError(f"token {token} is out of range for a vocabulary of {vocabulary}")
    return listed


def _row(given: Any, name: str, kinds: str) -> Array:
    if isinstance(given, str):
        raise InputError(f"{name} must be integers, not text; pass it through the tokenizer")
    try:
        array = np.asarray(given.tolist() if hasattr(given, "is_cuda") else given)
    except (ValueError, TypeError):
        raise InputError(f"{name} must be one sequence of integers") from None
    row = array[0] if array.ndim == 2 and len(array) == 1 else array
    if row.ndim != 1 or not row.size or row.dtype.kind not in kinds:
        raise InputError(
            f"{name} must be one sequence of one or more integers, not "
            f"{array.dtype.name}{list(array.shape)}"
        )
    return row
