"""Keeps float32 between float16 ops, as ONNX Runtime does on a CPU.

Models are tested there, and rely on it: the square of 300 is infinite in float16.
"""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.types import F16, F32

_CASTS = ("Cast", "CastLike")


def without_inner_rounding(model: Graph) -> Graph:
    is_half = any(node.op == ops.Cast(F16) for node in model.all_nodes())
    return model.map_graphs(_unrounded) if is_half else model


def _unrounded(graph: Graph) -> Graph:
    wide: dict[Node, Node] = {}  # for a float16 node, its values before they were rounded

    def visit(_: Node, node: Node) -> Node:
        op = node.op
        if op == ops.Cast(F16):
            wide[node] = build.cast(node.inputs[0], F32)
        elif isinstance(op, ops.Cast) and (operand := node.inputs[0]) in wide:
            is_asked_for = operand.origin.op in _CASTS and node.origin.op in _CASTS  # a round trip
            # It has a kernel for float16, and a rounding here can change a code.
            is_asked_for |= node.origin.op == "QuantizeLinear"
            return node if is_asked_for else build.cast(wide[operand], node.dtype)
        elif isinstance(op, ops.Move | ops.Concat | ops.Where | ops.Scatter) and any(
            x in wide for x in node.inputs
        ):
            wide[node] = op(
                *(wide.get(x) or (build.cast(x, F32) if x.dtype == F16 else x) for x in node.inputs)
            )
        return node

    return graph.map_nodes(visit)
