"""Embedding bags."""

from __future__ import annotations

from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.layers.precision import widened
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import I64

_SUM, _MEAN = 0, 1


def _spans(offsets: Node, count: Dim, has_end: bool) -> tuple[Node, Node]:
    """Offsets that pass the end, or that decrease, are out of range."""
    edges = build.checked(offsets, count + 1, wrap=False)
    edges = edges if has_end else build.concat([edges, build.full((1,), count, I64)], 0)
    starts, stops = (build.take_slice(edges, 0, at, edges.shape[0] - 1) for at in (0, 1))
    lengths = build.checked(build.math("sub", stops, starts), count + 1, wrap=False)
    return starts, build.math("min", build.math("add", starts, lengths), count)


@translates("qcompile::sum_bags")
def sum_bags(call: Call, rows: Node, offsets: Node, has_end: bool) -> Node:
    return ops.SumSegments()(rows, *_spans(offsets, rows.shape[0], has_end))


@translates(
    "embedding_bag _embedding_bag.default _embedding_bag_forward_only.default",
    ignores="scale_grad_by_freq sparse",
)
def embedding_bag(
    call: Call,
    table: Node,
    indices: Node,
    offsets: Node,
    _: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Node | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> list[Any]:
    if mode not in (_SUM, _MEAN):
        raise UnsupportedError("only sums and means are supported")
    rows = widened(build.gather(table, 0, [build.checked(indices, table.shape[0], wrap=False)]))
    rows = rows if weights is None else build.math("mul", rows, widened(build.along(weights, 0, 2)))
    starts, stops = _spans(offsets, indices.shape[0], has_end)
    counts = build.math("sub", stops, starts)
    # The private forms take -1 for no padding, and the public one for the last row.
    if padding is not None and (padding >= 0 or call.name == "embedding_bag"):
        row = padding if padding >= 0 else table.shape[0] + padding
        is_kept = build.along(build.math("ne", indices, row), 0, 2)
        rows = build.where(is_kept, rows, build.scalar(0, rows.dtype))
        counts = build.flatten(ops.SumSegments()(build.cast(is_kept, rows.dtype), starts, stops))
    sums = ops.SumSegments()(rows, starts, stops)
    if mode == _MEAN:
        counts = build.math("max", counts, 1)
        sums = build.math("average", sums, build.cast(build.along(counts, 0, 2), sums.dtype))
    return [build.cast(sums, table.dtype), None, None, None]
