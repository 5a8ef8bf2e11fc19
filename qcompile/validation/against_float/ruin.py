"""Finds the layers that a bad scale has ruined, as opposed to the noise that quantizing adds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F64
from qcompile.validation.compare import signal_to_noise
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import Results

# All in decibels. Even 4 bits with good scales leave a layer more than the first.
_RUINED, _SUDDEN, _HARMLESS, _HALF = 10, 10, 30, 6
_MASKED, _RELU6 = -1e4, 6


@dataclass(frozen=True)
class Ruin:
    headline: str
    text: str


def of_result(snr: float) -> list[Ruin]:
    text = f"the result is {snr:.1f} dB from the float model's: its error is over half the signal"
    return [Ruin("the result is far from the float model's", text)] if snr < _HALF else []


def ruins(
    results: Results, evaluation: Evaluation, ratios: Mapping[Node, float], result: float
) -> list[Ruin]:
    """`ratios` tell how close layers are to the float model, and `result` how close the end is."""
    graph = results.graph
    # Only layers with weights count: a mean, say, may be near zero and so mostly noise.
    marks = {x: ratios[x] for x in results.weight_layers if x in ratios}
    after = dict.fromkeys(graph.nodes, math.inf) | dict.fromkeys(graph.outputs, result)
    for node in reversed(graph.nodes):
        for x in node.inputs:
            after[x] = min(after[x], marks.get(node, after[node]))
    found, before, is_spoilt = list[Ruin](), dict[Node, float](), set[Node]()
    for node in graph.nodes:
        before[node] = min((marks.get(x, before[x]) for x in node.inputs), default=math.inf)
        ruin = None
        if isinstance(node.op, ops.Quantize) and after[node] < _HARMLESS:
            ruin = _of_quantize(node, results, evaluation, after[node])
        elif node in marks and is_spoilt.isdisjoint(node.inputs):
            # Some quantizers move a factor from one layer into the next, which then recovers.
            lasts = after[node] < min(before[node], _HARMLESS) - _HALF
            if lasts and _has_fallen(before[node], marks[node]):
                ruin = _of_layer(node, marks[node])
        found += filter(None, [ruin])
        is_spoilt.update([node] if ruin or is_spoilt.intersection(node.inputs) else ())
    last = min((marks.get(x, before[x]) for x in graph.outputs), default=math.inf)
    if not found and _has_fallen(last, result):
        found.append(_of_layer(graph.outputs[0], result))
    return found or of_result(result)


def _has_fallen(before: float, now: float) -> bool:
    return now < min(_RUINED, before - _SUDDEN)


def _name(node: Node) -> str:
    return node.origin.module or str(node.origin) or "an input"


def _of_layer(node: Node, snr: float) -> Ruin:
    return Ruin(
        f"a bad scale ruins {_name(node)}",
        f"{node.origin} falls to {snr:.1f} dB from the float model, all at once. A scale of its "
        "weights or of its input is wrong, unless the float model has other weights.",
    )


def _of_quantize(node: Node, results: Results, evaluation: Evaluation, after: float) -> Ruin | None:
    assert isinstance(node.op, ops.Quantize)
    codes, real, scale, zero = (x.astype(F64) for x in evaluation.values([node, *node.inputs]))
    with np.errstate(all="ignore"):
        kept = (codes - zero) * scale
        low, high = ((limit - zero) * scale for limit in (node.op.low, node.op.high))
        # Quantizers leave a ReLU or a ReLU6 to the clamp, and a mask need only stay the lowest.
        meant = np.where((low == 0) & (real < 0) | (real <= _MASKED), kept, real)
        meant = np.where((low == 0) & np.isclose(high, _RELU6, 0.01) & (real > high), kept, meant)
        clipped = (meant > high + scale / 2) | (meant < low - scale / 2)
    if (snr := signal_to_noise(np.asarray(kept), np.asarray(meant))) >= _RUINED:
        return None
    lost = (codes == zero) & (meant != 0) & ~clipped
    errors = [np.nansum(np.square(kept - meant), where=x) for x in (clipped, ~clipped)]
    effect = (
        f"clips {clipped.mean():.0%} of its values, so its range is too narrow"
        if errors[0] > errors[1]
        else f"rounds {lost.mean():.0%} of its values to zero, so its range is too wide"
    )
    value = f" ({scale.item():.3g})" if scale.size == 1 else ""
    subject = next(_subjects(node, results), node)
    return Ruin(
        f"a bad scale ruins {_name(subject)}",
        f"a bad scale{value} ruins {_name(subject)}: {node.origin} {effect}. "
        f"It keeps {snr:.1f} dB, and what follows is {after:.1f} dB from the float model.",
    )


def _subjects(quantize: Node, results: Results) -> Iterator[Node]:
    """The layer whose result it rounds, or else the one that takes the rounded input or weight."""
    for neighbours in (lambda x: x.inputs[:1], results.graph.users.__getitem__):
        node = quantize
        while node not in results.layers and neighbours(node):
            node = neighbours(node)[0]
        if node in results.layers:
            yield node
