"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from qcompile.exporter.layers.norms import norm_of
from qcompile.exporter.layers.patches import folded
from qcompile.exporter.layers.precision import widened
from qcompile.exporter.layers.statistics import first_position, mean_of
from qcompile.exporter.layers.windows import Windows, within
from qcompile.exporter.onnx.operators.geometry import Geometry, as_image, from_image
from qcompile.exporter.onnx.registry import Call, translates
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, floor_divide, minimum
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import expect


def _windows(
    call: Call, image: Node, attributes: dict[str, Any], ceil_mode: int
) -> tuple[Windows, Sequence[Dim]]:
    """Also gives the padding after the image."""
    geometry = Geometry(image.rank - 2, **attributes)
    kernel, (strides, dilations) = geometry.per_axis(geometry.kernel_shape, 1), geometry.steps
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
        pooled, [dim for axis, dim in enumerate(pooled.shape) if axis not in within(pooled)]
    )
    return from_image(image, x.rank, channels_last)


@translates("MaxPool")
def max_pool(
    call: Call, x: Node, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> list[Node]:
    image = as_image(widened(x))
    windows, _ = _windows(call, image, geometry, ceil_mode)
    values = windows.for_choosing(image, identity("max", image.dtype))
    best = windows.largest(image)
    places = windows.for_choosing(as_image(build.reshape(build.iota(x.type.size), x.shape)), 2**62)
    found = first_position(values, best, places, within(values))
    if storage_order:
        order = (0, 1, *reversed(range(2, x.rank)))
        numbers = build.reshape(build.iota(x.type.size), [x.shape[axis] for axis in order])
        found = build.math("min", found, x.type.size - 1)
        found = build.gather(build.flatten(build.permute(numbers, order)), 0, [found])
    return [_restored(result, x) for result in (build.cast(best, x.dtype), found)]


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
    windows, after = _windows(call, image, geometry, ceil_mode)
    counted = (windows.before, after) if count_include_pad else ([0] * len(after), [0] * len(after))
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


@translates("LpPool")
def norm_pool(call: Call, x: Node, *, ceil_mode: int = 0, p: int = 2, **geometry: Any) -> Node:
    expect(p > 0, "p must be positive")
    image = as_image(widened(x))
    terms = _windows(call, image, geometry, ceil_mode)[0].for_adding(image)
    return _restored(build.cast(norm_of(terms, p, within(terms)), x.dtype), x)


@translates("GlobalLpPool")
def global_norm_pool(call: Call, x: Node, *, p: int = 2) -> Node:
    expect(p > 0, "p must be positive")
    return build.cast(norm_of(widened(x), p, range(2, x.rank)), x.dtype)


@translates("MaxUnpool")
def max_unpool(
    call: Call, x: Node, indices: Node, given: Node | None = None, **attributes: Any
) -> Node:
    """The indices count within the result, as in ONNX Runtime, whatever its shape."""
    geometry = Geometry(x.rank - 2, **attributes)
    kernel = geometry.per_axis(geometry.kernel_shape, 1)
    axes = zip(x.shape[2:], geometry.steps[0], kernel, *geometry.padding(x, kernel), strict=True)
    image = [(size - 1) * step + span - before - after for size, step, span, before, after in axes]
    shape = [*x.shape[:2], *image] if given is None else call.sizes.dims(given)
    places = build.checked(build.flatten(indices), product(shape), wrap=False)
    zeros = build.full((product(shape),), 0, x.dtype)
    return build.reshape(ops.Scatter(0)(zeros, build.reshape(x, places.shape), places), shape)


@translates("Col2Im")
def columns_to_image(call: Call, x: Node, size: Node, block: Node, **attributes: Any) -> Node:
    image = call.sizes.dims(size)
    geometry = Geometry(len(image), **attributes)
    kernel = geometry.per_axis(call.sizes.integers(block, "the block shape"), 1)
    before, after = geometry.padding(x, kernel)
    sums = folded(call.sizes, widened(x), image, kernel, *geometry.steps, [*before, *after])
    return build.cast(sums, x.dtype)
