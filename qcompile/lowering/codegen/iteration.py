"""Loops within one thread: step by step, or a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from qcompile.ir.arithmetic import Loop
from qcompile.lowering.codegen.emitter import Emitter
from qcompile.lowering.codegen.values import Index, Value, unsigned_divided


@contextmanager
def serially(emitter: Emitter, loops: Sequence[Loop]) -> Iterator[None]:
    with ExitStack() as stack:
        for loop in loops:
            stack.enter_context(
                emitter.at(loop, stack.enter_context(emitter.code.loop(emitter.index(loop.extent))))
            )
        yield


def in_vectors(
    emitter: Emitter,
    loop: Loop,
    start: Index,
    count: Index,
    lanes: int,
    body: Callable[[int], None],
    unroll: int = 1,
) -> None:
    """Covers `count` steps. The last vector overlaps the one before it, so no tail is scalar."""
    code = emitter.code
    while isinstance(count, int) and lanes > count:
        lanes //= 2

    def with_lanes(width: int) -> None:
        whole = count // width if isinstance(count, int) else unsigned_divided(count, width)
        group = unroll if width == lanes else 1
        groups = whole // group if isinstance(whole, int) else unsigned_divided(whole, group)
        for steps, begin, together in (
            (groups, 0, group),
            (whole - groups * group, groups * group, 1),
        ):
            if isinstance(steps, Value) or steps:
                with code.loop(steps, start + begin * width, together * width) as first:
                    for at in range(together):
                        with emitter.at(loop, first + at * width, width):
                            body(width)
            if group == 1:
                break
        if isinstance(count, int):
            if count % width:
                tail = 1 << (count % width - 1).bit_length()
                tail = min(max(tail, width // 2), width)
                with emitter.at(loop, start + count - tail, tail):
                    body(tail)
        elif width > 1:
            with code.when((count & width - 1) > 0), emitter.at(loop, start + count - width, width):
                body(width)

    def widest(widths: list[int]) -> None:
        if len(widths) == 1 or isinstance(count, int):
            with_lanes(widths[0])
        else:
            code.either(
                count >= widths[0], lambda: with_lanes(widths[0]), lambda: widest(widths[1:])
            )

    widest([lanes, *([8] if lanes > 8 else []), *([1] if lanes > 1 else [])])
