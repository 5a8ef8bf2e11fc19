"""Means, normalisations and log-softmax."""

from __future__ import annotations

from collections.abc import Sequence

from qcompile.exporter.layers.precision import widened
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import interval
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import I32, I64


def mean_of(x: Node, axes: Sequence[int]) -> Node:
    return build.math(
        "average", build.reduce("add", x, axes), product([x.shape[axis] for axis in axes])
    )


def first_position(x: Node, best: Node, positions: Node, axes: Sequence[int]) -> Node:
    found = build.math(
        "or", build.math("eq", widened(x), best), build.math("ne", widened(x), widened(x))
    )
    none = build.scalar(2 ** (8 * positions.dtype.itemsize - 2), positions.dtype)
    return build.reduce("min", build.where(found, positions, none), axes)


def position_along(x: Node, best: Node, axis: int, *, last: bool = False) -> Node:
    """In 32 bits where they suffice, since a vector holds twice as many."""
    dtype = I32 if interval(x.shape[axis])[1] <= 2**30 else I64
    order = build.cast(build.iota(x.shape[axis], axis, x.rank), dtype)
    found = first_position(x, best, build.math("neg", order) if last else order, [axis])
    return build.cast(build.math("neg", found) if last else found, I64)


def moments(x: Node, axes: Sequence[int], correction: float = 0) -> tuple[Node, Node, Node]:
    """The mean, the deviations from it, and the variance."""
    centre = mean_of(x, axes)
    deviations = build.math("sub", x, centre)
    count = build.math(
        "sub", build.scalar(product([x.shape[axis] for axis in axes]), x.dtype), correction
    )
    squares = build.reduce("add", build.math("mul", deviations, deviations), axes)
    return centre, deviations, build.math("div", squares, build.math("max", count, 0))


def inverse_root(variance: Node, epsilon: float) -> Node:
    return build.math("div", 1, build.math("sqrt", build.math("add", variance, epsilon)))


def affine(x: Node, weight: Node | None, bias: Node | None, axis: int | None = None) -> Node:
    for function, operand in (("mul", weight), ("add", bias)):
        if operand is not None:
            operand = operand if axis is None else build.along(operand, axis, x.rank)
            x = build.math(function, x, build.cast(operand, x.dtype))
    return x


def running_sums(x: Node, axis: int) -> Node:
    return ops.Running("add", axis)(x)


def product_of(x: Node, axes: Sequence[int]) -> Node:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    count = product([x.shape[axis] for axis in axes])
    rows = build.reshape(build.permute(x, [*kept, *axes]), (*(x.shape[a] for a in kept), count))
    from_one = build.pad_with(rows, len(kept), 1, 0, build.scalar(1, x.dtype))
    last = build.take_slice(ops.Running("mul", len(kept))(from_one), len(kept), count, 1)
    return build.reshape(last, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)])


def batch_normalised(
    x: Node, weight: Node | None, bias: Node | None, centre: Node, variance: Node, epsilon: float
) -> Node:
    factor = affine(inverse_root(widened(variance), epsilon), weight, None)
    offset = affine(build.math("neg", build.math("mul", widened(centre), factor)), None, bias)
    return affine(widened(x), factor, offset, 1)


def standardised(x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node, Node]:
    """The result, the mean and the reciprocal of the deviation."""
    centre, deviations, variance = moments(widened(x), axes)
    factor = inverse_root(variance, epsilon)
    return build.math("mul", deviations, factor), centre, factor


def over_root_mean_square(x: Node, axes: Sequence[int], epsilon: float) -> Node:
    x = widened(x)
    return build.math("mul", x, inverse_root(mean_of(build.math("mul", x, x), axes), epsilon))


def log_softmax_of(x: Node, axis: int) -> Node:
    """The largest value comes off first, since the log of the sum would be lost beside it."""
    shifted = build.math("sub", x, build.reduce("max", x, [axis]))
    sums = build.reduce("add", build.math("exp", shifted), [axis])
    return build.math("sub", shifted, build.math("log", sums))
