"""Brings a model of an old opset up to the oldest one that the translators know."""

from __future__ import annotations

import onnx
from onnx import checker, helper, shape_inference, version_converter

from qcompile.errors import UnsupportedError
from qcompile.exporter.onnx.files import all_nodes
from qcompile.exporter.onnx.registry import domain_of

OLDEST_OPSET = 11
_UNBATCHED_SCAN_OPSET = 9
_PER_CHANNEL = helper.make_attribute("spatial", 1)
_LIBRARY_ERRORS = (
    checker.ValidationError,
    shape_inference.InferenceError,
    version_converter.ConvertError,
    RuntimeError,
    ValueError,
)


def converted(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset < _UNBATCHED_SCAN_OPSET:
        _restate_scans(model)
    try:
        model = version_converter.convert_version(model, OLDEST_OPSET)
    except _LIBRARY_ERRORS:
        raise UnsupportedError(
            f"onnx cannot convert this model from opset {opset}; export it with "
            f"{OLDEST_OPSET} or later"
        ) from None
    for node in all_nodes(model.graph.node):
        if (node.domain, node.op_type) == ("", "Resize"):
            _restore_rounding(node)
    return model


def _restore_rounding(node: onnx.NodeProto) -> None:
    """The converter has it round down, which is right only on an axis that grows."""
    kept = [x for x in node.attribute if x.name != "nearest_mode"]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute("nearest_mode", "")])


def _restate_scans(model: onnx.ModelProto) -> None:
    """The first `Scan` has a batch axis, which onnx's converter would drop.

    A model that has one is taken to the next opset here. Only two other ops changed there, each by
    losing an attribute, and the converter refuses a node that still has it.
    """
    nodes = [node for node in all_nodes(model.graph.node) if not node.domain]
    if all(node.op_type != "Scan" for node in nodes):
        return
    for node in reversed(nodes):  # inner ones first
        if node.op_type == "Scan":
            node.CopyFrom(_scan_of_scans(node))
        elif node.op_type == "BatchNormalization" and _PER_CHANNEL in node.attribute:
            node.attribute.remove(_PER_CHANNEL)
    for entry in model.opset_import:
        entry.version = entry.version if domain_of(entry.domain) else _UNBATCHED_SCAN_OPSET


def _scan_of_scans(node: onnx.NodeProto) -> onnx.NodeProto:
    """A scan along the batch, each of whose steps scans one sequence."""
    lengths, *operands = node.input
    if lengths:
        raise UnsupportedError(
            f"Scan (node {node.name or node.output[0]!r}): sequence_lens is not supported"
        )
    prefix = "/".join(node.output)
    inputs = [f"{prefix}/input {at}" for at in range(len(operands))]
    outputs = [f"{prefix}/output {at}" for at in range(len(node.output))]
    inner = helper.make_node("Scan", inputs, outputs, node.name)
    inner.attribute.extend(node.attribute)
    for attribute in inner.attribute:
        attribute.name = attribute.name.replace("directions", "scan_input_directions")
    given, results = (
        list(map(helper.make_empty_tensor_value_info, names)) for names in (inputs, outputs)
    )
    body = helper.make_graph([inner], "sequence", given, results)
    return helper.make_node(
        "Scan", operands, node.output, node.name, body=body, num_scan_inputs=len(operands)
    )
