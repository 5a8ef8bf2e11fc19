"""Compares the two ends: for a fault between the ops, or in one that no reference runs alone."""

from __future__ import annotations

from typing import Any

from qcompile.exporter.captured import Captured
from qcompile.ir.graph import Accuracy
from qcompile.validation.compare import differ_only_in_sizes, differences, signal_to_noise
from qcompile.validation.distance import (
    COARSE_SHARE,
    SLIGHT_SHARE,
    distances,
    free_share,
    unexplained,
)
from qcompile.validation.outcome import Outcome
from qcompile.validation.references.interface import Whole
from qcompile.validation.results import has_inexact_sizes
from qcompile.validation.trial import Trial
from qcompile.validation.verdict import Findings


def sizes_moved(captured: Captured, actual: Any, expected: Any) -> bool:
    return has_inexact_sizes(captured.graph) and differ_only_in_sizes(actual, expected)


def compare_ends(
    actual: Outcome,
    whole: Whole,
    graph: Captured,
    trial: Trial,
    found: Findings,
    *,
    on_gpu: bool,
    has_rounded_constants: bool,
) -> None:
    """Adds to `found`. Where that has a fault already, the distance is only reported."""
    expected = whole.outcome
    if sizes_moved(graph, actual.output, expected.output):
        found.method.append(f"not compared end to end, as {whole.name} rounds to other sizes")
        return
    agreement = signal_to_noise(actual.output, expected.output)
    unlike = list(differences("output", actual.output, expected.output, True))
    distance = "other types or shapes than" if unlike else f"{agreement:.1f} dB from"
    found.method.append(f"end to end, {distance} {whole.name}")
    if found.differences:
        return
    nodes, written = list(graph.graph.all_nodes()), actual.changed | expected.changed
    share = free_share(nodes, has_rounded_constants=has_rounded_constants)
    share = max(share, SLIGHT_SHARE * bool(graph.eager_faults))
    if on_gpu:  # there eager convolves with 11 bits, and divides by multiplying
        is_coarse = any(x.accuracy is Accuracy.PRODUCT for x in nodes)
        share = max(share, COARSE_SHARE if is_coarse else SLIGHT_SHARE)
    apart = distances(actual.arrays(written), expected.arrays(written))
    far = [x for x in apart if x.exceeds(share)]
    if not whole.excuse:
        found.differences += unlike
        found.differences += (
            f"{x.name}: no op is wrong alone, but the whole is far from {whole.name}, {x}"
            for x in unexplained(far, nodes, lambda x: trial.as_written(graph, x).arrays(written))
        )
    if not found.differences:
        cause = whole.excuse or "rounding alone moves it that far"
        found.notes += (
            f"{x.name} differs from {whole.name} {x}, but {cause}" for x in far if x.is_gross
        )
