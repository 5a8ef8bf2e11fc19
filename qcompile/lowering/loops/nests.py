"""Reshapes a kernel's loops until its index map is linear in them.

Cutting a loop where a branch changes, and splitting one that is divided or taken modulo, leaves
plain strides. Merging loops afterwards makes the innermost run as long as it can be.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qcompile.ir.arithmetic import (
    Choice,
    Loop,
    Quotient,
    Remainder,
    ceil_divide,
    floor_divide,
    is_nonnegative,
    maximum,
    minimum,
    recombine,
)
from qcompile.ir.polynomial import (
    Dim,
    coefficient,
    exact_quotient,
    product,
    symbols_of,
    terms_of,
    varies,
)
from qcompile.lowering.loops.scalar import Branch, Rewrite, Scalar, dims_under, walk

# An innermost loop this short is unrolled by its schedule, so its branches cost nothing.
SHORT_LOOP = 8
_MOST_EXTRA_NESTS = 24
_MOST_STEPS = 64
NewLoop = Callable[[Dim], Loop]


@dataclass(frozen=True)
class Nest:
    """`result[target] = value` for all coordinates. `ordered` loops may write an element twice."""

    loops: tuple[Loop, ...]
    target: Dim
    value: Scalar
    ordered: frozenset[Loop] = frozenset()

    @property
    def size(self) -> Dim:
        return product([loop.extent for loop in self.loops])

    def replacing(
        self,
        values: Mapping[Loop, Dim],
        new: tuple[Loop, ...],
        facts: Mapping[Dim, bool] | None = None,
    ) -> Nest:
        """The new loops take the place of the neighbouring old ones."""
        values = {**{loop: 0 for loop in new if loop.extent == 1}, **values}
        units = Rewrite({loop: 0 for loop in new if loop.extent == 1})
        rewrite = Rewrite({loop: units(value) for loop, value in values.items()}, facts)
        first = next(at for at, loop in enumerate(self.loops) if loop in values)
        kept = [loop for loop in self.loops if loop not in values]
        loops = (*kept[:first], *(loop for loop in new if loop.extent != 1), *kept[first:])
        ordered = self.ordered | set(new) if self.loops[first] in self.ordered else self.ordered
        return Nest(loops, recombine(rewrite(self.target)), rewrite.scalar(self.value), ordered)


def stride(dim: Dim, loop: Loop) -> Dim | None:
    """How `dim` changes with each step of the loop; None unless that is the same for every step."""
    step = coefficient(dim, loop)
    return None if varies(step) or loop in symbols_of(dim - step * loop.value) else step


def linearize(nest: Nest, new_loop: NewLoop) -> list[Nest]:
    allowance = _MOST_EXTRA_NESTS + sum(isinstance(item, Branch) for item in walk(nest.value))
    done: list[Nest] = []
    pending = [(nest, 0)]
    while pending:
        nest, steps = pending.pop()
        if nest.size == 0:
            continue
        may_cut = len(done) + len(pending) < allowance
        nests = None
        if steps < _MOST_STEPS:
            nests = (may_cut and _cut_at_branch(nest, new_loop)) or _split(nest, new_loop, may_cut)
            nests = nests or _merge(nest, new_loop)
        if nests:
            pending += ((each, steps + 1) for each in reversed(nests))
        else:
            done.append(nest)
    return done


def _cut(
    nest: Nest, loop: Loop, at: Dim, new_loop: NewLoop, test: Dim | None = None, early: bool = False
) -> list[Nest]:
    """`early` is whether `test >= 0` in the first part."""
    nests = []
    for start, extent, fact in ((0, at, early), (at, loop.extent - at, not early)):
        if extent != 0:
            part = new_loop(extent)
            nests.append(
                nest.replacing(
                    {loop: part.value + start}, (part,), None if test is None else {test: fact}
                )
            )
    return nests


def _cut_at_branch(nest: Nest, new_loop: NewLoop) -> list[Nest] | None:
    for item in walk(nest.value):
        if not isinstance(item, Branch | Choice):
            continue
        test = item.test if isinstance(item, Branch) else item.operands[0]
        for loop in nest.loops:
            step = stride(test, loop)
            if not isinstance(step, int) or step == 0 or loop in nest.ordered:
                continue
            rest = test - step * loop.value
            if varies(rest) or (loop is nest.loops[-1] and is_short(loop) and len(nest.loops) > 1):
                continue
            at = ceil_divide(-rest, step) if step > 0 else floor_divide(rest, -step) + 1
            return _cut(nest, loop, minimum(maximum(at, 0), loop.extent), new_loop, test, step < 0)
    return None


def is_short(loop: Loop) -> bool:
    return isinstance(loop.extent, int) and loop.extent <= SHORT_LOOP


def _split(nest: Nest, new_loop: NewLoop, may_cut: bool) -> list[Nest] | None:
    for item in walk(nest.value, nest.target):
        if not isinstance(item, Quotient | Remainder):
            continue
        dividend, divisor = item.operands
        for loop in nest.loops:
            step = coefficient(dividend, loop)
            if step == 0 or varies(step) or stride(dividend, loop) is None:
                continue
            period = exact_quotient(divisor, step if is_nonnegative(step) else -step)
            if period is None or period == 1 or not is_nonnegative(period):
                continue
            offset = terms_of(dividend).get((), 0)
            cuts = may_cut and loop not in nest.ordered and isinstance(period, int) and step == 1
            head = -offset % period if cuts and isinstance(period, int) else 0
            if head and is_nonnegative(loop.extent - head - 1):
                return _cut(nest, loop, head, new_loop)
            periods = exact_quotient(loop.extent, period)
            if periods is not None and periods != 1:
                outer, inner = new_loop(periods), new_loop(period)
                return [nest.replacing({loop: outer.value * period + inner.value}, (outer, inner))]
            if periods is None and cuts and is_nonnegative(loop.extent - period):
                return _cut(nest, loop, floor_divide(loop.extent, period) * period, new_loop)
    return None


def _merge(nest: Nest, new_loop: NewLoop) -> list[Nest] | None:
    dims = dims_under(nest.value, nest.target)
    for outer, inner in zip(nest.loops, nest.loops[1:], strict=False):
        if (outer in nest.ordered) != (inner in nest.ordered):
            continue
        steps = ((coefficient(dim, outer), coefficient(dim, inner)) for dim in dims)
        if all(long == short * inner.extent and not varies(short) for long, short in steps):
            both = new_loop(outer.extent * inner.extent)
            return [nest.replacing({outer: 0, inner: both.value}, (both,))]
    return None
