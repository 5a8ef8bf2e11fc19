"""Validates a decoder: on a prompt, and on its last token as a step of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from qcompile.errors import InputError
from qcompile.exporter.decoders.rotary import tabulated
from qcompile.exporter.decoders.step import Cache, logits_of
from qcompile.passes.sequences.paging import turning_matrix
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.generation.caches import require_room
from qcompile.runtime.generation.sources import SourceCache
from qcompile.runtime.generation.tokens import checked_tokens
from qcompile.validation.verdict import Validation


class _Eager(torch.nn.Module):
    """The model on a whole text, with its keys and values rounded as the cache rounds them."""

    def __init__(self, model: torch.nn.Module, cache_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.lm, self._cache_dtype = model, cache_dtype

    def _stored(self, role: int, new: torch.Tensor) -> torch.Tensor:
        if self._cache_dtype != torch.int8:
            return new.to(self._cache_dtype or new.dtype).to(new.dtype)
        turn = torch.tensor(turning_matrix(new.shape[-1]).tolist())

        def turned(x: torch.Tensor) -> torch.Tensor:
            return x if role else (x.unflatten(-1, (-1, len(turn))) @ turn).flatten(-2)

        real = turned(new.float())
        reach = real.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny * 128)
        codes = torch.ops.quantized_decomposed.quantize_per_tensor(
            real / reach * 127, 1.0, 0, -127, 127, torch.int8
        )
        return turned(codes.float() * (reach / 127)).to(new.dtype)

    def forward(self, tokens: torch.Tensor, *source: torch.Tensor) -> dict[str, torch.Tensor]:
        encoded = (source[0], self._stored) if source else None
        last = logits_of(self.lm, tokens, Cache(0, self._stored), encoded)[-1]
        return {"after the prompt": last, "after the next token": last.clone()}


class _Compiled:
    """Its sequences are its own, so the decoder's text stays as it was."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.target, self.report = decoder, decoder.target, decoder.report

    def __call__(self, tokens: torch.Tensor, *source: torch.Tensor) -> dict[str, torch.Tensor]:
        sequence = self._decoder.sequence(
            {str(self._decoder.source_name): source[0]} if source else None
        )
        whole = sequence(tokens)
        if self._decoder.decoding.recurrent and len(tokens) > 1:  # it would compute them all again
            sequence = self._decoder.sequence()
            sequence(tokens[:-1])
        sequence.reset(len(tokens) - 1)
        return {"after the prompt": whole, "after the next token": sequence(tokens[-1:])}


def validate_decoder(
    decoder: Decoder,
    model: Any,
    inputs: Sequence[Any],
    float_model: Any,
    validate: Callable[..., Validation],
) -> Validation:
    decoding = decoder.decoding
    if len(inputs) != 1 + bool(decoding.source_length) or not all(
        hasattr(x, "get_input_embeddings") for x in (model, float_model or model)
    ):
        wanted = "(tokens, source)" if decoding.source_length else "(tokens,)"
        raise InputError(f"a decoder is validated against its model, with {wanted} as the inputs")
    sources = [torch.tensor(SourceCache(decoder.model).checked_source(x)) for x in inputs[1:]]
    tokens = torch.tensor(checked_tokens(inputs[0], decoding.vocabulary))
    require_room(decoding.max_length, 0, len(tokens))
    has_keys = len(decoding.state) > decoding.recurrent
    dtype = getattr(torch, decoder.model.inputs[decoding.state[0][0]].dtype) if has_keys else None
    plain = None if float_model is None else _Eager(float_model, None)
    with ExitStack() as changes:
        for source in filter(None, (model, float_model)):
            changes.enter_context(tabulated(source, decoding.max_length))
        compiled = _Compiled(decoder)
        return validate(compiled, _Eager(model, dtype), (tokens, *sources), float_model=plain)
