"""Runs an ONNX model in ONNX Runtime, if that is installed, and in onnx's own evaluator."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from onnx.reference import ReferenceEvaluator

from qcompile.exporter.captured import Captured, SourceCall
from qcompile.exporter.fx.tensors import contents_of
from qcompile.exporter.onnx.files import all_tensors, array_of, read_model
from qcompile.exporter.onnx.values import as_bytes, node_of
from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import F16, F32, U8, Array, DType
from qcompile.runtime.calls.tensors import numpy_dtype
from qcompile.signature import Leaf
from qcompile.validation.outcome import Outcome
from qcompile.validation.references.interface import Answer, Whole
from qcompile.validation.references.onnx_pieces import (
    Piece,
    make_exact,
    names_read,
    pieces_of,
    remove_attribute,
)

RUNTIME, EVALUATOR = "ONNX Runtime", "onnx's reference evaluator"
_IR_VERSION = 10  # ONNX Runtime refuses versions that are newer than itself
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


@cache
def _onnx_runtime() -> Any:
    """The module that defines the session: users replace the package's with qcompile's."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import_module("onnxruntime").disable_telemetry_events()
        return import_module("onnxruntime.capi.onnxruntime_inference_collection")
    except (ImportError, AttributeError):
        return None


def _in_runtime(
    model: onnx.ModelProto | Path, feeds: Mapping[str, Array], folder: Path | None = None
) -> list[Array] | None:
    """`folder` has the external data of a model that is given in memory."""
    if (runtime := _onnx_runtime()) is None:
        return None
    native = import_module("onnxruntime.capi._pybind_state")
    options = native.SessionOptions()
    options.graph_optimization_level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with suppress(Exception):  # its errors share no other base
        if folder:
            options.add_session_config_entry(_DATA_FOLDER, os.fspath(folder))
        source = os.fspath(model) if isinstance(model, Path) else model.SerializeToString()
        session = runtime.InferenceSession(
            source, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        return session.run(None, dict(feeds))
    return None


def _in_evaluator(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> list[Array] | None:
    with suppress(Exception), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [np.asarray(x) for x in ReferenceEvaluator(model).run(None, dict(feeds))]
    return None


class OnnxRuntimes:
    """ONNX Runtime comes first. The evaluator stands in for it, and speaks for the standard."""

    def __init__(self, source: Any) -> None:
        is_loaded = isinstance(source, onnx.ModelProto)
        self._file = None if is_loaded else Path(source)
        self._model: onnx.ModelProto = source if is_loaded else read_model(source)
        self._stored = {x.name: x for x in self._model.graph.initializer}
        self._dtypes: dict[str, DType] = {}
        self.name = RUNTIME if _onnx_runtime() else EVALUATOR

    def whole(self, graph: Captured, inputs: Sequence[Any]) -> Whole | None:
        """None if neither runs the model."""
        given = (contents_of(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in inputs)
        feeds = dict(zip(graph.signature.names, given, strict=True))
        self._note_dtypes(graph)
        for name, found, flaw in self._whole_runs(graph, feeds):
            if found:
                arrays = map(_as_declared, found, graph.signature.outputs)
                outcome = Outcome(graph.signature.result.fill(arrays), {}, frozenset())
                return Whole(name, outcome, flaw)
        return None

    def _whole_runs(
        self, graph: Captured, feeds: Mapping[str, Array]
    ) -> Iterator[tuple[str, list[Array] | None, str]]:
        """Who ran the model, the results, and any reason to doubt them."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.ir_version = min(model.ir_version, _IR_VERSION)
        flaw = self._made_exact(model)
        yield RUNTIME, _in_runtime(model, feeds, self._file and self._file.parent), flaw
        if self._file:  # it follows a link to external data only from the model's own file
            is_same = model.graph.node == self._model.graph.node
            flaw = flaw or ("" if is_same else f"{RUNTIME} may saturate")
            yield RUNTIME, _in_runtime(self._file, feeds), flaw
        self._load_external_data(model)
        is_half = any(x.dtype == F16 for x in graph.graph.all_nodes())
        yield EVALUATOR, _in_evaluator(model, feeds), "it rounds to float16 between ops" * is_half

    def ops(self, graph: Captured) -> tuple[Captured, Sequence[SourceCall]]:
        self._note_dtypes(graph)
        return graph, pieces_of(self._model, graph)

    def is_group(self, call: SourceCall) -> bool:
        return call.op.is_group

    def buffers(self, value: Any) -> list[Node]:
        return [as_bytes(value)]

    def answers(self, call: SourceCall, operands: list[list[Array]]) -> Iterator[Answer]:
        piece: Piece = call.op
        given = {
            name: x[0].view(value.dtype)
            for name, x, value in zip(piece.inputs, operands, call.operands, strict=True)
        }
        graph = helper.make_graph(
            piece.nodes, "op", [], list(map(helper.make_empty_tensor_value_info, piece.outputs))
        )
        if len(piece.nodes) == 1 and not piece.is_group and piece.nodes[0].input[:1]:
            _round_beforehand(graph.node[0], call, given)
        graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in given.items())
        graph.initializer.extend(
            self._stored[x] for x in names_read(piece.nodes) if x in self._stored
        )
        model = helper.make_model(
            graph,
            opset_imports=piece.opsets,
            functions=self._model.functions if piece.is_group else [],
            ir_version=_IR_VERSION,
        )
        self._dtypes.update((name, x.dtype) for name, x in given.items())
        self._load_external_data(model)
        is_flawed = self._made_exact(model)
        for name, run in [(RUNTIME, _in_runtime), (EVALUATOR, _in_evaluator)][bool(is_flawed) :]:
            if found := run(model, {}):
                pairs = zip(found, call.results, strict=False)
                yield Answer(
                    name, [x.view(node_of(y).dtype) if x.dtype == y.dtype else x for x, y in pairs]
                )
                if _follows_runtime(piece, given):
                    return

    def _made_exact(self, model: onnx.ModelProto) -> str:
        flaws = [make_exact(body, self._dtypes) for body in (model.graph, *model.functions)]
        return next(filter(None, flaws), "")

    def _load_external_data(self, model: onnx.ModelProto) -> None:
        for tensor in all_tensors(model):
            if uses_external_data(tensor):
                tensor.CopyFrom(numpy_helper.from_array(array_of(tensor, self._file), tensor.name))

    def _note_dtypes(self, graph: Captured) -> None:
        self._dtypes.update(
            (name, value.dtype)
            for call in graph.calls
            for name, value in zip(call.op[0].input, call.operands, strict=False)
            if value is not None
        )


def _as_declared(result: Array, spec: Leaf) -> Array:
    """ONNX Runtime gives the bytes of float8 values."""
    dtype = getattr(spec, "dtype", "")
    return (
        result.view(numpy_dtype(dtype))
        if dtype.startswith("float8") and result.dtype == U8
        else result
    )


def _follows_runtime(piece: Piece, given: Mapping[str, Array]) -> bool:
    """Whether qcompile promises ONNX Runtime's result, even against the standard."""
    node = piece.nodes[-1]
    said = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    if node.op_type == "QuantizeLinear":
        return any(x.dtype == F16 for x in given.values()) and not said.get("precision")
    return (
        node.op_type in ("Resize", "Upsample")
        and said.get("mode", b"nearest") == b"nearest"
        and said.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        and said.get("coordinate_transformation_mode") != b"tf_crop_and_resize"
    )


def _round_beforehand(node: onnx.NodeProto, call: SourceCall, given: dict[str, Array]) -> None:
    """For an `accuracy_level`, each runtime rounds the activations in a way of its own."""
    if node.op_type == "QMoE":  # it also rounds between its two products
        return
    steps = topological(map(node_of, call.results), set(map(node_of, call.operands)))
    rounding = next((x.op for x in steps if isinstance(x.op, ops.RoundInBlocks)), None)
    remove_attribute(node, "accuracy_level")
    if rounding is not None and (x := given.get(node.input[0])) is not None:
        with np.errstate(all="ignore"):
            rounded = rounding.evaluate(Substitution({}), x.astype(F32).reshape(-1, x.shape[-1]))
        given[node.input[0]] = rounded.reshape(x.shape).astype(x.dtype)
