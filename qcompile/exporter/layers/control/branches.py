"""Branches that are chosen when the model runs.

A branch is translated like any other code, with the outer graph's nodes in sight, and is closed
afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qcompile.exporter.sizes import SizeRecord
from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, MadeBefore, Node, next_serial
from qcompile.ir.polynomial import Dim, symbols_of
from qcompile.ir.regions import closed
from qcompile.ir.types import BOOL, I64


def conditional(
    sizes: SizeRecord,
    choice: Node,
    branches: Sequence[Callable[[], Sequence[Node]]],
    as_size: Callable[[Node], Dim] | None = None,
) -> list[Node]:
    """The results of the first branch if `choice` is true, and else those of the second.

    `as_size` gives the value of an int64 scalar as a size. The default measures it.
    """
    choice = build.cast(build.cast(build.reshape(choice, ()), BOOL), I64)
    outside, bodies = MadeBefore(next_serial()), []
    for side, translate in enumerate(branches):
        first = len(sizes.measured)
        with sizes.in_branch(choice, not side) as conditions:
            outputs = tuple(translate())
        bodies.append(Graph((), outputs, conditions=tuple(conditions)))
        # A measured size ends a stage, which no branch can. So the branch runs once as far as each
        # of its sizes, and these are 0 if it is not taken.
        for at, (symbol, value) in enumerate(sizes.measured[first:], first):
            if value not in outside:
                later = {symbol for symbol, _ in sizes.measured[at:]}
                known = tuple(x for x in conditions if later.isdisjoint(symbols_of(x.margin)))
                pair = [Graph((), (value,), conditions=known), Graph((), (build.scalar(0, I64),))]
                (lifted,) = _if(choice, pair[::-1] if side else pair, outside)
                sizes.measured[at] = symbol, lifted
    shapes = [[node.shape for node in body.outputs] for body in bodies]
    taken = None if shapes[0] == shapes[1] else (as_size or sizes.measure)(choice)
    return _if(choice, bodies, outside, taken)


def _if(
    choice: Node, bodies: Sequence[Graph], outside: MadeBefore, taken: Dim | None = None
) -> list[Node]:
    operands, (then, otherwise) = closed(bodies, outside)
    return build.results(ops.If(then, otherwise, taken)(choice, *operands))
