"""Upsampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qcompile.exporter.fx.native.value import Native, Value, codes_of, moved
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.fx.tensors import hint_of, memory_order
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose, maximum, minimum
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, exact_quotient, total
from qcompile.ir.types import F32, F64, I64, DType
from qcompile.torch_private import overload_name

# Up to this height plus width, torch resizes 2-d images with its channels-last kernel.
_SMALL_IMAGE = 128
_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64)


def scale_factors(call: Call, spatial: int, given: Sequence[Any]) -> list[float | None]:
    """The factors that follow the output size: one list, or one argument for each axis."""
    factors = list(given[0] or ()) if overload_name(call.op) == "vec" else list(given)
    return factors + [None] * (spatial - len(factors))


@translates(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d "
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    native=True,
    ignores="output_size",
)
def upsample_nearest(call: Call, x: Value, size: Any, *given: Any) -> Value:
    return nearest(call, x, scale_factors(call, codes_of(x).rank - 2, given), "exact" in call.name)


@translates("qcompile::nearest", native=True, ignores="size")
def nearest_marker(call: Call, x: Value, size: Any, factors: Sequence[float], exact: bool) -> Value:
    return nearest(call, x, factors, exact)


def nearest(call: Call, x: Value, factors: Sequence[float | None], exact: bool) -> Value:
    old, new = codes_of(x).shape, call.shape
    native = isinstance(x, Native)
    if native and old == new:
        return x
    # Margins: not negative where torch ignores the factor and copies, or doubles, an axis.
    shortcuts: Dim = -1
    if not native and not exact:
        example = call.examples[0]
        wide_pixels = memory_order(example)[-1] == 1 and hint_of(example.shape[1]) > 3
        if len(old) == 4:
            shortcuts = 0 if wide_pixels else _SMALL_IMAGE - new[2] - new[3]
        elif len(old) == 5 and wide_pixels:
            shortcuts = 0
    grown = total([maximum(a - b, b - a) for a, b in zip(old, new, strict=True)])

    def resized(codes: Node) -> Node:
        for axis, factor in enumerate(factors, 2):
            times = exact_quotient(new[axis], old[axis])
            if times in _POWERS_OF_TWO and factor in (None, times):
                codes = ops.Repeat(axis, times)(codes)
                continue
            steps = build.iota(new[axis])
            index = _nearest_index(steps, old[axis], new[axis], factor, exact)
            doubled = minimum(shortcuts, _equal(new[axis], 2 * old[axis]))
            copied = -grown if native else minimum(shortcuts, _equal(new[axis], old[axis]))
            index = _either(
                doubled, build.math("floor_div", steps, 2), _either(copied, steps, index)
            )
            codes = build.gather(
                codes, axis, [build.checked(precomputed(index), old[axis], wrap=False)]
            )
        return codes

    return moved(x, resized)


def _equal(a: Dim, b: Dim) -> Dim:
    return minimum(a - b, b - a)


def _either(margin: Dim, then: Node, otherwise: Node) -> Node:
    holds = choose(margin, 1, 0)
    if isinstance(holds, int):
        return then if holds else otherwise
    return build.where(build.math("eq", build.scalar(holds, I64), 1), then, otherwise)


def source_step(old: Dim, new: Dim, factor: float | None, dtype: DType = F32) -> Node:
    """How far apart in the input two neighbouring outputs lie."""
    if factor:
        return build.scalar(1 / factor, dtype)
    return build.math("div", build.scalar(old, dtype), build.scalar(new, dtype))


def _nearest_index(steps: Node, old: Dim, new: Dim, factor: float | None, exact: bool) -> Node:
    step = source_step(old, new, factor)
    if exact:
        centres = build.math("add", build.cast(steps, F64), 0.5)
        real = build.cast(build.math("mul", centres, build.cast(step, F64)), F32)
    else:
        real = build.math("mul", build.cast(steps, F32), step)
    return build.math("min", build.cast(real, I64), old - 1)
