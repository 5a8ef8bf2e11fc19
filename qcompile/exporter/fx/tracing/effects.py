"""What a model changes in Python while it runs: attributes, containers and variables.

Tracing runs the model once, so a change that later calls would see must be reproduced or refused.
"""

from __future__ import annotations

from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.tracing.bindings import Bindings, Change, reached_from
from qcompile.exporter.fx.tracing.holders import is_a
from qcompile.exporter.fx.tracing.mode import Tracing
from qcompile.report import printable
from qcompile.torch_private import pytree, untraced


def refusal(name: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        printable(f"the model changes {name!r} as it runs, {why}. ")
        + "Keep state in a buffer of fixed shape, and return other values as results."
    )


def _is_real_native(value: Any) -> bool:
    with untraced():
        return is_a(value, torch.Tensor) and value.is_quantized


def reproduce(bindings: Bindings, tracing: Tracing, result: Any) -> tuple[Any, list[Change]]:
    """Turns each assignment of new state into a write to the old tensor, and gives the result.

    Also gives the changes that depend on no input, which may be mere caches.
    """
    writes, caches = [], []
    for change in bindings.changes():
        old, new = change.old, change.new
        are_tensors = is_a(old, torch.Tensor) and is_a(new, torch.Tensor)
        is_read = id(old) in tracing.read
        if not is_read and not any(map(tracing.depends_on_inputs, reached_from([new]))):
            caches += [] if are_tensors else [change]
        elif not are_tensors:
            raise refusal(change.name, "and a compiled model cannot keep a new value there")
        elif (old.shape, old.dtype) != (new.shape, new.dtype):
            raise refusal(change.name, "to a tensor of another type")
        elif bindings.places[id(old)] > 1:
            raise refusal(change.name, "and its old tensor is in use elsewhere")
        else:
            writes.append((old, new.clone()))
    # The result may be one of the old tensors, which eager leaves as they were. And only an op
    # gives a real native tensor its stand-in.
    if writes or pytree.tree_any(_is_real_native, result):
        result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
    for old, new in writes:
        old.copy_(new)
    return result, caches
