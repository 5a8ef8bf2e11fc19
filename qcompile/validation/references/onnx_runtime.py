"""Runs ONNX nodes and models in ONNX Runtime, if it is installed, and in onnx's own evaluator."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from qcompile.exporter.captured import Captured, SourceCall
from qcompile.exporter.fx.tensors import contents_of
from qcompile.exporter.onnx.registry import MICROSOFT, MISPLACED
from qcompile.exporter.onnx.values import as_bytes, node_of
from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import F32, I8, U8, Array

# For each integer product, the positions of its weights and of their zero points.
_WEIGHTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "DynamicQuantizeMatMul": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
    "QGemm": (3, 5),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
}
_IR_VERSION = 10


@cache
def _onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        runtime = import_module("onnxruntime")
    except ImportError:
        return None
    runtime.disable_telemetry_events()
    return runtime


def _in_runtime(model: Any, feeds: Mapping[str, Array]) -> list[Array] | None:
    if (runtime := _onnx_runtime()) is None:
        return None
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with suppress(Exception):  # its errors share no other base
        source = (
            model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
        )
        return runtime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(
            None, dict(feeds)
        )
    return None


def _in_evaluator(model: Any, feeds: Mapping[str, Array]) -> list[Array] | None:
    with suppress(Exception), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        loaded = model if isinstance(model, onnx.ModelProto) else onnx.load(model, "protobuf")
        return [np.asarray(x) for x in ReferenceEvaluator(loaded).run(None, dict(feeds))]
    return None


def _alone(
    node: onnx.NodeProto, opset: int, operands: Sequence[Array | None], results: int
) -> onnx.ModelProto:
    """The node, with its operands as weights."""
    inputs = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    outputs = [f"y{at}" for at in range(results)]
    single = helper.make_node(
        node.op_type, inputs, outputs, domain="" if node.op_type in MISPLACED else node.domain
    )
    # Runtimes round the activations for it in ways of their own, so that is done beforehand.
    single.attribute.extend(x for x in node.attribute if x.name != "accuracy_level")
    weights = [
        numpy_helper.from_array(x, name)
        for name, x in zip(inputs, operands, strict=True)
        if x is not None
    ]
    graph = helper.make_graph(
        [single], "op", [], list(map(helper.make_empty_tensor_value_info, outputs)), weights
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _unsigned(op: str, operands: list[Array | None]) -> list[Array | None] | None:
    """ONNX Runtime saturates on signed weights only. None if there is no such way round."""
    at, zero_at = _WEIGHTS.get(op, (0, 0))
    weights, data = operands[at], operands[0]
    if op not in _WEIGHTS or weights is None or data is None or weights.dtype != I8:
        return operands
    if data.dtype == I8:
        return None
    moved = [*operands, *[None] * (zero_at + 1 - len(operands))]
    for place in (at, zero_at):
        codes = moved[place]
        moved[place] = np.asarray(
            (np.zeros((), I8) if codes is None else codes).view(U8) ^ np.uint8(0x80)
        )
    return moved


def _is_misread(node: onnx.NodeProto) -> bool:
    """ONNX Runtime 1.32 drops the packed zero points of reordered groups."""
    return node.op_type == "MatMulNBits" and len(node.input) > 4 and all(node.input[3:5])


class OnnxRuntimes:
    """Where the two differ, qcompile follows one of them, so agreeing with either is enough."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.name = "ONNX Runtime" if _onnx_runtime() else "onnx's reference evaluator"

    def buffers(self, value: Any) -> list[Node]:
        return [] if value is None else [as_bytes(value)]

    def answers(self, call: SourceCall, operands: list[list[Array]]) -> Iterator[list[Array]]:
        node, opset = call.op
        if _is_misread(node):
            return
        given = [
            x[0].view(value.dtype) if x else None
            for x, value in zip(operands, call.operands, strict=True)
        ]
        own = topological(map(node_of, call.results), {node_of(x) for x in call.operands if x})
        for step in own:
            if isinstance(step.op, ops.RoundInBlocks) and given[0] is not None:
                with np.errstate(all="ignore"):
                    rows = given[0].astype(F32).reshape(-1, given[0].shape[-1])
                    rounded = step.op.evaluate(Substitution({}), rows)
                given[0] = rounded.reshape(given[0].shape).astype(given[0].dtype)
        for run, arrays in (
            (_in_runtime, given and _unsigned(node.op_type, given)),
            (_in_evaluator, given),
        ):
            if arrays is not None and (
                found := run(_alone(node, opset, arrays, len(call.results)), {})
            ):
                yield [
                    x.view(node_of(y).dtype) if x.dtype == y.dtype else x
                    for x, y in zip(found, call.results, strict=False)
                ]

    def whole(self, captured: Captured, inputs: Sequence[Any]) -> tuple[Any, str, bool] | None:
        """The model's result, what gave it, and whether that may have saturated."""
        arrays = (contents_of(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in inputs)
        feeds = dict(zip(captured.signature.names, arrays, strict=True))
        if found := _in_runtime(self._source, feeds):
            may_saturate = any(
                x.op[0].op_type in _WEIGHTS or _is_misread(x.op[0]) for x in captured.calls
            )
            return captured.signature.result.fill(iter(found)), "ONNX Runtime", may_saturate
        if found := _in_evaluator(self._source, feeds):
            return captured.signature.result.fill(iter(found)), "onnx's reference evaluator", False
        return None
