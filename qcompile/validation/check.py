"""`qcompile.validate`, and the comparison with a float model alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from qcompile import api
from qcompile.errors import Error, InputError
from qcompile.exporter import facts
from qcompile.exporter.captured import Captured
from qcompile.runtime import seeds
from qcompile.runtime.decoder import Decoder
from qcompile.validation.against_float.model import FloatModel
from qcompile.validation.against_float.ruin import Ruin
from qcompile.validation.blame import FLOAT_MODEL, REFERENCE, first_line
from qcompile.validation.comparison import Comparison
from qcompile.validation.decoders import validate_decoder
from qcompile.validation.results import Results
from qcompile.validation.sources import positional, source_of
from qcompile.validation.trial import Trial, graph_of, signature_of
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
    with _within_limits():
        reference = reference if reference is compiled else api.with_plain_layers(reference)
        compiled, given, names = positional(compiled, reference, inputs)
        if isinstance(compiled, Decoder):
            return validate_decoder(compiled, reference, given, float_model, validate)
        source = source_of(reference, REFERENCE, names)
        given = source.taking(given)

        def capture() -> Captured:
            captured = api.capture(source.model, given)
            signature = signature_of(compiled)
            return captured if signature is None else facts.tuned_like(captured, signature)

        unquantized = None if float_model is None else source_of(float_model, FLOAT_MODEL, names)
        with seeds.fixed():
            comparison = Comparison(compiled, source.eager, capture, given, source.model)
            return comparison.thorough(FloatModel(unquantized, given) if unquantized else None)


def closeness_to_float(
    compiled: Callable[..., Any],
    float_model: Any,
    inputs: Sequence[Any] | Mapping[str, Any],
    least_db: float,
) -> tuple[dict[str, float], list[Ruin]]:
    """The decibels of each real result. If any is below `least_db`, also the layers to blame."""
    with _within_limits():
        compiled, given, names = positional(compiled, float_model, inputs)
        source = source_of(float_model, FLOAT_MODEL, names)
        trial, own = Trial(source.taking(given), None), graph_of(compiled)
        with seeds.fixed():
            output = trial.outcome(compiled).output
            unquantized = FloatModel(source, given)
            ratios = unquantized.outputs(compiled, output, is_sized=False)
            if own is None or all(x >= least_db for x in ratios.values()):
                return ratios, []
            own = trial.as_taken(own)
            ours = Results(own.graph), trial.evaluation(own)
            return ratios, unquantized.compared(ratios, ours).ruins


@contextmanager
def _within_limits() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError("a model's inputs or results are nested too deeply to compare") from None
    except (MemoryError, torch.OutOfMemoryError) as error:
        cause = f" ({first_line(error)})" * bool(str(error))
        raise Error(
            f"there is too little memory to validate{cause}. It keeps every layer's result, so "
            "give it smaller inputs."
        ) from None
