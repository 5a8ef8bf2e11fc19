"""Nearest and linear resizing."""

from __future__ import annotations

import math

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.precision import widened
from qcompile.exporter.layers.windows import interpolated
from qcompile.exporter.onnx.operators.shapes import Axes
from qcompile.exporter.onnx.registry import Call, axis_of, translates
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import maximum, scaled
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, exact_quotient
from qcompile.ir.types import F32, F64, I64, expect, is_float

# Pairs of modes in which resizing by a whole factor repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


@translates("Resize", ignores="region cubic_coeff_a exclude_outside extrapolation_value")
def resize(
    call: Call,
    x: Node,
    region: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Axes = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    if mode not in ("nearest", "linear") or antialias or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedError(
            "only nearest and linear resizing are supported, with no antialiasing and no kept "
            "aspect ratio"
        )
    if mode == "linear" and not is_float(x.dtype):
        raise UnsupportedError("linear resizing needs floats; dequantize first")
    chosen = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    targets: list[tuple[Dim, float | None]]
    if sizes is not None and sizes.type.size != 0:
        targets = [(size, None) for size in call.sizes.dims(sizes)]
    else:
        assert scales is not None
        factors = call.sizes.constant(scales, "the scales").tolist()
        expect(all(0 < factor < math.inf for factor in factors), f"cannot resize by {factors}")
        targets = [
            (scaled(x.shape[a], f, single=True), f) for a, f in zip(chosen, factors, strict=True)
        ]

    # Images are resized channels-last, as they are convolved.
    order = (0, 2, 3, 1) if x.rank == 4 else tuple(range(x.rank))
    result = build.permute(widened(x) if mode == "linear" else x, order)
    for given, (new, factor) in sorted(
        zip(chosen, targets, strict=True), key=lambda pair: -pair[0]
    ):
        axis, old = order.index(given), x.shape[given]
        times = exact_quotient(new, old)
        is_whole = times is not None and factor in (None, times)
        if is_whole and times == 1 and not coordinate_transformation_mode.startswith("tf_"):
            continue
        if (
            times
            and is_whole
            and mode == "nearest"
            and (coordinate_transformation_mode, nearest_mode) in _REPEATING
        ):
            result = ops.Repeat(axis, times)(result)
            continue
        places = build.math("max", _places(old, new, factor, coordinate_transformation_mode), 0)
        if mode == "linear":
            result = interpolated(result, axis, places)
        else:
            index = build.math("min", build.cast(_rounded(places, nearest_mode), I64), old - 1)
            result = build.gather(
                result, axis, [build.checked(precomputed(index), old, wrap=False)]
            )
    return build.permute(build.cast(result, x.dtype), ops.Permute(order).inverse.order)


def _places(old: Dim, new: Dim, factor: float | None, mode: str) -> Node:
    """Where in the input each output lies."""
    steps = build.cast(build.iota(new), F64)
    if mode == "align_corners":
        return build.math("div", build.math("mul", steps, old - 1), maximum(new - 1, 1))

    def shrunk(x: Node) -> Node:
        if factor is None:
            return build.math("div", build.math("mul", x, old), new)
        # The factor is a float32, and so is the quotient in every runtime.
        return build.cast(build.math("div", build.cast(x, F32), factor), F64)

    if mode == "asymmetric":
        return shrunk(steps)
    centres = shrunk(build.math("add", steps, 0.5))
    if mode == "tf_half_pixel_for_nn":
        return centres
    places = build.math("sub", centres, 0.5)
    if mode == "half_pixel_symmetric":
        unused = build.math("sub", old, shrunk(build.scalar(new, F64)))
        return build.math("add", places, build.math("mul", unused, 0.5))
    if mode == "pytorch_half_pixel":
        return build.where(
            build.math("lt", 1, build.scalar(new, I64)), places, build.scalar(0, F64)
        )
    if mode != "half_pixel":
        raise UnsupportedError(f"the coordinate transformation {mode!r} is not supported")
    return places


def _rounded(places: Node, mode: str) -> Node:
    function, offset = {
        "floor": ("floor", 0.0),
        "ceil": ("ceil", 0.0),
        "round_prefer_floor": ("ceil", -0.5),
        "round_prefer_ceil": ("floor", 0.5),
    }[mode]
    return build.math(function, build.math("add", places, offset))
