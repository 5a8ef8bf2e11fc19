"""Noise and clipping, layer by layer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F64
from qcompile.validation.compare import signal_to_noise
from qcompile.validation.probing.probe import Probe
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import Results


@dataclass(frozen=True)
class Layer:
    """Ratios of signal to noise are in decibels, and include the noise of all earlier layers."""

    op: str
    module: str
    location: str
    snr: float  # against the reference
    float_snr: float | None  # against the float model
    clipped: float | None  # the share of its values that the next quantize cuts off
    name: str = field(default="", repr=False)


def measure(
    probe: Probe, results: Results, evaluation: Evaluation, to_float: Mapping[Node, float]
) -> tuple[Layer, ...]:
    """`results` are the reference's. `to_float` has decibels for the probe's own layers."""
    pairs = [(x, probe.twin_of(x, results)) for x in results.layers]
    twins = {node: twin for node, twin in pairs if twin is not None and twin in probe.values}
    layers = []
    for (node, twin), written in zip(twins.items(), evaluation.values(list(twins)), strict=True):
        actual, origin = probe.values[twin], node.origin
        if actual.shape == written.shape:  # or else rounding moved a size that depends on data
            ratios = signal_to_noise(actual, written), to_float.get(twin), _clipped(probe, twin)
            layers.append(
                Layer(origin.op, origin.module, origin.location, *ratios, twin.origin.name)
            )
    return tuple(layers)


def _clipped(probe: Probe, node: Node) -> float | None:
    if (quantize := probe.results.next_quantize(node)) is None:
        return None
    assert isinstance(quantize.op, ops.Quantize)
    real, scale, zero = (x.astype(F64) for x in probe.evaluation.values(quantize.inputs))
    with np.errstate(all="ignore"):
        steps = real / scale + zero
    # With the zero point at the bottom, cutting off what is negative is a ReLU.
    low = np.where(zero == quantize.op.low, -math.inf, quantize.op.low - 0.5)
    return float(((steps > quantize.op.high + 0.5) | (steps < low)).mean()) if steps.size else None
