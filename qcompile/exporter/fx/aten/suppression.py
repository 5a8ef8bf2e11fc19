"""torchvision's non-max suppression."""

from __future__ import annotations

import numpy as np

from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.layers.control.loops import row_of
from qcompile.exporter.layers.control.suppression import survivors
from qcompile.exporter.layers.precision import widened
from qcompile.exporter.layers.selection import top_k
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL


@translates("torchvision::nms")
def suppress(call: Call, boxes: Node, scores: Node, overlap: float) -> Node:
    return suppress_by_class(call, boxes, scores, None, overlap)


@translates("qcompile::suppress")
def suppress_by_class(
    call: Call, boxes: Node, scores: Node, classes: Node | None, overlap: float
) -> Node:
    count = scores.shape[0]
    call.sizes.require_equal(boxes.shape[0], count)
    _, order = top_k(scores, 0, count, largest=True)
    ranks = [build.along(order, 1, 2)]
    ranked = build.gather(widened(boxes), 0, ranks)
    corners = [row_of(ranked, at, 2) for at in range(4)]
    # torchvision compares with the threshold in double, which is as if it were rounded down.
    limit = ranked.dtype.type(overlap)
    limit = np.nextafter(limit, -np.inf) if float(limit) > overlap else limit
    everything, threshold = build.full((1, count), 1, BOOL), build.scalar(limit, ranked.dtype)
    labels = classes and build.gather(classes, 0, ranks)
    picks, _ = survivors(call.sizes, corners, everything, threshold, count, labels)
    return build.gather(order, 0, [build.flatten(picks)])
