"""The grouped products of a mixture of experts."""

from __future__ import annotations

from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.layers.control.experts import by_runs
from qcompile.exporter.layers.control.loops import row_of
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.products import matmul_of
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import I64
from qcompile.ir.views import unrounded


@translates("_grouped_mm qcompile::grouped transformers::grouped_mm_fallback", ignores="out_dtype")
def grouped(
    call: Call,
    rows: Node,
    weights: Node,
    ends: Node | None = None,
    bias: Node | None = None,
    *_: Any,
) -> Node:
    """Rows after the last end give zeros."""
    if bias is not None:
        raise UnsupportedError("a bias is not supported")
    if ends is None:
        return build.cast(matmul_of(single(rows), single(weights)), call.dtype)
    if (rows.rank, weights.rank) != (2, 3):
        raise UnsupportedError("only runs of rows, with one matrix for each, are supported")

    # Routes see only what lies within an expert: any rounding, and the weights as they are stated.
    rounding = rows.op if isinstance(rows.op, ops.RoundInBlocks) else None
    rows = rows.inputs[0] if rounding else rows
    is_stated = weights.op == ops.Permute((0, 2, 1)) and isinstance(
        unrounded(weights.inputs[0]).op, ops.DecodeWeights
    )

    def expert(number: int, own: Node) -> Node:
        matrix = row_of(weights.inputs[0] if is_stated else weights, number)
        matrix = build.permute(matrix, (1, 0)) if is_stated else matrix
        return matmul_of(rounding(own) if rounding else own, single(matrix))

    sums = by_runs(call.sizes, single(rows), ends, expert)
    last = build.cast(row_of(ends, ends.shape[0] - 1), I64)
    is_used = build.math("lt", build.iota(rows.shape[0], 0, 2), last)
    return build.cast(build.where(is_used, sums, build.scalar(0, sums.dtype)), call.dtype)
