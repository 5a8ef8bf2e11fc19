"""Mixtures of experts. Each expert is a region, which runs only if some row has chosen it."""

from __future__ import annotations

from collections.abc import Callable

from qcompile.exporter.layers.selection import top_k
from qcompile.exporter.sizes import SizeRecord, static
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.graph import Graph, MadeBefore, Node, next_serial
from qcompile.ir.polynomial import Substitution
from qcompile.ir.regions import closed
from qcompile.ir.types import I64, TensorType

# Takes its number and its rows.
Expert = Callable[[int, Node], Node]


def by_runs(sizes: SizeRecord, matrix: Node, ends: Node, expert: Expert) -> Node:
    """Expert n gets the rows from `ends[n - 1]` up to `ends[n]`, and the last gets all the rest."""
    count, total = static(ends.shape[0], "the number of experts"), matrix.shape[0]
    inner = build.cast(build.take_slice(ends, 0, 0, count - 1), I64)
    inside = build.math("min", build.math("max", inner, 0), total)
    ends = ops.Running("max", 0)(build.pad_with(inside, 0, 0, 1, build.scalar(total, I64)))
    outside, bodies = MadeBefore(next_serial()), []
    rows = sizes.own_size(
        "rows", max(Substitution(sizes.hints).integer(ceil_divide(total, count)), 1)
    )
    for number in range(count):
        own = ops.Input(-1, TensorType(matrix.dtype, (rows.value, *matrix.shape[1:])))()
        bodies.append(Graph((own,), (expert(number, own),)))
    fixed, regions = closed(bodies, outside)
    return build.results(ops.Experts(tuple(regions), rows, total)(ends, matrix, *fixed))[0]


def mixed(
    sizes: SizeRecord, x: Node, chosen: Node, weights: Node, count: int, expert: Expert
) -> Node:
    """For each row of `x`, the weighted sum of what its chosen experts, of `count`, make of it."""
    picks = build.flatten(chosen)
    _, order = top_k(picks, 0, picks.shape[0], largest=False)
    is_done = build.math("le", picks, build.iota(count, 0, 2))
    ends = build.flatten(build.reduce("add", build.cast(is_done, I64), [1]))
    rows = build.gather(x, 0, [build.math("floor_div", order, chosen.shape[1])])
    places = ops.Scatter(0)(build.full(order.shape, 0, I64), build.iota(order.shape[0]), order)
    results = by_runs(sizes, rows, ends, expert)
    answers = build.gather(results, 0, [build.reshape(places, chosen.shape)])
    terms = build.math("mul", answers, build.reshape(weights, (*chosen.shape, 1)))
    return build.reshape(build.reduce("add", terms, [1]), (x.shape[0], results.shape[1]))
