"""Example inputs, in the forms that tracing takes.

A tokenizer's output is a `UserDict`, which PyTorch takes for one opaque value. It is traced as a
dict, and the model is given its own kind again.
"""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qcompile.errors import InputError
from qcompile.torch_private import pytree

MOST_NESTING = 32


def check_nesting(value: Any, depth: int = 0) -> None:
    if depth > MOST_NESTING:
        raise InputError(f"inputs may be nested at most {MOST_NESTING} deep")
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            check_nesting(item, depth + 1)


def as_tensors(inputs: Sequence[Any]) -> tuple[Any, ...]:
    plain = with_plain_dicts(tuple(inputs))
    tensors = pytree.tree_map_only(np.ndarray, lambda x: torch.from_numpy(np.array(x)), plain)
    return with_dicts_like(tuple(inputs), tensors)


def with_plain_dicts(value: Any) -> Any:
    return pytree.tree_map_only(UserDict, lambda x: with_plain_dicts(dict(x)), value)


def with_dicts_like(original: Any, plain: Any) -> Any:
    """Undoes `with_plain_dicts`, for a value that has other leaves by now."""

    def restored(old: Any, new: Any) -> Any:
        if not isinstance(old, UserDict):
            return new
        result = copy.copy(old)
        result.data = with_dicts_like(dict(old), new)
        return result

    return pytree.tree_map(restored, original, plain)


def advice_on(examples: Sequence[Any]) -> str:
    """For a model that failed on its inputs: the usual slips with a tokenizer's output."""
    plain = with_plain_dicts(tuple(examples))
    has_lists = any(isinstance(x, list | dict) for x in plain)
    if has_lists and all(type(x) is int for x in pytree.tree_leaves(plain)):
        return '. The examples hold lists of integers; a tokenizer needs return_tensors="pt".'
    if len(examples) == 1 and isinstance(examples[0], Mapping):
        return (
            ". For inputs that go by keyword, give the mapping itself, not a tuple that holds it."
        )
    return ""
