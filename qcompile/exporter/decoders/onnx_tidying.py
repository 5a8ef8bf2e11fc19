"""Takes out what exporters from PyTorch put between a language model's cache and its attention."""

from __future__ import annotations

from qcompile.exporter.onnx.sizes import OnnxSizes, vector_of
from qcompile.ir import build, ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Graph, Node
from qcompile.ir.types import I32, I64


def tidied(graph: Graph) -> Graph:
    sizes = OnnxSizes()

    def visit(_: Node, node: Node) -> Node:
        if isinstance(node.op, ops.MatMul):
            return _scaling_queries(node)
        if node.depends_on_input or node.is_tuple or not node.inputs:
            return node
        if node.dtype in (I32, I64) and sizes.is_derived(node):  # as picked from a whole shape
            return build.cast(
                build.reshape(vector_of((*sizes.dims(node),)), node.shape), node.dtype
            )
        return _without_mask(node)

    return graph.map_nodes(visit)


def _filling(x: Node) -> Node | None:
    """The scalar constant that it repeats."""
    while isinstance(x.op, ops.Broadcast | ops.Reshape):
        x = x.inputs[0]
    known = known_value(x) if x.type.size == 1 and not x.depends_on_input else None
    return None if known is None else build.constant(known.reshape(()))


def _without_mask(node: Node) -> Node:
    """A sequence with no padding has a mask of ones."""
    if isinstance(node.op, ops.Broadcast | ops.Reshape) or node.type.size == 1:
        return node
    fillings = list(map(_filling, node.inputs))
    if isinstance(node.op, ops.Reindex | ops.Gather) and fillings[0]:
        return build.broadcast(fillings[0], node.shape)
    if isinstance(node.op, ops.Elementwise) and not node.op.may_fail and all(fillings):
        return build.broadcast(node.op(*filter(None, fillings)), node.shape)
    for filling, other in zip(fillings, node.inputs[::-1], strict=True):
        if node.op == ops.Math("and") and filling and filling.op == build.scalar(-1, node.dtype).op:
            return build.broadcast(other, node.shape)
    return node


def _scaling_queries(node: Node) -> Node:
    """If a scale lay on the keys, each head would get its own copy of all of them."""
    queries, keys = node.inputs
    scaled = keys.inputs[0] if isinstance(keys.op, ops.Reshape) else keys
    if scaled.op != ops.Math("mul") or not scaled.depends_on_input:
        return node
    plain, factor = scaled.inputs[0], _filling(scaled.inputs[1])
    if factor is None or plain.shape != scaled.shape:
        return node
    return node.op(build.math("mul", queries, factor), build.reshape(plain, keys.shape))
