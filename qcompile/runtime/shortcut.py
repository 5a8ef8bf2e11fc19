"""Calls that skip the checks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple


class Shortcut(NamedTuple):
    """A call with all checks and sizes worked out, for tensors just like those of an earlier
    call.
    """

    inputs: int
    fits: Callable[..., bool]
    call: Callable[..., Any]


def first_overlap(spans: Sequence[tuple[int, int]], written: Container[int]) -> int | None:
    """The position of a written span of addresses that meets another, if there is one."""
    furthest, reach = -1, 0
    for at in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[at]
        if start < min(reach, end) and (at in written or furthest in written):
            return at if at in written else furthest
        if end > reach:
            furthest, reach = at, end
    return None


def writing(
    plain: Shortcut, library: Any, examples: Sequence[Any], state: Sequence[Any], written: list[int]
) -> Shortcut:
    """For a model that writes in place. `plain` takes its inputs and then its state."""
    sizes, positions = [x.nbytes for x in examples], set(written)

    def fits(*inputs: Any) -> bool:
        tensors = (*inputs, *state)
        if not plain.fits(*tensors):
            return False
        starts = zip(map(library.address, tensors), sizes, strict=True)
        return first_overlap([(start, start + size) for start, size in starts], positions) is None

    def call(*inputs: Any) -> Any:
        tensors = (*inputs, *state)
        result = plain.call(*tensors)
        library.note_writes([tensors[at] for at in written])
        return result

    return Shortcut(plain.inputs - len(state), fits, call)
