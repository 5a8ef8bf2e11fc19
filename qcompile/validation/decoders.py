"""Validates a decoder's step: on a prompt, and then on one more token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from qcompile.errors import InputError
from qcompile.exporter.fx.decoder.step import EagerStep
from qcompile.runtime.decoder import Decoder
from qcompile.validation.verdict import Validation


def validate_decoder(
    decoder: Decoder,
    model: Any,
    inputs: Sequence[Any],
    float_model: Any,
    validate: Callable[..., Validation],
) -> Validation:
    """The steps get a cache of their own, so the decoder's stays as it was."""
    if len(inputs) != 1 or not isinstance(model, torch.nn.Module):
        raise InputError("a decoder is validated against its model, with (tokens,) as the inputs")
    tokens = torch.from_numpy(decoder._checked(inputs[0], 0).copy())
    cache = [
        torch.zeros(tuple(map(int, spec.shape)), dtype=getattr(torch, spec.dtype))
        for spec in decoder._cache_specs
    ]
    step, plain = EagerStep(model), None if float_model is None else EagerStep(float_model)
    results: list[Validation] = []
    for piece, past in (tokens[:-1], 0), (tokens[-1:], len(tokens) - 1):
        if len(piece) and all(results):
            results.append(validate(decoder._step, step, (piece, past, *cache), float_model=plain))
            decoder._step(piece, past, *cache)
    return replace(
        results[-1],
        method="; then for the next token, ".join(x.method for x in results),
        notes=tuple(dict.fromkeys(note for x in results for note in x.notes)),
    )
