"""Validates a decoder's step: on a prompt, and then on one more token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from qcompile.errors import InputError
from qcompile.exporter.decoders.rotary import tabulated
from qcompile.exporter.decoders.step import EagerStep
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.generation.sequence import require_room
from qcompile.runtime.generation.tokens import checked_tokens
from qcompile.validation.verdict import Validation


def validate_decoder(
    decoder: Decoder,
    model: Any,
    inputs: Sequence[Any],
    float_model: Any,
    validate: Callable[..., Validation],
) -> Validation:
    """The steps get a cache of their own, so the decoder's stays as it was."""
    if len(inputs) != 1 or not all(
        hasattr(x, "get_input_embeddings") for x in (model, float_model or model)
    ):
        raise InputError("a decoder is validated against its model, with (tokens,) as the inputs")
    decoding = decoder.decoding
    tokens = torch.from_numpy(checked_tokens(inputs[0], decoding.vocabulary))
    require_room(decoding.max_length, 0, len(tokens))
    cache = [
        torch.zeros(tuple(map(int, spec.shape)), dtype=getattr(torch, spec.dtype))
        for spec in (decoder.model.inputs[at] for at, _ in decoding.state)
    ]
    step, plain = EagerStep(model), None if float_model is None else EagerStep(float_model)
    results: list[Validation] = []
    with ExitStack() as changes:
        for source in filter(None, (model, float_model)):
            changes.enter_context(tabulated(source, decoding.max_length))
        for piece, past in (tokens[:-1], 0), (tokens[-1:], len(tokens) - 1):
            if len(piece) and all(results):
                given = (piece, past, *[1] * decoding.takes_rows, *cache)
                results.append(validate(decoder.model, step, given, float_model=plain))
                decoder.model(*given)
    return replace(
        results[-1],
        method="; then for the next token, ".join(x.method for x in results),
        notes=tuple(dict.fromkeys(note for x in results for note in x.notes)),
    )
