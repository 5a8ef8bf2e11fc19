"""Loops that run in native code.

A body is translated like a branch. Its step's number is a symbolic size, so it can slice by it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from qcompile.errors import UnsupportedError
from qcompile.exporter.sizes import SizeRecord
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose, is_nonnegative, maximum, minimum, spelled_out
from qcompile.ir.graph import Graph, MadeBefore, Node, next_serial, topological
from qcompile.ir.polynomial import Dim, Shape, Substitution, Symbol, product, symbols_of
from qcompile.ir.regions import closed
from qcompile.ir.types import BOOL, I64, TensorType

ENDLESS = 2**50
# A loop that may stop early gets room for all its steps only if they are known to be so few.
_MOST_RESERVED_STEPS = 4096
# Otherwise one whose state grows gets room for so many steps, and then goes on with more.
_GROWING_STEPS = (2**8, 2**14, 2**20)
_MOST_LOOPS_AROUND_GROWTH = 4  # each may translate its body twice
_CHANGING = "within a loop, a size cannot depend on data that changes from step to step"


@dataclass(frozen=True)
class Turn:
    """What one step of a loop gives."""

    states: Sequence[Node]
    rows: Sequence[Node] = ()
    goes_on: Node | None = None


Body = Callable[[Dim, list[Node]], Turn]


def row_of(x: Node, at: Dim, axis: int = 0) -> Node:
    return build.reshape(build.take_slice(x, axis, at, 1), x.shape[:axis] + x.shape[axis + 1 :])


def flipped(x: Node, axis: int = 0) -> Node:
    return build.take_slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def repeated(
    sizes: SizeRecord, limit: Dim, first: Sequence[Node], body: Body, starts: Node | None = None
) -> tuple[list[Node], list[Node]]:
    """The last states, and the stacked rows. If `starts` is false, no step runs."""
    outside, step = MadeBefore(next_serial()), sizes.own_size("step", 1)
    shapes = [x.shape for x in first]
    region, goes_on = _translated(sizes, step, first, shapes, body)
    grown = [_growing(a, b.shape, step) for a, b in zip(shapes, region.outputs, strict=False)]
    if grown != shapes:
        if len(sizes.steps) > _MOST_LOOPS_AROUND_GROWTH:
            most = _MOST_LOOPS_AROUND_GROWTH
            raise UnsupportedError(f"a loop whose state grows may lie within at most {most} others")
        region, goes_on = _translated(sizes, step, first, grown, body)
    region, limit = _with_steady_shapes(sizes, region, step), maximum(limit, 0)
    stops_early = not all(map(_is_true, (starts, goes_on)))
    if limit == ENDLESS and not stops_early:
        raise UnsupportedError("the loop never ends")
    if stops_early:
        first = [_flag(starts), *first]
        inputs = (ops.Input(-1, TensorType(I64, ()))(), *region.inputs)
        region = replace(region, inputs=inputs, outputs=(_flag(goes_on), *region.outputs))

    def run(region: Graph, states: Sequence[Node], start: Dim, most: Dim) -> list[Node]:
        fixed, (inner,) = closed([region], outside)
        loop = ops.Loop(inner, step, most, len(first), stops_early, start)
        return build.results(loop(*states, *fixed))

    def after(count: Dim, results: Sequence[Node]) -> list[Node]:
        pairs = zip(results, region.inputs, strict=False)
        return [_leading(x, _at(state.shape, step, count)) for x, state in pairs]

    grows, has_rows, count = grown != shapes, len(region.outputs) > len(first), limit
    is_measured = stops_early and (has_rows or grows)
    if is_measured and sizes.steps:
        raise UnsupportedError(_CHANGING)
    if is_measured and not _is_moderate(sizes, limit):
        counting, states, count = replace(region, outputs=region.outputs[: len(first)]), first, 0
        for room in _rounds(sizes, limit, lambda: count) if grows else [limit]:
            taken, *results = run(counting, states, count, room)
            states = after(count := sizes.measure(taken), results)
        if not has_rows:
            return list(states[1:]), []
        limit, is_measured = count, False
    taken, *results = run(region, first, 0, limit)
    count = sizes.measure(taken) if is_measured else count
    stacks = [build.take_slice(x, 0, 0, count) for x in results[len(first) :]]
    return after(count, results)[stops_early:], stacks


def _rounds(sizes: SizeRecord, limit: Dim, taken: Callable[[], Dim]) -> Iterator[Dim]:
    """The limit of each round of a growing loop. Once it has stopped, it gets no more room."""
    for earlier, room in pairwise((0, *_GROWING_STEPS)):
        yield choose(taken() - earlier, minimum(limit, room), taken())
        if is_nonnegative(room - limit):
            return
    sizes.require(
        maximum(room - 1 - taken(), room - limit),
        f"a loop whose state grows to stop in fewer than {room:,} steps",
    )


def _translated(
    sizes: SizeRecord, step: Symbol, first: Sequence[Node], shapes: Sequence[Shape], body: Body
) -> tuple[Graph, Node | None]:
    outside, measured = MadeBefore(next_serial()), len(sizes.measured)
    states = [ops.Input(-1, TensorType(x.dtype, s))() for x, s in zip(first, shapes, strict=True)]
    with sizes.in_loop(step) as conditions:
        turn = body(step.value, states)
    values = (value for _, value in sizes.measured[measured:])
    if any(_may_change(node, step) for node in topological(values, outside)):
        del sizes.measured[measured:]
        raise UnsupportedError(_CHANGING)
    for before, after in zip(states, turn.states, strict=True):
        if (before.dtype, before.rank) != (after.dtype, after.rank):
            raise UnsupportedError(f"a step of the loop turns {before.type} into {after.type}")
    outputs = (*turn.states, *turn.rows)
    return Graph(tuple(states), outputs, conditions=tuple(conditions)), turn.goes_on


def _may_change(node: Node, step: Symbol) -> bool:
    return isinstance(node.op, ops.Input | ops.Control) or step in node.symbols


def _growing(first: Shape, second: Shape, step: Symbol) -> Shape:
    """The shape at any step, if each adds what the first one did."""
    gains = (spelled_out(b - a) for a, b in zip(first, second, strict=True))
    return tuple(
        dim + gain * step.value if is_nonnegative(gain) and step not in symbols_of(gain) else dim
        for dim, gain in zip(first, gains, strict=True)
    )


def _at(shape: Shape, step: Symbol, value: Dim) -> Shape:
    return tuple(map(Substitution({step: value}), shape))


def _with_steady_shapes(sizes: SizeRecord, region: Graph, step: Symbol) -> Graph:
    """Each output takes the form that the loop needs, and each step checks that it fits."""
    wanted = [_at(x.shape, step, step.value + 1) for x in region.inputs]
    wanted += (_at(x.shape, step, 0) for x in region.outputs[len(wanted) :])
    with sizes.in_loop(step) as conditions:
        for node, shape in zip(region.outputs, wanted, strict=True):
            for have, want in zip(node.shape, shape, strict=True):
                if have != want and isinstance(have - want, int):
                    raise UnsupportedError("a state must keep its shape, or grow evenly")
                sizes.require_equal(have, want)
    outputs = tuple(map(build.reshape, region.outputs, wanted))
    return replace(region, outputs=outputs, conditions=(*region.conditions, *conditions))


def _is_true(truth: Node | None) -> bool:
    return truth is None or ((known := build.value_of(truth)) is not None and bool(known.all()))


def _flag(truth: Node | None) -> Node:
    if truth is None:
        return build.scalar(1, I64)
    return build.cast(build.cast(build.reshape(truth, ()), BOOL), I64)


def _is_moderate(sizes: SizeRecord, limit: Dim) -> bool:
    """A limit that comes from data may stand for none at all."""
    if isinstance(limit, int):
        return limit <= _MOST_RESERVED_STEPS
    return symbols_of(limit).isdisjoint(x for x, _ in sizes.measured if x.interval[0] < 0)


def _leading(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    return build.reshape(build.take_slice(x, 0, 0, product(shape)), shape)
