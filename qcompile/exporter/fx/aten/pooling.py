"""Pooling and linear resizing. All of it works channels-last, like convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qcompile.exporter.fx.aten.contractions import as_pair
from qcompile.exporter.fx.aten.resizing import scale_factors, source_step
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.layers.precision import operand_as
from qcompile.exporter.layers.statistics import first_position
from qcompile.exporter.layers.windows import WITHIN, Windows, interpolated
from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide, maximum
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, exact_quotient
from qcompile.ir.types import F32, F64, I64


class _Image:
    """The operand as [N, H, W, C], whether the op is 1-d or 2-d, batched or not."""

    def __init__(self, call: Call, x: Node) -> None:
        self.spatial = 1 if "1d" in call.name else 2
        self._call, self._ones = call, (1,) * (2 - self.spatial)
        self._example = call.result[0] if isinstance(call.result, list | tuple) else call.result
        self._shape = tuple(map(call.sizes.dim, self._example.shape))
        self.size = (*self._ones, *self._shape[-self.spatial :])
        for dim in (*self.size, *x.shape[-self.spatial :]):
            call.sizes.require(dim - 1, f"{dim} >= 1")
        self.pixels = self.of(operand_as(x, x.dtype))
        self._dtype = x.dtype

    def of(self, x: Node) -> Node:
        last = build.to_channels_last(
            build.reshape(x, (1,) * (self.spatial + 2 - x.rank) + x.shape)
        )
        return build.reshape(last, (last.shape[0], *self._ones, *last.shape[1:]))

    def restored(self, pixels: Node, *, cast: bool = True) -> Node:
        pixels = build.cast(pixels, self._dtype) if cast else pixels
        pixels = build.reshape(
            pixels, (pixels.shape[0], *self._shape[-self.spatial :], pixels.shape[-1])
        )
        return build.reshape(build.to_channels_first(pixels), self._shape)


def _windows(
    image: _Image,
    kernel: Sequence[Dim],
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
) -> Windows:
    size, strides, dilations = (
        as_pair(x, image.spatial, 1) for x in (kernel, stride or kernel, dilation)
    )
    return Windows(image.size, size, strides, dilations, as_pair(padding, image.spatial, 0))


def _largest(call: Call, image: _Image, windows: Node, positions: Node) -> Any:
    best = build.reduce("max", windows, WITHIN)
    if not isinstance(call.result, list | tuple):
        return image.restored(best)
    # Eager takes the first of equal numbers, but the last NaN.
    sign = build.where(build.math("ne", best, best), build.scalar(-1, I64), build.scalar(1, I64))
    found = first_position(windows, best, build.math("mul", positions, sign), WITHIN)
    return [image.restored(best), image.restored(build.math("mul", found, sign), cast=False)]


def _positions(image: _Image) -> Node:
    _, height, width, _ = image.pixels.shape
    return build.reshape(build.iota(height * width), (1, height, width, 1))


@translates(
    "max_pool1d max_pool2d max_pool2d_with_indices.default", native="on codes", ignores="ceil_mode"
)
def max_pool(
    call: Call,
    x: Node,
    kernel: Sequence[Dim],
    stride: Sequence[Dim] = (),
    padding: Sequence[Dim] = (0,),
    dilation: Sequence[Dim] = (1,),
    *_: Any,
) -> Any:
    image = _Image(call, x)
    windows = _windows(image, kernel, stride, padding, dilation)
    values = windows.for_choosing(image.pixels, identity("max", image.pixels.dtype))
    return _largest(call, image, values, windows.for_choosing(_positions(image), 2**62))


@translates("avg_pool1d avg_pool2d.default", native="through float", ignores="ceil_mode")
def avg_pool(
    call: Call,
    x: Node,
    kernel: Sequence[Dim],
    stride: Sequence[Dim] = (),
    padding: Sequence[Dim] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Node:
    image = _Image(call, x)
    windows = _windows(image, kernel, stride, padding, (1,))
    counted = windows.before if count_include_pad else (0, 0)
    return image.restored(windows.averages(image.pixels, counted, counted, divisor))


def _adaptive_windows(x: Node, size: Sequence[Dim]) -> tuple[Node, list[Node], list[Node]]:
    """The windows, which of their elements count, and how many those are along each axis."""
    masks, counts = [], []
    for at in (1, 0):
        old, new = x.shape[at + 1], size[at]
        if (length := exact_quotient(old, new)) is not None:
            x = build.reshape(x, (*x.shape[: at + 1], new, length, *x.shape[at + 2 :]))
            counts.append(build.scalar(length, I64))
            continue
        longest = ceil_divide(old, new) + 1
        scaled = build.math("mul", build.iota(new, 0, 2), old)
        start = build.math("floor_div", scaled, new)
        stop = build.math("floor_div", build.math("add", scaled, old + new - 1), new)
        index = build.math("add", start, build.iota(longest, 1, 2))
        x = build.gather(
            x,
            at + 1,
            [build.checked(build.math("min", index, build.math("sub", stop, 1)), old, wrap=False)],
        )
        lead, trail = (1,) * (1 + 2 * at), (1,) * (3 - 2 * at)
        masks.append(build.reshape(build.math("lt", index, stop), (*lead, new, longest, *trail)))
        counts.append(build.reshape(build.math("sub", stop, start), (*lead, new, 1, *trail)))
    return x, masks, counts


@translates(
    "adaptive_avg_pool1d adaptive_avg_pool2d.default _adaptive_avg_pool2d.default",
    native="through float",
    ignores="output_size",
)
def adaptive_avg_pool(call: Call, x: Node, size: Any) -> Node:
    image = _Image(call, x)
    windows, masks, counts = _adaptive_windows(image.pixels, image.size)
    for mask in masks:
        windows = build.where(mask, windows, build.scalar(0, windows.dtype))
    count = build.cast(build.math("mul", *counts), windows.dtype)
    return image.restored(build.math("average", build.reduce("add", windows, WITHIN), count))


@translates("adaptive_max_pool1d adaptive_max_pool2d.default", ignores="output_size")
def adaptive_max_pool(call: Call, x: Node, size: Any) -> list[Node]:
    image = _Image(call, x)
    windows, positions = (
        _adaptive_windows(each, image.size)[0] for each in (image.pixels, _positions(image))
    )
    return _largest(call, image, windows, positions)


@translates("upsample_bilinear2d upsample_linear1d", native="through float", ignores="output_size")
def upsample_linear(call: Call, x: Node, size: Any, align_corners: bool, *given: Any) -> Node:
    image = _Image(call, x)
    factors = [None] * (2 - image.spatial) + scale_factors(call, image.spatial, given)
    pixels = image.pixels
    for axis in (2, 1):
        old, new = pixels.shape[axis], image.size[axis - 1]
        if old == new:
            continue
        precision = F64 if pixels.dtype == F64 else F32
        steps = build.cast(build.iota(new), precision)
        if align_corners:
            real = build.math(
                "mul", steps, source_step(old - 1, maximum(new - 1, 1), None, precision)
            )
        else:
            centres = build.math(
                "mul",
                build.math("add", steps, 0.5),
                source_step(old, new, factors[axis - 1], precision),
            )
            real = build.math("max", build.math("sub", centres, 0.5), 0)
        pixels = interpolated(pixels, axis, real)
    return image.restored(pixels)
