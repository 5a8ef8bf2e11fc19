"""Checks a model with the onnx library, inlines its functions and infers its types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import Error as ProtobufError
from onnx import checker, defs, helper, numpy_helper, shape_inference
from onnx.external_data_helper import uses_external_data

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.onnx.files import (
    MOST_PROTOBUF_BYTES,
    all_nodes,
    all_tensors,
    array_of,
    stored_bytes,
    subgraphs,
)
from qcompile.exporter.onnx.functions import inlined, needed_functions, refuse_large
from qcompile.exporter.onnx.imports import settle_imports
from qcompile.exporter.onnx.old_opsets import OLDEST_OPSET, converted
from qcompile.exporter.onnx.ordering import sort_nodes
from qcompile.exporter.onnx.registry import MICROSOFT, MISPLACED, domain_of
from qcompile.ir.types import Array
from qcompile.report import printable

_BLOCKED_LAYOUT = "com.microsoft.nchwc"
# Shape inference needs the values of small tensors. Larger ones would only be copied about.
_MOST_INLINE_ELEMENTS = 1024
_LIBRARY_ERRORS = (
    checker.ValidationError,
    shape_inference.InferenceError,
    ProtobufError,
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
    refuse_large(source)
    _refuse_sparse(source)
    model, weights = _without_weights(source, file)
    opset = settle_imports(model)
    _repair(model, opset)
    _refuse_unportable(model)
    try:
        checker.check_model(model)
        model = inlined(model)
        _forget_shapes(model)
        model = _inferred(model)
    except _LIBRARY_ERRORS as error:
        cause = " ".join(str(error).split())[:600]
        raise InputError(printable(f"the ONNX model is invalid: {cause}")) from None
    if opset < OLDEST_OPSET:
        model, opset = converted(model, opset), OLDEST_OPSET
    return Normalised(model, weights, opset)


def _inferred(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except shape_inference.InferenceError as error:
        if "ParseData" not in str(error):  # it cannot read some valid int32 constants
            raise
    return shape_inference.infer_shapes(model)


def _refuse_sparse(model: onnx.ModelProto) -> None:
    nodes = all_nodes([*model.graph.node, *(x for f in model.functions for x in f.node)])
    if any(graph.sparse_initializer for graph in (model.graph, *subgraphs(nodes))):
        raise UnsupportedError("sparse initializers are not supported")


def _without_weights(
    source: onnx.ModelProto, file: Path | None
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    graph = source.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    if any(x is not stored[x.name] and x != stored[x.name] for x in graph.initializer):
        raise InputError("the ONNX model is invalid: two different initializers have one name")
    model = onnx.ModelProto(
        # Each version only allows more, and quantizers add int4 tensors without raising it.
        ir_version=onnx.IR_VERSION,
        opset_import=source.opset_import,
        functions=needed_functions(source),
        graph=onnx.GraphProto(
            name="model",
            node=graph.node,
            input=[x for x in graph.input if x.name not in stored],
            output=graph.output,
        ),
    )
    weights = {}
    for tensor in stored.values():
        value = array_of(tensor, file)
        if math.prod(tensor.dims) > _MOST_INLINE_ELEMENTS:
            weights[tensor.name] = value
            model.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )
        else:
            model.graph.initializer.append(numpy_helper.from_array(value, tensor.name))
    _load_inner_tensors(model, file)
    for output in model.graph.output:  # the checker wants a shape, which inference then replaces
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.shape.SetInParent()
    return model, weights


def _load_inner_tensors(model: onnx.ModelProto, file: Path | None) -> None:
    """Those of attributes and subgraphs stay in the model, so they count towards its size."""
    external = list(filter(uses_external_data, all_tensors(model)))
    if sum(map(stored_bytes, external)) > MOST_PROTOBUF_BYTES:
        raise UnsupportedError("the tensors of attributes and subgraphs may take at most 2 GiB")
    for tensor in external:
        tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, file), tensor.name))


def _repair(model: onnx.ModelProto, opset: int) -> None:
    """Mends what ONNX Runtime lets pass, and its own tools write, but the checker refuses."""
    for body in (model.graph, *model.functions):
        sort_nodes(body.node)
        nodes = list(all_nodes(body.node))
        for node in nodes:
            is_misplaced = node.op_type in MISPLACED and not defs.has(node.op_type, opset)
            node.domain = domain_of(node.domain) or (MICROSOFT if is_misplaced else "")
        for graph in subgraphs(nodes):
            graph.name = graph.name or "subgraph"


def _refuse_unportable(model: onnx.ModelProto) -> None:
    for node in all_nodes(model.graph.node):
        if node.domain == _BLOCKED_LAYOUT:
            raise UnsupportedError(
                f"ONNX Runtime laid this model out for one kind of CPU ({_BLOCKED_LAYOUT}); give "
                "the file that it was made from, or optimise with ORT_ENABLE_EXTENDED at most"
            )


def _forget_shapes(model: onnx.ModelProto) -> None:
    """Exporters often leave stale ones behind, and the ops alone decide the true ones."""
    for graph in (model.graph, *subgraphs(all_nodes(model.graph.node))):
        del graph.value_info[:]
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
