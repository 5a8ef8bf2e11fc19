"""`qcompile.validate`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from qcompile import api
from qcompile.errors import InputError
from qcompile.exporter import facts
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.pt2_files import load_program
from qcompile.exporter.fx.tensors import tensor_of
from qcompile.exporter.keywords import by_keyword, names_for, values_for
from qcompile.runtime import seeds
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.model import CompiledModel
from qcompile.torch_private import pytree
from qcompile.validation.comparison import Comparison
from qcompile.validation.decoders import validate_decoder
from qcompile.validation.verdict import Validation


def validate(
    compiled: Callable[..., Any],
    reference: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    *,
    float_model: Any = None,
) -> Validation:
    """Compares results, and any inputs and buffers that the model writes to, with the reference's.

    `reference` and `float_model` are anything that `compile` takes. The caller's tensors stay as
    they were.
    """
    if isinstance(inputs, Mapping) and not isinstance(compiled, Decoder):
        if isinstance(compiled, CompiledModel):
            names = list(compiled.entry.signature.names)
        else:
            names = names_for(reference if api.is_traced(reference) else compiled, inputs)
            compiled = by_keyword(compiled, names)
        inputs = values_for(names, inputs)
        reference, float_model = (
            by_keyword(x, names) if api.is_traced(x) else x for x in (reference, float_model)
        )
    if not isinstance(inputs, tuple | list):
        raise InputError(
            f"inputs must be a tuple, not {type(inputs).__name__}; write (x,) for one input"
        )
    if isinstance(compiled, Decoder):
        return validate_decoder(compiled, reference, inputs, float_model, validate)
    eager = None
    if not api.is_onnx(reference):
        reference = (
            load_program(reference) if isinstance(reference, str | os.PathLike) else reference
        )
        eager = (
            reference.module() if isinstance(reference, torch.export.ExportedProgram) else reference
        )
        inputs = pytree.tree_map_only(np.ndarray, tensor_of, tuple(inputs))

    def capture() -> Captured:
        captured = api.capture(reference, inputs)
        entry = getattr(compiled, "entry", None)
        return captured if entry is None else facts.tuned_like(captured, entry.signature)

    unquantized = None if float_model is None else api.capture(float_model, inputs)
    if isinstance(compiled, CompiledModel):
        compiled = compiled.serving(tuple(inputs))
    comparison = Comparison(compiled, eager, capture, inputs, reference if eager is None else None)
    with seeds.fixed():
        return comparison.validation(unquantized, by_layer=True)
