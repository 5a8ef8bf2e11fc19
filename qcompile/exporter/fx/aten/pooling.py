"""Pooling and smooth resizing. All of it works channels-last, like convolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten.contractions import per_axis
from qcompile.exporter.fx.aten.resizing import scale_factors, source_step
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.layers.filters import Filter, Widening, filtered
from qcompile.exporter.layers.precision import operand_as
from qcompile.exporter.layers.statistics import first_position
from qcompile.exporter.layers.windows import Windows, interpolated, product_of, within
from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, exact_quotient, product
from qcompile.ir.types import F32, F64, I64, DType, is_float


class _Image:
    """The operand as [N, H, W, C] or [N, D, H, W, C], even if it is 1-d or has no batch."""

    def __init__(self, call: Call, x: Node) -> None:
        self.spatial = 1 if "1d" in call.name else 3 if "3d" in call.name else 2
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
        per_axis(x, image.spatial, 1) for x in (kernel, stride or kernel, dilation)
    )
    return Windows(image.size, size, strides, dilations, per_axis(padding, image.spatial, 0))


def _largest(call: Call, image: _Image, best: Node, windows: Node, positions: Node) -> Any:
    if not isinstance(call.result, list | tuple):
        return image.restored(best)
    # Eager takes the first of equal numbers, but the last NaN.
    sign = build.where(build.math("ne", best, best), build.scalar(-1, I64), build.scalar(1, I64))
    found = first_position(windows, best, build.math("mul", positions, sign), within(windows))
    return [image.restored(best), image.restored(build.math("mul", found, sign), cast=False)]


def _positions(image: _Image) -> Node:
    size = image.pixels.shape[1:-1]
    return build.reshape(build.iota(product(size)), (1, *size, 1))


@translates(
    "max_pool1d max_pool2d max_pool2d_with_indices.default "
    "max_pool3d max_pool3d_with_indices.default",
    native="on codes",
    ignores="ceil_mode",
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
    positions = windows.for_choosing(_positions(image), 2**62)
    return _largest(call, image, windows.largest(image.pixels), values, positions)


@translates(
    "avg_pool1d avg_pool2d.default avg_pool3d.default", native="through float", ignores="ceil_mode"
)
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
    counted = windows.before if count_include_pad else [0] * len(image.size)
    return image.restored(windows.averages(image.pixels, counted, counted, divisor))


def _adaptive_windows(x: Node, size: Sequence[Dim]) -> tuple[Node, list[Node], list[Node]]:
    """The windows, which of their elements count, and how many those are along each axis."""
    masks, counts = [], []
    for at in reversed(range(len(size))):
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
        lead, trail = (1,) * (1 + 2 * at), (1,) * (2 * (len(size) - at) - 1)
        masks.append(build.reshape(build.math("lt", index, stop), (*lead, new, longest, *trail)))
        counts.append(build.reshape(build.math("sub", stop, start), (*lead, new, 1, *trail)))
    return x, masks, counts


@translates(
    "adaptive_avg_pool1d adaptive_avg_pool2d.default _adaptive_avg_pool2d.default "
    "_adaptive_avg_pool3d.default",
    native="through float",
    ignores="output_size",
)
def adaptive_avg_pool(call: Call, x: Node, size: Any) -> Node:
    image = _Image(call, x)
    windows, masks, counts = _adaptive_windows(image.pixels, image.size)
    for mask in masks:
        windows = build.where(mask, windows, build.scalar(0, windows.dtype))
    count = build.cast(product_of(counts), windows.dtype)
    sums = build.reduce("add", windows, within(windows))
    return image.restored(build.math("average", sums, count))


@translates(
    "adaptive_max_pool1d adaptive_max_pool2d.default adaptive_max_pool3d.default",
    ignores="output_size",
)
def adaptive_max_pool(call: Call, x: Node, size: Any) -> list[Node]:
    image = _Image(call, x)
    windows, positions = (
        _adaptive_windows(each, image.size)[0] for each in (image.pixels, _positions(image))
    )
    return _largest(call, image, build.reduce("max", windows, within(windows)), windows, positions)


def _has_symbolic_step(call: Call) -> bool:
    """PyTorch's decompositions would hold the step between aligned corners in a Python float."""
    sizes = (*call.examples[0].shape[2:], *call.result.shape[2:])
    return bool(call.examples[2]) and not all(isinstance(size, int) for size in sizes)


def _may_keep_size(old: Dim, factor: float | None) -> bool:
    """Whether a factor may round to no growth, where eager ignores it and copies the axis."""
    return bool(
        factor and 1 < factor < 1.5 and (not isinstance(old, int) or int(old * factor) == old)
    )


def _defeats_decomposition(call: Call) -> bool:
    sizes = map(call.sizes.dim, call.examples[0].shape[2:])
    factors = scale_factors(call, 3, call.examples[3:])
    return _has_symbolic_step(call) or any(map(_may_keep_size, sizes, factors))


def _corner_places(old: Dim, new: Dim, precision: DType) -> Node:
    step = source_step(old - 1, maximum(new - 1, 1), None, precision)
    return build.math("mul", build.cast(build.iota(new), precision), step)


@translates("upsample_bilinear2d upsample_linear1d", native="through float", ignores="output_size")
@translates("upsample_trilinear3d", ignores="output_size", when=_defeats_decomposition)
def upsample_linear(call: Call, x: Node, size: Any, align_corners: bool, *given: Any) -> Node:
    image = _Image(call, x)
    factors = [None] * (2 - image.spatial) + scale_factors(call, image.spatial, given)
    pixels = image.pixels
    for axis in range(len(image.size), 0, -1):
        old, new = pixels.shape[axis], image.size[axis - 1]
        if old == new:
            continue
        precision = F64 if pixels.dtype == F64 else F32
        steps = build.cast(build.iota(new), precision)
        if align_corners:
            real = _corner_places(old, new, precision)
        else:
            centres = build.math(
                "mul",
                build.math("add", steps, 0.5),
                source_step(old, new, factors[axis - 1], precision),
            )
            real = build.math("max", build.math("sub", centres, 0.5), 0)
            if _may_keep_size(old, factors[axis - 1]):
                real = build.where(build.math("eq", build.scalar(old, I64), new), steps, real)
        pixels = interpolated(pixels, axis, real)
    return image.restored(pixels)


@translates(
    "upsample_bicubic2d",
    ignores="output_size align_corners scale_factors scales_h scales_w",
    when=_has_symbolic_step,
)
def upsample_cubic_between_corners(call: Call, x: Node, *_: Any) -> Node:
    if not is_float(x.dtype):
        raise UnsupportedError("eager resizes bytes in fixed point; convert the image to float")
    image = _Image(call, x)
    pixels, precision = image.pixels, F64 if x.dtype == F64 else F32
    for axis in (2, 1):
        places = _corner_places(pixels.shape[axis], image.size[axis - 1], precision)
        pixels = filtered(pixels, axis, places, Filter(-0.75))
    return image.restored(pixels)


@translates("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", ignores="output_size")
def upsample_antialiased(call: Call, x: Node, size: Any, align_corners: bool, *given: Any) -> Node:
    if not is_float(x.dtype):
        raise UnsupportedError("eager resizes bytes in fixed point; convert the image to float")
    image, curve = _Image(call, x), Filter(-0.5 if "cubic" in call.name else None)
    pixels, factors = image.pixels, scale_factors(call, 2, given)
    precision = F64 if pixels.dtype == F64 else F32
    for axis in (2, 1):
        old, new, factor = pixels.shape[axis], image.size[axis - 1], factors[axis - 1]
        if old == new:
            continue
        ratio = (old, new, factor)
        if align_corners:
            ratio = ((old - 1) * minimum(new - 1, 1), maximum(new - 1, 1), None)
        steps = build.cast(build.iota(new), precision)
        centres = build.math("mul", build.math("add", steps, 0.5), source_step(*ratio, precision))
        places = build.math("sub", build.cast(centres, F64), 0.5)
        # Eager leaves an axis alone if it keeps its size, whatever the factor.
        is_kept = build.math("eq", build.scalar(old, I64), new)
        widening = Widening.between(*ratio)
        step = build.where(is_kept, build.scalar(1, F64), widening.step)
        places = build.where(is_kept, build.cast(steps, F64), places)
        widening = replace(widening, step=step)
        pixels = filtered(pixels, axis, places, curve, widening, inside_only=True)
    return image.restored(pixels)
