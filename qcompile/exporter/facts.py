"""What a caller may want to know beyond types: bounds of sizes, and what codes stand for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.exporter.captured import Captured
from qcompile.exporter.sizes import SizeRecord, limits_of
from qcompile.ir import ops
from qcompile.ir.evaluate import known_value, solve_sizes
from qcompile.ir.graph import Graph, Node
from qcompile.ir.parameters import varying_axes
from qcompile.ir.polynomial import Dim, Symbol, coefficient, symbols_of
from qcompile.runtime.arguments import Arguments
from qcompile.signature import Bound, Leaf, Parameters, Signature, TensorSpec


def _given_symbols(graph: Graph) -> dict[str, Symbol]:
    return {
        x.key: x for formula, _ in graph.given_sizes for x in sorted(symbols_of(formula), key=str)
    }


def bounded(captured: Captured, limits: Mapping[str, Any]) -> Captured:
    """Narrows the symbolic sizes of a captured graph."""
    graph, sizes = captured.graph, SizeRecord()
    sizes.hints, symbols = dict(graph.hints), _given_symbols(graph)
    for name, given in limits.items():
        if name not in symbols:
            raise InputError(
                f"the model has no dimension {name!r}; its symbolic ones are {list(symbols)}"
            )
        sizes.bound(symbols[name], limits_of(name, given))
    conditions = (*graph.conditions, *sizes.conditions)
    return replace(captured, graph=replace(graph, conditions=conditions, hints=sizes.hints))


def tuned_for(captured: Captured, inputs: Sequence[Any]) -> Captured:
    """Takes the typical sizes from these inputs."""
    graph = captured.graph
    given = Arguments(captured.signature, inputs, {}, captured.state).given_sizes
    solved = solve_sizes(zip((formula for formula, _ in graph.given_sizes), given, strict=True))
    hints = {symbol: size for symbol, size in solved.items() if isinstance(size, int) and size > 0}
    return replace(captured, graph=replace(graph, hints={**graph.hints, **hints}))


def tuned_like(captured: Captured, signature: Signature) -> Captured:
    typical = {bound.name: bound.typical for bound in signature.bounds}
    hints = {symbol: typical.get(symbol.key, size) for symbol, size in captured.graph.hints.items()}
    return replace(captured, graph=replace(captured.graph, hints=hints))


def with_facts(captured: Captured) -> Signature:
    graph, signature = captured.graph, captured.signature
    found = []
    for spec, node in _paired(signature.inputs, graph.inputs):
        users = graph.users.get(node, ())
        each = {_parameters(spec, x) if isinstance(x.op, ops.Dequantize) else None for x in users}
        found += list(each) if len(each) == 1 else []
    for spec, node in _paired(signature.outputs, graph.outputs):
        while isinstance(node.op, ops.Move) and not any(x.rank for x in node.inputs[0].inputs[1:]):
            node = node.inputs[0]
        found.append(_parameters(spec, node) if isinstance(node.op, ops.Quantize) else None)
    margins: dict[frozenset[Symbol], list[Dim]] = defaultdict(list)
    for condition in graph.conditions:
        margins[symbols_of(condition.margin)].append(condition.margin)
    symbols = _given_symbols(graph).values()
    bounds = tuple(_bound(x, margins[frozenset([x])], graph.hints[x]) for x in symbols)
    if signature.decoding:
        specs = {node: spec for spec, node in _paired(signature.inputs, graph.inputs)}
        places = (signature.inputs.index(specs[graph.inputs[x.input]]) for x in graph.state)
        state = tuple(zip(places, (x.token_axis for x in graph.state), strict=True))
        signature = replace(signature, decoding=replace(signature.decoding, state=state))
    return replace(signature, bounds=bounds, parameters=tuple(filter(None, found)))


def _paired(
    specs: tuple[Leaf, ...], buffers: tuple[Node, ...]
) -> Iterator[tuple[TensorSpec, Node]]:
    nodes = iter(buffers)
    for spec in specs:
        if isinstance(spec, TensorSpec):
            codes, *_ = (next(nodes) for _ in spec.buffer_dtypes)
            yield spec, codes


def _parameters(spec: TensorSpec, node: Node) -> Parameters | None:
    scale, zero = map(known_value, node.inputs[1:])
    axes = {axis for parameter in node.inputs[1:] for axis in varying_axes(parameter)}
    if scale is None or zero is None or len(axes) > 1 or not np.isfinite(scale + zero).all():
        return None
    scales, zeros = (tuple(x.ravel().tolist()) for x in np.broadcast_arrays(scale, zero))
    return Parameters(spec.name, scales, zeros, spec.order[axes.pop()] if axes else None)


def _bound(symbol: Symbol, margins: Sequence[Dim], typical: int) -> Bound:
    lows, highs = [] if symbol.interval[0] else [0], []
    for margin in margins:
        factor = coefficient(margin, symbol)
        rest = margin - factor * symbol.value
        if isinstance(factor, int) and isinstance(rest, int) and factor:
            lows += [-(rest // factor)] if factor > 0 else []
            highs += [rest // -factor] if factor < 0 else []
    return Bound(symbol.key, max(lows, default=None), min(highs, default=None), typical)
