"""Selection by order."""

from __future__ import annotations

from qcompile.exporter.layers.precision import widened
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim


def top_k(x: Node, axis: int, count: Dim, *, largest: bool) -> list[Node]:
    """The values and their positions, best first."""
    last = ops.Permute((*range(axis), *range(axis + 1, x.rank), axis))
    rows = build.permute(widened(x), last.order)
    values, positions = build.results(ops.TopK(count, largest)(rows))
    return [
        build.permute(each, last.inverse.order) for each in (build.cast(values, x.dtype), positions)
    ]
