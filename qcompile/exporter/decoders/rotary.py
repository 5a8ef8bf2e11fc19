"""Rotary embeddings whose frequencies depend on the length of the text.

Their code branches on positions and rewrites its own buffers. So a copy is run ahead, on every
position, and the step reads its answers from a table.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.decoders.layers import with_attribute
from qcompile.torch_private import pytree

IsLong = Callable[[torch.Tensor, int], torch.Tensor]  # takes the positions and the switch


def embeddings_of(model: Any) -> Any:
    """Those of the tokens that it generates."""
    return (
        model.get_decoder() if model.config.is_encoder_decoder else model
    ).get_input_embeddings()


def _ends_past(positions: torch.Tensor, switch: int) -> torch.Tensor:
    return positions.max() >= switch


@contextmanager
def tabulated(model: Any, length: int, is_long: IsLong = _ends_past) -> Iterator[int | None]:
    """Gives the switch, if any: the length past which every token takes the long factors."""
    dtype, switches = embeddings_of(model).weight.dtype, set[int]()
    with ExitStack() as changes:
        for module in model.modules():
            kinds = getattr(module, "rope_type", "")
            kinds = kinds if isinstance(kinds, dict) else {None: kinds}
            tables = {}
            for layers, kind in kinds.items():
                if kind in ("dynamic", "longrope") and hasattr(module, "original_max_seq_len"):
                    switch = _switch(module, layers, kind, length)
                    tables[layers] = switch, _table(module, layers, dtype, switch, length)
                    switches.update(filter(None, [switch]))
            if tables:
                forward = partial(_look_up, module.forward, tables, is_long)
                changes.enter_context(with_attribute(module, "forward", forward))
        if len(switches) > 1:
            raise UnsupportedError(
                "the model's layers change their rotary factors at several lengths"
            )
        yield min(switches, default=None)


def _switch(module: Any, layers: str | None, kind: str, length: int) -> int:
    """0 if `length` tokens never reach it."""
    if kind == "dynamic":
        if length > module.original_max_seq_len:
            raise InputError(
                f"max_length can be at most {module.original_max_seq_len:,} for this model; past "
                "that, its rotary frequencies change at every token"
            )
        return 0
    parameters = module.config.rope_parameters
    switch: int = (parameters[layers] if layers else parameters)["original_max_position_embeddings"]
    return switch if switch < length else 0


def _table(module: Any, layers: str | None, dtype: torch.dtype, switch: int, length: int) -> Any:
    """The positions before the switch with the short factors, and then all positions."""
    own, like = copy.deepcopy(module).cpu(), torch.empty(0, dtype=dtype)
    # A first call of one position undoes any growth from the model's earlier calls.
    _, *parts = (
        own(like, torch.arange(count)[None], *filter(None, [layers]))
        for count in filter(None, (1, switch, length))
    )
    return pytree.tree_map(lambda *rows: torch.cat(rows, 1)[0], *parts)


def _look_up(
    forward: Any,
    tables: dict[str | None, tuple[int, Any]],
    is_long: IsLong,
    x: torch.Tensor,
    position_ids: torch.Tensor,
    layer_type: str | None = None,
) -> Any:
    if layer_type not in tables:
        return forward(x, position_ids, layer_type)
    switch, table = tables[layer_type]
    rows = position_ids + is_long(position_ids, switch) * switch if switch else position_ids
    return pytree.tree_map(lambda part: part.to(x.device)[rows].to(x.dtype), table)
