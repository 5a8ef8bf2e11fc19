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
from qcompile.exporter.decoders.lengths import (
    PIECE,
    TYPICAL_TOKENS,
    chosen_length,
    require_every_size,
)
from qcompile.exporter.decoders.recurrent import as_scans
from qcompile.exporter.decoders.rotary import embeddings_of, tabulated
from qcompile.exporter.decoders.sources import Source, source_of
from qcompile.exporter.decoders.step import TracedCache, logits_of
from qcompile.exporter.fx import capture as fx
from qcompile.exporter.fx import markers
from qcompile.ir import ops
from qcompile.runtime.generation.settings import MODEL_DEFAULTS
from qcompile.signature import Decoding

_LENGTH_NAMES = "max_target_positions", "max_position_embeddings", "max_seq_len"


class _TracedStep(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, layers: Layers, cache_dtype: str | None) -> None:
        super().__init__()
        self.lm, self._layers = model, layers
        self._cache_dtype = cache_dtype and getattr(torch, cache_dtype)

    def forward(self, tokens: torch.Tensor, past: int, *source: torch.Tensor) -> torch.Tensor:
        def append(role: int, new: torch.Tensor) -> torch.Tensor:
            return markers.cached(new.to(self._cache_dtype or new.dtype), past, role).to(new.dtype)

        def keep(_: int, whole: torch.Tensor) -> torch.Tensor:
            return markers.source_cached(whole.to(self._cache_dtype or whole.dtype)).to(whole.dtype)

        self._layers.begin()
        encoded = (source[0], keep) if source else None
        return logits_of(self.lm, tokens, TracedCache(past, append), encoded)


def capture(model: Any, max_length: int | None, cache_dtype: str | None = None) -> Captured:
    """Its keys and values are `History` nodes, of `cache_dtype` if that names a float."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise InputError(
            "compile_decoder takes a model from transformers that can generate, not a "
            + type(model).__name__
        )
    length, layers = _checked_length(model, max_length), Layers(model)
    source = source_of(model) if model.config.is_encoder_decoder else None
    with tabulated(model, length, markers.is_long) as switch, as_scans(model):
        captured = _traced(_TracedStep(model, layers, cache_dtype), layers, length, source)
    require_every_size(captured.graph, length)
    if captured.signature.state:
        raise UnsupportedError("a decoder can change no state but its cache")
    nodes = captured.graph.nodes
    if not any(isinstance(x.op, ops.History | ops.Recent | ops.Scan) for x in nodes):
        raise UnsupportedError("the model keeps no cache of a kind that is supported")
    if source and not any(isinstance(x.op, ops.FromSource) for x in nodes):
        raise UnsupportedError("the model caches no keys and values of its source")
    tokens = embeddings_of(model).weight.shape[0]
    decoding = Decoding(length, tokens, PIECE, switch, _defaults(model))
    decoding = replace(decoding, source_length=source.most if source else 0)
    return replace(captured, signature=replace(captured.signature, decoding=decoding))


def _defaults(model: Any) -> tuple[tuple[str, Any], ...]:
    config = getattr(model, "generation_config", None) or model.config
    found = ((name, getattr(config, name, None)) for name in MODEL_DEFAULTS)
    return tuple(
        (name, tuple(x) if isinstance(x, list) else x) for name, x in found if x is not None
    )


def _checked_length(model: Any, given: int | None) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = next(filter(None, (getattr(config, x, None) for x in _LENGTH_NAMES)), None)
    tables = [x for x in model.modules() if isinstance(x, torch.nn.Embedding)]
    return chosen_length(given, stated, is_limit=len(tables) > 1 or model.config.is_encoder_decoder)


def _traced(step: _TracedStep, layers: Layers, length: int, source: Source | None) -> Captured:
    count = max(min(TYPICAL_TOKENS, length // 2), 2)
    examples = torch.zeros(count, dtype=torch.int64), max(count // 2, 3)
    shapes = {0: Dim.DYNAMIC}, Dim.DYNAMIC
    if source:  # its layers may hand each other more than the hidden state, so each is traced
        return fx.capture(step, (*examples, source.example), (*shapes, source.dynamic_shape))
    if layers.can_repeat:
        # Whatever fails here is either a layer that cannot be repeated, or fails again below.
        with suppress(UnsupportedError), layers.traced_once():
            captured = fx.capture(step, examples, shapes, weights=layers)
            graph = captured.graph
            # A copy of a layer would go by the sizes that the first one's data gave.
            if not graph.measured_sizes and not any(node.op.regions for node in graph.nodes):
                return replace(captured, graph=layers.repeated(graph))
    return fx.capture(step, examples, shapes)
