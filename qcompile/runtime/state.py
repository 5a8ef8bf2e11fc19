"""Buffers that get their size at the first call, as a per-channel observer's do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np


def sized(state: Sequence[Any], unsized: Mapping[int, Any]) -> tuple[Any, ...]:
    """The state as the next call will find it."""
    return tuple(
        x if x.shape == unsized.get(at, x).shape else unsized[at] for at, x in enumerate(state)
    )


@contextmanager
def growing(state: Sequence[Any], unsized: Mapping[int, Any]) -> Iterator[None]:
    """Resizes those buffers, and undoes that if the block fails."""
    pairs = [(state[at], value) for at, value in unsized.items() if state[at].shape != value.shape]
    before = [(tensor, tensor.clone()) for tensor, _ in pairs]
    _assign(pairs)
    try:
        yield
    except BaseException:
        _assign(before)
        raise


def _assign(pairs: list[tuple[Any, Any]]) -> None:
    for tensor, value in pairs:
        tensor.resize_(value.shape).copy_(value)


def moved_to(tensor: Any, device: Any) -> Any:
    """A loaded model's own arrays go to the GPU for good; the source's buffers stay put."""
    if not isinstance(tensor, np.ndarray):
        return tensor
    from qcompile.runtime.calls.torch_tensors import as_tensor

    return as_tensor(tensor).to(device)
