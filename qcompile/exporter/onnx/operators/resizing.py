"""Resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Literal

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.filters import Filter, Widening, filtered
from qcompile.exporter.layers.precision import widened
from qcompile.exporter.layers.windows import interpolated
from qcompile.exporter.onnx.operators.quantization import dequantized, quantized
from qcompile.exporter.onnx.operators.shapes import Axes
from qcompile.exporter.onnx.registry import Call, axis_of, translates
from qcompile.exporter.onnx.values import node_of
from qcompile.exporter.sizes import static
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import maximum, scaled
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, exact_quotient
from qcompile.ir.types import F32, F64, I8, I64, U8, expect, is_float

# Pairs of modes in which resizing by a whole factor repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", ""),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
_Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
# The empty one is ONNX Runtime's name for opset 10's: up on an axis that shrinks, and else down.
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", ""]
_TIE = 1e-6  # ONNX Runtime takes a place this near to a half for a tie
_MOST_PLACES = 2**24  # float32 cannot count further


@translates("Resize")
def resize(
    call: Call,
    x: Node,
    region: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: int = 0,
    axes: Axes = None,
    coordinate_transformation_mode: _Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
) -> Node:
    on_codes = mode != "nearest" and not is_float(x.dtype)
    if on_codes and x.dtype not in (U8, I8):
        raise UnsupportedError(f"{mode} resizing needs floats or 8-bit codes, not {x.dtype.name}")
    chosen = [axis_of(axis, x.rank) for axis in axes or range(x.rank)]
    expect(len(set(chosen)) == len(chosen), f"the axes {axes} name one axis twice")
    olds = [x.shape[axis] for axis in chosen]
    targets = _targets(call, olds, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"

    # Images are resized channels-last, as they are convolved.
    order = (0, 2, 3, 1) if x.rank == 4 else tuple(range(x.rank))
    one, outside = build.scalar(1, F32), []
    real = dequantized(x, one, None) if on_codes else x if mode == "nearest" else widened(x)
    result = build.permute(real, order)
    for given, (new, factor) in sorted(
        zip(chosen, targets, strict=True), key=lambda pair: -pair[0]
    ):
        axis, old = order.index(given), x.shape[given]
        times = exact_quotient(new, old)
        is_whole = times is not None and factor in (None, times)
        # ONNX Runtime copies a tensor whose shape stays, or with antialiasing any such axis.
        pairs = (
            [(old, new)] if antialias else [(a, b) for a, (b, _) in zip(olds, targets, strict=True)]
        )
        if not crops and ((is_whole and times == 1) or all(a == b for a, b in pairs)):
            continue
        if (
            times
            and is_whole
            and mode == "nearest"
            and (coordinate_transformation_mode, nearest_mode) in _REPEATING
        ):
            result = ops.Repeat(axis, times)(result)
            continue
        if isinstance(new, int) and new > _MOST_PLACES:
            raise UnsupportedError(f"an axis may be resized to at most {_MOST_PLACES:,} elements")
        if crops:
            if region is None or region.type.size != 2 * len(chosen):
                raise UnsupportedError("roi must have two ends for each axis")
            ends = build.take_slice(build.cast(region, F32), 0, chosen.index(given), 2, len(chosen))
            known = build.value_of(call.sizes.settled(ends))
            if old == new and known is not None and known.tolist() == [0, 1]:
                continue
            places = _cropped_places(old, new, ends)
            inside = build.math("min", build.math("max", places, 0), old - 1)
            outside.append(build.along(build.math("ne", inside, places), axis, x.rank))
            places = build.where(build.math("eq", inside, inside), inside, build.scalar(0, F64))
        else:
            places = _places(old, new, factor, coordinate_transformation_mode)
            if factor is None and coordinate_transformation_mode == "tf_half_pixel_for_nn":
                places = _unless_equal([(old, new)], places)
            elif factor is not None and 1 < factor < 2:
                places = _unless_equal(pairs, places)
        if mode == "cubic" or (antialias and mode == "linear"):
            curve = Filter(cubic_coeff_a if mode == "cubic" else None)
            widening = Widening.between(old, new, factor) if antialias else None
            result = filtered(
                result, axis, places, curve, widening, inside_only=bool(exclude_outside)
            )
            continue
        places = build.math("max", places, 0)
        if mode == "linear":
            result = interpolated(result, axis, places)
        else:
            rounding = nearest_mode or ("ceil" if factor and factor < 1 else "floor")
            index = build.math("min", build.cast(_rounded(places, rounding), I64), old - 1)
            result = build.gather(
                result, axis, [build.checked(precomputed(index), old, wrap=False)]
            )
    for mask in outside:
        result = build.where(mask, build.scalar(extrapolation_value, result.dtype), result)
    result = node_of(quantized(result, one, None, x.dtype)) if on_codes else result
    return build.permute(build.cast(result, x.dtype), ops.Permute(order).inverse.order)


def _targets(
    call: Call, olds: Sequence[Dim], scales: Node | None, sizes: Node | None, policy: str
) -> list[tuple[Dim, float | None]]:
    """For each axis, its new size and the factor, if one was given."""
    given = [x for x in (scales, sizes) if x is not None and x.type.size != 0]
    fits = len(given) == 1
    expect(fits, "either scales or sizes must be given, but not both")
    if given[0] is scales:
        factors = call.sizes.constant(scales, "the scales").tolist()
        expect(all(0 < factor < math.inf for factor in factors), f"cannot resize by {factors}")
        return [(scaled(old, f, single=True), f) for old, f in zip(olds, factors, strict=True)]
    news = call.sizes.dims(given[0])
    if policy == "stretch":
        return [(size, None) for size in news]
    return _in_proportion(olds, news, policy)


def _in_proportion(
    olds: Sequence[Dim], limits: Sequence[Dim], policy: str
) -> list[tuple[Dim, float | None]]:
    old, new = (
        np.array([static(size, "each size, to keep the aspect ratio,") for size in sizes], F32)
        for sizes in (olds, limits)
    )
    factor = {"not_larger": min, "not_smaller": max}[policy](new / old)
    return [(math.floor(float(size) + 0.5), float(factor)) for size in factor * old]


def _cropped_places(old: Dim, new: Dim, ends: Node) -> Node:
    """In float32, as ONNX Runtime has it, since the last bit decides what lies outside."""
    start, stop = (build.take_slice(ends, 0, at, 1) for at in (0, 1))
    steps = build.math("mul", build.cast(build.iota(new), F32), build.math("sub", stop, start))
    offsets = build.math("div", build.math("mul", steps, old - 1), maximum(new - 1, 1))
    places = build.math("add", build.math("mul", start, old - 1), offsets)
    middle = build.math("mul", build.math("add", start, stop), build.scalar(old - 1, F32))
    is_single = build.math("eq", build.scalar(new, I64), 1)
    return build.cast(build.where(is_single, build.math("mul", middle, 0.5), places), F64)


def _places(old: Dim, new: Dim, factor: float | None, mode: str) -> Node:
    """Where in the input each output lies.

    These round to float32 wherever ONNX Runtime does, since the last bit can decide the nearest.
    """
    steps, length = build.cast(build.iota(new), F32), build.scalar(new, F32)
    scale = build.scalar(factor, F32) if factor else build.math("div", length, maximum(old, 1))
    centres = build.math("add", steps, 0.5)
    if mode == "align_corners":
        places = build.math("div", build.math("mul", steps, old - 1), maximum(new - 1, 1))
    elif mode in ("asymmetric", "tf_half_pixel_for_nn"):
        places = build.math("div", steps if mode == "asymmetric" else centres, scale)
    elif mode == "half_pixel_symmetric":
        unused = build.math("sub", 1, build.math("div", length, build.math("mul", scale, old)))
        offset = build.math("mul", build.math("mul", build.scalar(old, F32), 0.5), unused)
        offset, centres, scale = (build.cast(x, F64) for x in (offset, centres, scale))
        places = build.math("add", offset, build.math("div", centres, scale))
        places = build.cast(build.math("sub", places, 0.5), F32)
    else:
        places = build.math("sub", build.math("div", centres, scale), 0.5)
    if mode == "pytorch_half_pixel":
        places = build.where(build.math("lt", 1, length), places, build.scalar(0, F32))
    return build.cast(places, F64)


def _unless_equal(pairs: Sequence[tuple[Dim, Dim]], places: Node) -> Node:
    """Each element stays in its place, in a call where the sizes of every pair are equal."""
    tests = (build.math("eq", build.scalar(a - b, I64), 0) for a, b in pairs)
    own = build.cast(build.iota(places.shape[0]), F64)
    return build.where(reduce(partial(build.math, "and"), tests), own, places)


def _rounded(places: Node, mode: str) -> Node:
    function, offset = {
        "floor": ("floor", 0.0),
        "ceil": ("ceil", 0.0),
        "round_prefer_floor": ("ceil", -0.5 - _TIE),
        "round_prefer_ceil": ("floor", 0.5 + _TIE),
    }[mode]
    return build.math(function, build.math("add", places, offset))
