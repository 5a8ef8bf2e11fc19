"""Non-max suppression."""

from __future__ import annotations

import math

from qcompile.exporter.layers.control.loops import row_of
from qcompile.exporter.layers.control.suppression import survivors
from qcompile.exporter.layers.indexing import positions
from qcompile.exporter.layers.selection import top_k
from qcompile.exporter.onnx.registry import Call, translates
from qcompile.ir import build
from qcompile.ir.arithmetic import maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL, F32, I64


def _corners(boxes: Node, *, centred: bool) -> list[Node]:
    a, b, c, d = (row_of(boxes, at, boxes.rank - 1) for at in range(4))
    if centred:
        pairs = [(a, build.math("mul", c, 0.5)), (b, build.math("mul", d, 0.5))]
        return [build.math(name, *pair) for name in ("sub", "add") for pair in pairs]
    return [build.math(name, *pair) for name in ("min", "max") for pair in ((a, c), (b, d))]


@translates("NonMaxSuppression")
def suppress(
    call: Call,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least: Node | None = None,
    *,
    center_point_box: int = 0,
) -> Node:
    """Only the boxes above the least score are sorted."""
    sizes, (batch, classes, count) = call.sizes, scores.shape
    for have, want in zip(boxes.shape, (batch, count, 4), strict=True):
        sizes.require_equal(have, want)
    rows, groups = build.reshape(scores, (batch * classes, count)), batch * classes
    floor = build.reshape(least, ()) if least else build.scalar(-math.inf, F32)
    if least:
        is_above = build.math("lt", floor, rows)
        rows = build.where(is_above, rows, floor)
        longest = build.reduce("max", build.reduce("add", build.cast(is_above, I64), [1]), [0])
        count = minimum(sizes.measure(build.math("max", build.reshape(longest, ()), 0)), count)
    ranked, order = top_k(rows, 1, count, largest=True)
    image = build.math("floor_div", build.iota(groups, 0, 2), classes)
    picks, is_real = survivors(
        sizes,
        _corners(build.gather(boxes, 0, [image, order]), centred=bool(center_point_box)),
        build.math("lt", floor, ranked) if least else build.full(ranked.shape, 1, BOOL),
        build.reshape(overlap, ()) if overlap else build.scalar(0, F32),
        maximum(sizes.dims(most)[0], 0) if most else 0,
    )
    found = positions(sizes, is_real)
    group = build.math("floor_div", found, picks.shape[1])
    box = build.gather(order, 0, [group, build.gather(build.flatten(picks), 0, [found])])
    columns = (build.math("floor_div", group, classes), build.math("mod", group, classes), box)
    return build.concat([build.along(x, 0, 2) for x in columns], 1)
