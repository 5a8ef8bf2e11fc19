"""Ops with subgraphs."""

from __future__ import annotations

from functools import partial

import onnx

from qcompile.exporter.layers.control_flow import conditional
from qcompile.exporter.onnx.registry import Call, translates
from qcompile.exporter.onnx.values import Value, node_of, typed
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import DType


@translates("If")
def if_(
    call: Call, condition: Node, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value]:
    if (known := build.value_of(call.sizes.settled(condition))) is not None:
        return call.inline(then_branch if known.item() else else_branch)
    dtypes: list[DType] = []

    def translated(branch: onnx.GraphProto) -> list[Node]:
        values = call.inline(branch)
        dtypes[:] = (value.dtype for value in values)
        return list(map(node_of, values))

    branches = [partial(translated, branch) for branch in (then_branch, else_branch)]
    results = conditional(call.sizes, condition, branches, lambda x: call.sizes.dims(x)[0])
    return list(map(typed, results, dtypes))
