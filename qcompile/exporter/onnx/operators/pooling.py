"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.precision import widened
from qcompile.exporter.layers.statistics import first_position, mean_of
from qcompile.exporter.layers.windows import WITHIN, Windows
from qcompile.exporter.onnx.operators.geometry import Geometry, as_image, from_image, pair
from qcompile.exporter.onnx.registry import Call, translates
from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide, floor_divide, minimum
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim


def _windows(
    call: Call, image: Node, geometry: Geometry, ceil_mode: int
) -> tuple[Windows, Sequence[Dim]]:
    """Also gives the padding after the image."""
    kernel, (strides, dilations) = pair(geometry.kernel_shape, 1), geometry.steps
    before, after = geometry.padding(image, kernel)
    counts = []
    for at, span in enumerate(geometry.spans(kernel)):
        size = image.shape[at + 1] + before[at]
        rounds_up = ceil_mode and geometry.auto_pad == "NOTSET"
        count = (ceil_divide if rounds_up else floor_divide)(
            size + after[at] - span, strides[at]
        ) + 1
        # Rounding up adds no window that would start in the padding.
        counts.append(minimum(count, ceil_divide(size, strides[at])) if rounds_up else count)
        for dim in (counts[-1], image.shape[at + 1]):
            call.sizes.require(dim - 1, f"{dim} >= 1")
    return Windows(counts, kernel, strides, dilations, before), after


def _restored(pooled: Node, x: Node, channels_last: int = 0) -> Node:
    image = build.reshape(
        pooled, [dim for axis, dim in enumerate(pooled.shape) if axis not in WITHIN]
    )
    return from_image(image, x.rank, channels_last)


@translates("MaxPool")
def max_pool(
    call: Call, x: Node, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> list[Node]:
    image = as_image(widened(x))
    windows, _ = _windows(call, image, Geometry(**geometry), ceil_mode)
    values = windows.for_choosing(image, identity("max", image.dtype))
    best = build.reduce("max", values, WITHIN)
    if call.outputs > 1 and storage_order:
        raise UnsupportedError("indices in column-major order are not supported")
    places = windows.for_choosing(as_image(build.reshape(build.iota(x.type.size), x.shape)), 2**62)
    results = (build.cast(best, x.dtype), first_position(values, best, places, WITHIN))
    return [_restored(result, x) for result in results]


@translates("AveragePool")
def average_pool(
    call: Call,
    x: Node,
    *,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
    **geometry: Any,
) -> Node:
    image = as_image(widened(x), channels_last)
    windows, after = _windows(call, image, Geometry(**geometry), ceil_mode)
    counted = (windows.before, after) if count_include_pad else ((0, 0), (0, 0))
    # ONNX Runtime's kernel for codes counts even what a last window reaches past the padding.
    is_whole = count_include_pad and ceil_mode and call.name == "QLinearAveragePool"
    averages = windows.averages(image, *counted, math.prod(windows.kernel) if is_whole else None)
    return _restored(build.cast(averages, x.dtype), x, channels_last)


@translates("GlobalAveragePool GlobalMaxPool")
def global_pool(call: Call, x: Node, *, channels_last: int = 0) -> Node:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    pooled = (
        build.reduce("max", widened(x), axes) if "Max" in call.name else mean_of(widened(x), axes)
    )
    return build.cast(pooled, x.dtype)
