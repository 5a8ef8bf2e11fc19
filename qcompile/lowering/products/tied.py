"""A table that is also a product's weights is read from their packed form, and so stored once."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.types import is_same_array
from qcompile.lowering.products.problem import Shared

_SMALLEST_BYTES = 1 << 16


def read_tables_from_weights(model: Graph, shared: Shared) -> Graph:
    def from_weights(table: Node) -> Node | None:
        values = build.value_of(table)
        if values is None or values.ndim != 2 or values.nbytes < _SMALLEST_BYTES:
            return None
        found = (read for matrix, read in shared.packed if is_same_array(matrix.T, values))
        return next((build.permute(read(), (1, 0)) for read in found), None)

    lookups = (x for x in model.all_nodes() if x.op == ops.Gather(0))
    if not (tied := {x: table for x in lookups if (table := from_weights(x.inputs[0]))}):
        return model

    def visit(old: Node, node: Node) -> Node:
        node = node.with_inputs(tied[old], *node.inputs[1:]) if old in tied else node
        shared.stored.update([node] * (old in shared.stored))
        return node

    return model.map_graphs(lambda graph: graph.map_nodes(visit))
