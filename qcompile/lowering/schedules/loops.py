"""Loops that every schedule needs: a piece's share of the work, and a run in vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from qcompile.ir.arithmetic import Loop, floor_divide, maximum, minimum
from qcompile.ir.polynomial import Dim, product
from qcompile.lowering.emit import Emitter
from qcompile.lowering.tir import Index, Value, unsigned_divided

# Work is counted in bytes of a plain copy. Waking a thread costs about as much as one piece.
PIECE_BYTES = 1 << 15
_MOST_PIECES = 1 << 12


def piece_count(work: Dim, piece: int = PIECE_BYTES) -> Dim:
    return minimum(maximum(floor_divide(work, piece), 1), _MOST_PIECES)


@contextmanager
def serially(emitter: Emitter, loops: Sequence[Loop]) -> Iterator[None]:
    with ExitStack() as stack:
        for loop in loops:
            stack.enter_context(
                emitter.at(loop, stack.enter_context(emitter.code.loop(emitter.index(loop.extent))))
            )
        yield


@contextmanager
def shared_out(emitter: Emitter, loops: Sequence[Loop]) -> Iterator[None]:
    """Runs this piece's share of the loops, taken as one long loop."""
    code, routine = emitter.code, emitter.routine
    if not loops:
        with code.when(routine.piece.equals(0)), emitter.guarded():
            yield
        return
    steps = emitter.index(product([loop.extent for loop in loops]))
    begin, end = (unsigned_divided((routine.piece + n) * steps, routine.pieces) for n in (0, 1))
    *outer, last = loops
    with ExitStack() as stack:
        if outer:  # one division for each run of the last loop, not for each step
            length = emitter.index(last.extent)
            first = unsigned_divided(begin, length)
            run = stack.enter_context(
                code.loop(unsigned_divided(end + length - 1, length) - first, first)
            )
            begin, end = (begin - run * length).at_least(0), (end - run * length).at_most(length)
            coordinates: list[tuple[Loop, Value]] = []
            for loop in reversed(outer[1:]):
                extent = emitter.index(loop.extent)
                rest = unsigned_divided(run, extent)
                coordinates.append((loop, run - rest * extent))
                run = rest
            for loop, coordinate in [(outer[0], run), *reversed(coordinates)]:
                stack.enter_context(emitter.at(loop, coordinate))
        stack.enter_context(emitter.at(last, stack.enter_context(code.loop(end - begin, begin))))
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
