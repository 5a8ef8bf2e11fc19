"""torchvision's `batched_nms`, restated without its branches on the number of boxes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from qcompile.exporter.fx import markers, patches

Tensor = torch.Tensor
_OWNERS = ("torchvision.ops.boxes", "torchvision.ops")
# Up to this many, torchvision moves the classes apart, which rounds. Past it, it takes each alone.
_MOST_MOVED_BOXES = 1000


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    classes, overlap = idxs, iou_threshold  # the parameters have torchvision's names
    is_few = torch.ones_like(scores, dtype=torch.int64).sum() <= _MOST_MOVED_BOXES
    moved = boxes + (classes.to(boxes) * (markers.extreme(boxes, "max") + 1)).unsqueeze(1)
    return markers.suppress(torch.where(is_few, moved, boxes), scores, classes * ~is_few, overlap)


@contextmanager
def restated() -> Iterator[None]:
    """No mode can intercept a plain function, so it is replaced."""
    with ExitStack() as stack:
        for owner in filter(None, map(sys.modules.get, _OWNERS)):
            stack.enter_context(patches.replaced(owner, "batched_nms", _batched_nms))
        yield
