"""Captures ONNX files and models."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from qcompile.errors import InputError, UnsupportedError, naming_exhaustion
from qcompile.exporter.captured import Captured, unsupported
from qcompile.exporter.keywords import values_for
from qcompile.exporter.layers.random import seeds_input
from qcompile.exporter.onnx import values
from qcompile.exporter.onnx.deciding import varying
from qcompile.exporter.onnx.dimensions import (
    declared_shape,
    implied_sizes,
    input_shapes,
    with_fitting_hints,
)
from qcompile.exporter.onnx.files import read_model
from qcompile.exporter.onnx.half import without_inner_rounding
from qcompile.exporter.onnx.header import header_of
from qcompile.exporter.onnx.normalise import Normalised, normalise
from qcompile.exporter.onnx.translate import Scope, Translation, require_moderate
from qcompile.ir import ops
from qcompile.ir.graph import Graph, SizeSource
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import Array, TensorType
from qcompile.report import printable
from qcompile.signature import Signature, Structure, TensorSpec

_MOST_TRANSLATIONS = 3  # a size that stays symbolic is still checked at each call


@naming_exhaustion()
def capture(
    source: onnx.ModelProto | str | os.PathLike[str],
    examples: Sequence[Any] | Mapping[str, Any] | None,
    dynamic_shapes: Any,
    file: Path | None = None,
    fixed: Mapping[str, Array] | None = None,
    finish: Callable[[Graph], Graph] | None = None,
) -> Captured:
    """`file` locates the external data of a model that is given in memory.

    `fixed` is given where the examples are those of a call. The result is then right only for
    calls whose inputs have these values.
    """
    if not isinstance(source, onnx.ModelProto):
        source, file = read_model(source), Path(source)
    model, implied = normalise(source, file), ChainMap[Dim, int]()
    while (captured := _captured(source, model, examples, dynamic_shapes, fixed, implied)) is None:
        pass
    finish = finish or without_inner_rounding
    return replace(captured, graph=finish(captured.graph), finish=finish)


def _captured(
    source: onnx.ModelProto,
    model: Normalised,
    examples: Sequence[Any] | Mapping[str, Any] | None,
    dynamic_shapes: Any,
    fixed: Mapping[str, Array] | None,
    implied: ChainMap[Dim, int],
) -> Captured | None:
    """None if the graph turns out to fix more of its inputs' sizes, which then join `implied`."""
    graph, translation = model.model.graph, Translation(model.opset)
    sizes = translation.sizes
    given = {x.name: x for x in graph.input if x.name not in model.weights}
    examples = values_for(list(given), examples) if isinstance(examples, Mapping) else examples
    declared = {name: declared_shape(x) for name, x in given.items()}
    found = input_shapes(declared, examples, dynamic_shapes, sizes, implied)
    shapes = dict(zip(given, found, strict=True))

    scope: Scope = dict(model.weights)
    nodes, specs = [], []
    for position, (name, value) in enumerate(given.items()):
        try:
            if not value.type.HasField("tensor_type"):
                raise UnsupportedError("only dense tensors are supported")
            dtype = values.dtype_of(value.type.tensor_type.elem_type)
            nodes.append(ops.Input(position, TensorType(values.storage_of(dtype), shapes[name]))())
            require_moderate(nodes[-1])
        except UnsupportedError as error:
            raise UnsupportedError(f"input {name!r}: {error}") from None
        scope[name] = converted = values.from_low_bits(nodes[-1], dtype)
        specs.append(_spec(name, converted))

    sizes.seeds = seeds_input(len(nodes))
    inputs = dict(zip(given, nodes, strict=True))
    sizes.assume({inputs[name]: x.view(inputs[name].dtype) for name, x in (fixed or {}).items()})
    results = translation.run(graph, scope)
    more = implied_sizes(found, sizes)
    if more.keys() - implied.keys() and len(implied.maps) < _MOST_TRANSLATIONS:
        implied.maps.append(more)
        return None
    given_sizes = tuple(
        (dim, SizeSource(name, axis))
        for name, shape in shapes.items()
        for axis, dim in enumerate(shape)
        if not isinstance(dim, int)
    )
    if translation.problems:
        problems = translation.problems
        refusal = unsupported([(x.origin, x.text) for x in problems])
        if all(x.causes for x in problems):
            raise varying(str(refusal), (x.causes or () for x in problems), inputs, given_sizes)
        if fixed is not None and all(x.is_misfit for x in problems):
            first = problems[0]
            raise InputError(printable(f"the inputs do not fit {first.origin}: {first.text}"))
        raise refusal
    outputs = tuple(map(values.as_bytes, results))
    signature = Signature(
        tuple(given),
        (Structure(),) * len(given),
        tuple(specs),
        Structure() if len(results) == 1 else Structure("tuple", (Structure(),) * len(results)),
        tuple(_spec(x.name, result) for x, result in zip(graph.output, results, strict=True)),
        source="onnx",
        header=header_of(source),
    )
    measured, conditions = tuple(sizes.measured), tuple(sizes.conditions)
    written = Graph(tuple(nodes), outputs, given_sizes, measured, (), conditions, sizes.hints)
    if examples is None and given_sizes:
        written = with_fitting_hints(written)
    captured = Captured(
        written,
        signature,
        calls=tuple(translation.calls),
        tensors=translation.latest,
    )
    return captured.with_seeds(sizes.seeds) if sizes.draws else captured


def _spec(name: str, value: values.Value) -> TensorSpec:
    shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in values.node_of(value).shape)
    return TensorSpec(name, value.dtype.name, shape, tuple(range(len(shape))))
