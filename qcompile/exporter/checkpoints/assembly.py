"""Puts a checkpoint's tensors into transformers' own model, which gives them their places."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from transformers.utils import logging

from qcompile.errors import InputError
from qcompile.exporter.checkpoints.weights.building import plain
from qcompile.exporter.checkpoints.weights.rounding import InBlocks
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir.formats import Floats

_FEWEST_NARROW_FLOATS = 1 << 14


class Loaded(NamedTuple):
    model: Any
    tokenizer: Callable[[], Any]  # gives None if the checkpoint has none


def outline(kind: Any, config: Any) -> Any:
    """The model without memory for its tensors."""
    with torch.device("meta"), _quietly():
        return kind(copy.deepcopy(config))


@contextmanager
def _quietly() -> Iterator[None]:
    """What transformers would report becomes an error here."""
    with ExitStack() as restoring:
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restoring.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(_hidden))
        yield


def _hidden(bar: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    return bar(*args, **options | {"disable": True})


def with_activations(x: torch.Tensor, activations: str | None) -> torch.Tensor:
    """Weights that are floats take float data: rounding it would gain nothing."""
    if not isinstance(x, PackedWeight) or activations is None:
        return x
    rounds = activations == "int8" and not isinstance(x.recipe.coding.form.codes, Floats)
    return x.rounding(InBlocks() if rounds else None)


def _kept_narrow(name: str, x: torch.Tensor) -> torch.Tensor:
    """The model computes in float32, but large matrices of 16-bit floats keep their size."""
    is_matrix = x.dim() == 2 or (x.dim() == 3 and "experts" in name)
    is_narrow = type(x) is torch.Tensor and x.dtype in (torch.float16, torch.bfloat16)
    return plain(x) if is_matrix and is_narrow and x.numel() >= _FEWEST_NARROW_FLOATS else x


def filled(empty: Any, tensors: dict[str, torch.Tensor], activations: str | None) -> Any:
    wanted, given = (
        sum(x.numel() for x in each) for each in (empty.parameters(), tensors.values())
    )
    if wanted > 2 * given:  # transformers would first make up all that is missing
        raise InputError(f"its config calls for {wanted:,} weights, but it has {given:,}")
    ready = {key: with_activations(_kept_narrow(key, x), activations) for key, x in tensors.items()}
    with _quietly():
        model, found = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=ready,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    for name, have, want in sorted(found["mismatched_keys"]):
        raise InputError(
            f"its tensor {name!r} is {list(have)}, but its config calls for {list(want)}"
        )
    for name in sorted(found["missing_keys"]):
        raise InputError(f"it lacks the tensor {name!r}")
    leaves = {name for name, x in model.named_modules() if not any(x.children())}
    for name in sorted(found["unexpected_keys"]):
        # Checkpoints carry other heads, and writers add biases of zero. Those change nothing.
        is_idle = name.endswith(".bias") and name in tensors and not tensors[name].any()
        if name.rpartition(".")[0] in leaves and not is_idle:
            raise InputError(f"its tensor {name!r} has no place in a {type(model).__name__}")
    return model.eval().requires_grad_(False)
