"""onnx's standard backend interface. Pass this module to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import helper
from onnx.backend import base

from qcompile.errors import InputError
from qcompile.session.session import InferenceSession

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session, self._names = session, [x.name for x in session.get_inputs()]
        self._result = base.namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list of arrays, a dict of them, or one array."""
        return self._result(*self._session.run(None, _feeds(self._names, inputs)))


def _feeds(names: list[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes the inputs {names}, but got {len(values)}")
    return dict(zip(names, values, strict=True))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model's ops compile shows only in `prepare` and `run`."""
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    if not supports_device(device):
        raise InputError(f"qcompile's ONNX backend runs on the CPU, not on {device!r}")
    try:
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    except (EncodeError, ValueError):
        raise InputError("the model is over 2 GiB; save its weights as external data") from None
    return _Prepared(InferenceSession(source))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """The op is that of `opset_version`, or else of the newest opset."""
    given = _feeds([name for name in node.input if name], inputs)
    feeds = {name: np.asarray(x) for name, x in given.items()}
    graph = helper.make_graph(
        [node],
        "node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    for output, (dtype, _) in zip(graph.output, outputs_info or (), strict=False):
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    opsets = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports))
    return run_model(model, feeds, device)
