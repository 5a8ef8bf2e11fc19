"""Pairs each layer of a quantized model with the float model's, and measures how close they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from qcompile.ir import ops
from qcompile.ir.graph import Node, substituted
from qcompile.ir.types import Array, GraphError, is_float
from qcompile.validation.compare import signal_to_noise
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import Results

_MOST_SUFFIXES, _MOST_FOLLOWERS = 3, 4


def closeness(
    ours: Results, evaluation: Evaluation, theirs: Results, floats: Evaluation
) -> dict[Node, float]:
    """In decibels, for each of our layers that has a twin. Both evaluations learn the layers.

    Quantizers fold batch norms and activations into a layer, or split its scale and its bias off.
    So each side is followed through such ops, and the closest pair counts.
    """
    twins = _twins(ours, theirs)
    for each, nodes in (evaluation, ours.layers), (floats, theirs.layers):
        each.known.update(zip(nodes, each.values(nodes), strict=True))
    found = {}
    for node, twin in twins.items():
        wanted = list(_forms(twin, theirs, floats))
        pairs = ((a, b) for a in _forms(node, ours, evaluation) for b in wanted)
        if ratios := [signal_to_noise(a, b) for a, b in pairs if a.shape == b.shape]:
            found[node] = max(ratios)
    return found


def _twins(ours: Results, theirs: Results) -> dict[Node, Node]:
    by_place: dict[str, list[Node]] = {}
    for node in theirs.layers:
        by_place.setdefault(theirs.keys[node][0], []).append(node)
    is_in_step = len(ours.weight_layers) == len(theirs.weight_layers)
    twins = dict(zip(ours.weight_layers, theirs.weight_layers, strict=True)) if is_in_step else {}
    for node in ours.layers:
        key = ours.keys[node]
        there = next((by_place[x] for x in _places(key[0]) if x in by_place), [])
        if key in theirs.nodes or len(there) == 1:
            twins[node] = theirs.nodes.get(key) or there[0]
    return twins


def _places(place: str) -> Iterator[str]:
    """ONNX Runtime's quantizers add suffixes to a node's name."""
    yield place
    for _ in range(_MOST_SUFFIXES if place.startswith("node '") else 0):
        yield (place := place.rpartition("_")[0] + "'")


def _forms(node: Node, results: Results, evaluation: Evaluation) -> Iterator[Array]:
    for _ in range(1 + _MOST_FOLLOWERS):
        if is_float((real := _unrounded(node)).dtype):
            yield evaluation.values([real])[0]
        users = results.children[node]
        if real is not node or len(users) != 1 or users[0] in results.rounded:
            return
        if [x for x in results.parents[users[0]] if x.shape == users[0].shape] != [node]:
            return
        (node,) = users


def _unrounded(node: Node) -> Node:
    """For an op that ends by quantizing, its result without that."""
    last = node
    while isinstance(last.op, ops.Move) and last.inputs[0].origin == node.origin:
        last = last.inputs[0]
    if isinstance(last.op, ops.Quantize):
        with suppress(GraphError):
            return substituted(node, {last: last.inputs[0]})
    return node
