"""Checks a model with the onnx library, inlines its functions and infers its types."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import checker, helper, inliner, numpy_helper, shape_inference, version_converter
from onnx.external_data_helper import uses_external_data

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import MOST_NODES
from qcompile.exporter.onnx.files import array_of, subgraphs
from qcompile.exporter.onnx.registry import MICROSOFT, MISPLACED, TRANSLATORS, domain_of
from qcompile.ir.types import Array
from qcompile.report import printable

OLDEST_OPSET = 11
MOST_NESTING = 32
# Shape inference needs the values of small tensors. Larger ones would only be copied about.
_MOST_INLINE_ELEMENTS = 1024
_LIBRARY_ERRORS = (
    checker.ValidationError,
    shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


@dataclass(frozen=True)
class Normalised:
    """Each large initializer has become an input of `model`, with its value in `weights`."""

    model: onnx.ModelProto
    weights: dict[str, Array]
    opset: int


def normalise(source: onnx.ModelProto, file: Path | None) -> Normalised:
    _refuse_large(source)
    model, weights = _without_weights(source, file)
    opset = next((x.version for x in model.opset_import if not domain_of(x.domain)), OLDEST_OPSET)
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {opset}, but the installed onnx knows only up to "
            f"{onnx.defs.onnx_opset_version()}; upgrade onnx"
        )
    try:
        checker.check_model(model)
        model = inliner.inline_local_functions(model, True) if model.functions else model
        # Exporters often leave stale shapes behind, and the ops alone decide the true ones.
        del model.graph.value_info[:]
        for output in model.graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        model = _inferred(model)
    except _LIBRARY_ERRORS as error:
        cause = " ".join(str(error).split())[:600]
        raise InputError(printable(f"the ONNX model is invalid: {cause}")) from None
    if opset < OLDEST_OPSET:
        try:
            model, opset = version_converter.convert_version(model, OLDEST_OPSET), OLDEST_OPSET
        except (*_LIBRARY_ERRORS, version_converter.ConvertError):
            raise UnsupportedError(
                f"onnx cannot convert this model from opset {opset}; export it with "
                f"{OLDEST_OPSET} or later"
            ) from None
    return Normalised(_with_definitions_inlined(model), weights, opset)


def _inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except shape_inference.InferenceError as error:
        if "ParseData" not in str(error):  # it cannot read some valid int32 constants
            raise
    return shape_inference.infer_shapes(model)


def _all_nodes(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    if depth > MOST_NESTING:
        raise UnsupportedError(f"subgraphs may be nested at most {MOST_NESTING} deep")
    nodes = list(nodes)
    yield from nodes
    for graph in subgraphs(nodes):
        yield from _all_nodes(graph.node, depth + 1)


def _refuse_large(model: onnx.ModelProto) -> None:
    """Counts before inlining, since a few functions can stand for any number of nodes."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MOST_NESTING:
            raise UnsupportedError(f"functions may call each other at most {MOST_NESTING} deep")
        keys = [(node.domain, node.op_type, node.overload) for node in _all_nodes(nodes)]
        for key in keys:
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
        return sum(1 + sizes.get(key, 0) for key in keys)

    if size(model.graph.node, 0) > MOST_NODES:
        raise UnsupportedError(f"the graph has more than {MOST_NODES:,} nodes")


def _without_weights(
    source: onnx.ModelProto, file: Path | None
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    graph = source.graph
    if graph.sparse_initializer:
        raise UnsupportedError("sparse initializers are not supported")
    stored = {tensor.name for tensor in graph.initializer}
    if len(stored) != len(graph.initializer):
        raise InputError("the ONNX model is invalid: two initializers have one name")
    model = onnx.ModelProto(
        # Since version 4, an initializer need not be listed as an input.
        ir_version=min(max(source.ir_version, 4), onnx.IR_VERSION),
        opset_import=source.opset_import,
        functions=source.functions,
        graph=onnx.GraphProto(
            name="model",
            node=graph.node,
            input=[x for x in graph.input if x.name not in stored],
            output=graph.output,
        ),
    )
    weights = {}
    for tensor in graph.initializer:
        value = array_of(tensor, file)
        if math.prod(tensor.dims) > _MOST_INLINE_ELEMENTS:
            weights[tensor.name] = value
            model.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
        else:
            model.graph.initializer.append(numpy_helper.from_array(value, tensor.name))
    nodes = list(_all_nodes([*model.graph.node, *(x for f in model.functions for x in f.node)]))
    for node in (x for x in nodes if x.op_type in MISPLACED and not domain_of(x.domain)):
        node.domain = MICROSOFT
        if all(x.domain != MICROSOFT for x in model.opset_import):
            model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    inner = [tensor for each in subgraphs(nodes) for tensor in each.initializer]
    for tensor in (*inner, *(attribute.t for node in nodes for attribute in node.attribute)):
        if uses_external_data(tensor):
            tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, file), tensor.name))
    for output in model.graph.output:  # the checker wants a shape, which inference then replaces
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.shape.SetInParent()
    return model, weights


def _with_definitions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX defines many ops by simpler ones. Those with no translator are replaced so."""
    for _ in range(MOST_NESTING):
        used = {(domain_of(node.domain), node.op_type) for node in _all_nodes(model.graph.node)}
        missing = [key for key in sorted(used - TRANSLATORS.keys()) if not key[0]]
        if not missing:
            break
        try:
            inlined = inliner.inline_selected_functions(
                model, missing, inline_schema_functions=True
            )
            inlined = shape_inference.infer_shapes(inlined)
        except _LIBRARY_ERRORS:
            break
        if inlined.graph.node == model.graph.node:
            break
        model = inlined
    return model
