"""Non-max suppression, as a loop that picks the best box left in every group at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from qcompile.exporter.layers.control.loops import Turn, repeated
from qcompile.exporter.sizes import SizeRecord
from qcompile.ir import build
from qcompile.ir.arithmetic import minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import I32, I64

_sub, _mul, _and = (partial(build.math, name) for name in ("sub", "mul", "and"))
_NONE = 2**31 - 1


def _area(corners: Sequence[Node]) -> Node:
    left, top, right, bottom = corners
    return _mul(_sub(right, left), _sub(bottom, top))


def _overlap(a: Sequence[Node], b: Sequence[Node]) -> Node:
    """Intersection over union."""
    width, height = (
        build.math(
            "max", _sub(build.math("min", a[at + 2], b[at + 2]), build.math("max", a[at], b[at])), 0
        )
        for at in (0, 1)
    )
    common = _mul(width, height)
    return build.math("div", common, _sub(build.math("add", _area(a), _area(b)), common))


def survivors(
    sizes: SizeRecord,
    corners: Sequence[Node],
    is_candidate: Node,
    threshold: Node,
    most: Dim,
    classes: Node | None = None,
) -> tuple[Node, Node]:
    """For boxes of [group, box], best first: each group's picks in order, and which are real.

    The corners are the two low coordinates, and then the two high ones. A box suppresses
    only those of its own class.
    """
    groups, count = is_candidate.shape
    sizes.require(_NONE - count, f"fewer than {_NONE:,} boxes")
    places, none = build.cast(build.iota(count, 1, 2), I32), build.scalar(_NONE, I32)

    def best(alive: Node) -> Node:
        return build.reduce("min", build.where(alive, places, none), [1])

    def any_of(picks: Node) -> Node:
        return build.math("lt", build.reduce("min", picks, [0]), none)

    def turn(_: Dim, states: list[Node]) -> Turn:
        alive, picks = states
        at = [build.iota(groups, 0, 2), build.math("min", build.cast(picks, I64), count - 1)]
        picked = [build.gather(x, 0, at) for x in corners]
        is_covered = build.math("lt", threshold, _overlap(picked, corners))
        if classes:
            is_covered = _and(is_covered, build.math("eq", build.gather(classes, 0, at), classes))
        alive = _and(_and(alive, build.math("lt", picks, places)), build.math("not", is_covered))
        return Turn([alive, best(alive)], [build.flatten(picks)], any_of(best(alive)))

    first = best(is_candidate)
    _, (picks,) = repeated(sizes, minimum(most, count), [is_candidate, first], turn, any_of(first))
    picks = build.permute(picks, (1, 0))
    return build.cast(picks, I64), build.math("lt", picks, none)
