"""From a transformers model to the graph of one step, which writes its cache in place."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.export import Dim

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.decoders.layers import Layers
from qcompile.exporter.decoders.placeholders import Cached
from qcompile.exporter.decoders.rotary import tabulated
from qcompile.exporter.decoders.step import last_logits
from qcompile.exporter.fx import capture as fx
from qcompile.exporter.fx import markers
from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, State, at_most
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import TensorType, replaced
from qcompile.runtime.generation.settings import MODEL_DEFAULTS
from qcompile.signature import Decoding, Structure, TensorSpec

_USUAL_LENGTH, _LONGEST = 2048, 1 << 24
# A prompt runs in pieces, which bounds its scratch memory. Kernels are tuned for a shorter one.
_PIECE, _TYPICAL_TOKENS = 256, 96


class _TracedStep(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, layers: Layers, cache_dtype: str | None) -> None:
        super().__init__()
        self.lm, self._layers = model, layers
        self._cache_dtype = cache_dtype and getattr(torch, cache_dtype)

    def forward(self, tokens: torch.Tensor, past: int, rows: int) -> torch.Tensor:
        def append(role: int, new: torch.Tensor) -> torch.Tensor:
            return markers.cached(new.to(self._cache_dtype or new.dtype), past, role).to(new.dtype)

        self._layers.begin()
        return last_logits(self.lm, tokens, past, rows, append)


def capture(model: Any, max_length: int | None, cache_dtype: str | None = None) -> Captured:
    config = getattr(model, "config", None)
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or getattr(config, "is_encoder_decoder", True):
        raise InputError(
            "compile_decoder takes a causal language model from transformers, not a "
            + type(model).__name__
        )
    length, layers = _checked_length(model, max_length), Layers(model)
    with tabulated(model, length) as switch:
        captured = _traced(_TracedStep(model, layers, cache_dtype), layers, length)
    _require_every_size(captured.graph, length)
    tokens = model.get_input_embeddings().weight.shape[0]
    decoding = Decoding(length, tokens, _PIECE, switch, _defaults(model), takes_rows=True)
    return _with_cache(captured, decoding)


def _defaults(model: Any) -> tuple[tuple[str, Any], ...]:
    config = getattr(model, "generation_config", None) or model.config
    found = ((name, getattr(config, name, None)) for name in MODEL_DEFAULTS)
    return tuple(
        (name, tuple(x) if isinstance(x, list) else x) for name, x in found if x is not None
    )


def _require_every_size(graph: Graph, length: int) -> None:
    """A step has no other trace to fall back on, so what it cannot take is refused now."""
    calls = (1, 0, 1), (1, 1, 1), (2, 0, 1), (2, 0, 2), (1, length - 1, 1), (length, 0, length)
    for count, past, rows in calls:
        sizes = Substitution(dict(zip(graph.hints, (count, past, rows), strict=False)))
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
    count = max(min(_TYPICAL_TOKENS, length // 2), 4)
    examples = torch.zeros(count, dtype=torch.int64), max(count // 2, 3), 2
    shapes = {0: Dim.DYNAMIC}, Dim.DYNAMIC, Dim.DYNAMIC
    if layers.can_repeat:
        # Whatever fails here is either a layer that cannot be repeated, or fails again below.
        with suppress(UnsupportedError), layers.traced_once():
            captured = fx.capture(step, examples, shapes, weights=layers)
            if not any(node.op.regions for node in captured.graph.nodes):
                return replace(captured, graph=layers.repeated(captured.graph))
    return fx.capture(step, examples, shapes)


def _with_cache(captured: Captured, decoding: Decoding) -> Captured:
    graph, signature = captured.graph, captured.signature
    if signature.state:
        raise UnsupportedError("a decoder can change no state but its cache of keys and values")

    found = [x for x in graph.nodes if isinstance(x.op, Cached)]
    if not found:
        raise UnsupportedError("the model keeps no cache of keys and values")
    roles = ([x for x in found if getattr(x.op, "role", None) == role] for role in (0, 1))
    uses = [node for pair in zip(*roles, strict=True) for node in pair]
    inputs = {
        node: ops.Input(at, TensorType(node.dtype, replaced(node.shape, 2, decoding.max_length)))()
        for at, node in enumerate(uses, len(graph.inputs))
    }
    names = [f"{role}_{layer}" for layer in range(len(uses) // 2) for role in ("keys", "values")]
    written = dict(inputs)

    def visit(old: Node, node: Node) -> Node:
        if not isinstance(node.op, Cached):
            return node
        (new,) = node.inputs
        places = [build.iota(size, axis, 4) for axis, size in enumerate(new.shape)]
        places[2] = build.math("add", places[2], node.op.past)
        written[old] = ops.Write(accumulate=False)(inputs[old], new, *places)
        return build.take_slice(written[old], 2, 0, node.shape[2])

    graph, end = graph.map_nodes(visit), uses[0].shape[2]
    bounds = at_most(end, decoding.max_length), at_most(uses[0].inputs[0].shape[2], end)
    specs = [
        TensorSpec(
            name, x.dtype.name, tuple(n for n in x.shape if isinstance(n, int)), (0, 1, 2, 3)
        )
        for name, x in zip(names, inputs.values(), strict=True)
    ]
    return replace(
        captured,
        graph=replace(
            graph,
            inputs=(*graph.inputs, *inputs.values()),
            outputs=(*graph.outputs, *written.values()),
            conditions=(*graph.conditions, *bounds),
            updates=tuple((1 + at, len(graph.inputs) + at) for at in range(len(inputs))),
            state=tuple(State(len(graph.inputs) + at, 2) for at in range(len(inputs))),
        ),
        signature=replace(
            signature,
            names=(*signature.names, *names),
            arguments=(*signature.arguments, *[Structure()] * len(inputs)),
            inputs=(*signature.inputs, *specs),
            updates=tuple(enumerate(specs, len(signature.inputs))),
            decoding=decoding,
        ),
    )
