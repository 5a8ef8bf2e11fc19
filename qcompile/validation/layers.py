"""Noise and clipping, layer by layer."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F64, Array, is_float
from qcompile.validation.compare import signal_to_noise
from qcompile.validation.probe import Probe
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
    probe: Probe,
    reference: tuple[Results, Evaluation],
    unquantized: tuple[Results, Evaluation] | None,
) -> tuple[Layer, ...]:
    results, evaluation = reference
    pairs = [(x, probe.twin_of(x, results)) for x in results.layers]
    twins = {node: twin for node, twin in pairs if twin is not None and twin in probe.values}
    expected = evaluation.values(list(twins))
    floats = _float_values(results, list(twins), *unquantized) if unquantized else {}
    layers = []
    for (node, twin), written in zip(twins.items(), expected, strict=True):
        actual, origin = probe.values[twin], node.origin
        if actual.shape != written.shape:  # rounding moved a size that depends on data
            continue
        real = floats.get(node)
        is_comparable = real is not None and real.shape == actual.shape and is_float(actual.dtype)
        float_snr = signal_to_noise(actual, real) if is_comparable else None
        snr, clipped = signal_to_noise(actual, written), _clipped(probe, twin)
        layers.append(
            Layer(origin.op, origin.module, origin.location, snr, float_snr, clipped, origin.name)
        )
    return tuple(layers)


def _float_values(
    quantized: Results, layers: list[Node], results: Results, evaluation: Evaluation
) -> dict[Node, Array]:
    """Quantizers fold a batch norm into the layer before it, which then answers to the norm."""

    def norm_after(node: Node, within: Results) -> Node | None:
        origins = {
            x.origin
            for x in within.graph.users[node]
            if "batchnorm" in x.origin.op.lower().replace("_", "")
        }
        return next((x for x in within.keys if x.origin in origins), None)

    twins = {}
    for node in layers:
        place, _, _ = key = quantized.keys[node]
        alike = [
            twin
            for (there, _, _), twin in results.nodes.items()
            if there == place and twin in results.layers
        ]
        twin = results.nodes.get(key) or (alike[0] if len(alike) == 1 else None)
        if twin is not None:
            twins[node] = twin if norm_after(node, quantized) else norm_after(twin, results) or twin
    return dict(zip(twins, evaluation.values(list(twins.values())), strict=True))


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
