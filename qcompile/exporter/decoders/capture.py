"""From a transformers model to the graph of one step, which has no cache yet."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.decoders.layers import Layers
from qcompile.exporter.decoders.rotary import tabulated
from qcompile.exporter.decoders.step import logits_of
from qcompile.exporter.fx import capture as fx
from qcompile.exporter.fx import markers
from qcompile.ir import ops
from qcompile.ir.graph import Graph
from qcompile.ir.polynomial import Substitution
from qcompile.runtime.generation.settings import MODEL_DEFAULTS
from qcompile.signature import Decoding

_USUAL_LENGTH, _LONGEST = 2048, 1 << 24
# A prompt runs in pieces, which bounds its scratch memory. Kernels are tuned for a shorter one.
_PIECE, _TYPICAL_TOKENS = 256, 96


class _TracedStep(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, layers: Layers, cache_dtype: str | None) -> None:
        super().__init__()
        self.lm, self._layers = model, layers
        self._cache_dtype = cache_dtype and getattr(torch, cache_dtype)

    def forward(self, tokens: torch.Tensor, past: int) -> torch.Tensor:
        def append(role: int, new: torch.Tensor) -> torch.Tensor:
            return markers.cached(new.to(self._cache_dtype or new.dtype), past, role).to(new.dtype)

        self._layers.begin()
        return logits_of(self.lm, tokens, past, append)


def capture(model: Any, max_length: int | None, cache_dtype: str | None = None) -> Captured:
    """Its keys and values are `History` nodes, of `cache_dtype` if that names a float."""
    config = getattr(model, "config", None)
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or getattr(config, "is_encoder_decoder", True):
        raise InputError(
            "compile_decoder takes a causal language model from transformers, not a "
            + type(model).__name__
        )
    length, layers = _checked_length(model, max_length), Layers(model)
    with tabulated(model, length, markers.is_long) as switch:
        captured = _traced(_TracedStep(model, layers, cache_dtype), layers, length)
    _require_every_size(captured.graph, length)
    if captured.signature.state:
        raise UnsupportedError("a decoder can change no state but its cache of keys and values")
    if not any(isinstance(x.op, ops.History) for x in captured.graph.nodes):
        raise UnsupportedError("the model keeps no cache of keys and values")
    tokens = model.get_input_embeddings().weight.shape[0]
    decoding = Decoding(length, tokens, _PIECE, switch, _defaults(model))
    return replace(captured, signature=replace(captured.signature, decoding=decoding))


def _defaults(model: Any) -> tuple[tuple[str, Any], ...]:
    config = getattr(model, "generation_config", None) or model.config
    found = ((name, getattr(config, name, None)) for name in MODEL_DEFAULTS)
    return tuple(
        (name, tuple(x) if isinstance(x, list) else x) for name, x in found if x is not None
    )


def _require_every_size(graph: Graph, length: int) -> None:
    """A step has no other trace to fall back on, so what it cannot take is refused now."""
    for count, past in (1, 0), (1, 1), (2, 0), (1, length - 1), (length, 0):
        sizes = Substitution(dict(zip(graph.hints, (count, past), strict=False)))
        for condition in graph.conditions if count + past <= length else ():
            if isinstance(margin := sizes(condition.margin), int) and margin < 0:
                raise UnsupportedError(
                    f"the model cannot take {count:,} tokens after {past:,}, which max_length "
                    f"allows: it needs {condition.text}"
                )


def _checked_length(model: Any, given: int | None) -> int:
    stated = (getattr(model.config, x, None) for x in ("max_position_embeddings", "max_seq_len"))
    most = next(filter(None, stated), _LONGEST)
    if given is None:
        return min(most, _USUAL_LENGTH)
    tables = [x for x in model.modules() if isinstance(x, torch.nn.Embedding)]
    most = most if len(tables) > 1 else _LONGEST  # only learned positions end
    if type(given) is not int or not 0 < given <= most:
        raise InputError(f"max_length must be from 1 to {most:,} for this model, not {given!r}")
    return given


def _traced(step: _TracedStep, layers: Layers, length: int) -> Captured:
    count = max(min(_TYPICAL_TOKENS, length // 2), 2)
    examples = torch.zeros(count, dtype=torch.int64), max(count // 2, 3)
    shapes = {0: Dim.DYNAMIC}, Dim.DYNAMIC
    if layers.can_repeat:
        # Whatever fails here is either a layer that cannot be repeated, or fails again below.
        with suppress(UnsupportedError), layers.traced_once():
            captured = fx.capture(step, examples, shapes, weights=layers)
            graph = captured.graph
            # A copy of a layer would go by the sizes that the first one's data gave.
            if not graph.measured_sizes and not any(node.op.regions for node in graph.nodes):
                return replace(captured, graph=layers.repeated(graph))
    return fx.capture(step, examples, shapes)
