"""Stores a table of 4-bit codes two to a byte."""

from __future__ import annotations

from collections.abc import Sequence

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.types import I8, U8, Array, is_same_array

_SMALLEST_BYTES = 1 << 16
_VECTOR = 32


def pack_table(node: Node, weights: Sequence[Array]) -> Node | None:
    """A row's first half goes in the low bits and its second in the high, so each is one run.

    A table that is among the `weights` is left, to be read from those.
    """
    if node.op != ops.Gather(0) or len(node.inputs) != 2 or node.dtype not in (U8, I8):
        return None
    table, offset = build.value_of(node.inputs[0]), 8 if node.dtype == I8 else 0
    if (
        table is None
        or table.ndim != 2
        or table.size < _SMALLEST_BYTES
        or table.shape[1] % (2 * _VECTOR)
    ):
        return None
    if table.min() < -offset or table.max() > 15 - offset:
        return None
    if any(is_same_array(matrix.T, table) for matrix in weights):
        return None
    unsigned, half = (table + offset).view(U8), table.shape[1] // 2
    packed = unsigned[:, :half] | unsigned[:, half:] << 4
    if packed.max() <= 15:  # it would be packed again and again
        return None
    rows = node.with_inputs(build.constant(packed), node.inputs[1])
    halves = [build.math("and", rows, 15), build.math("shift_right", rows, 4)]
    codes = build.cast(build.concat(halves, node.rank - 1), node.dtype)
    return build.math("sub", codes, offset) if offset else codes


def weight_codes(graph: Graph) -> list[Array]:
    """The constant matrices that matmuls take, as they are or dequantized."""
    found = []
    for node in graph.all_nodes():
        if isinstance(node.op, ops.MatMul):
            codes = node.inputs[1]
            while isinstance(codes.op, ops.Cast | ops.Dequantize):
                codes = codes.inputs[0]
            found += [codes.op.value] if isinstance(codes.op, ops.Constant) else []
    return found
