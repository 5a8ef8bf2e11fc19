"""Calls that skip the checks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import compress
from operator import add
from typing import Any, NamedTuple

from qcompile.runtime.calls.runner import CallSizes, Runner
from qcompile.signature import FixedSpec, Leaf, Signature, Structure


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
    apart: list[int] = []  # the latest addresses at which nothing overlapped

    def fits(*inputs: Any) -> bool:
        nonlocal apart
        tensors = (*inputs, *state)
        if not plain.fits(*tensors):
            return False
        starts = list(map(library.own_address, tensors))
        if starts != apart:
            spans = list(zip(starts, map(add, starts, sizes), strict=True))
            if first_overlap(spans, positions) is not None:
                return False
            apart = starts
        return True

    def call(*inputs: Any) -> Any:
        tensors = (*inputs, *state)
        result = plain.call(*tensors)
        library.note_writes([tensors[at] for at in written])
        return result

    return Shortcut(plain.inputs - len(state), fits, call)


def returning_list(signature: Signature, outputs: Sequence[Leaf]) -> Signature:
    flat = Structure("list", (Structure(),) * len(outputs))
    return replace(signature, outputs=tuple(outputs), result=flat)


def assigning(
    runner: Runner,
    library: Any,
    signature: Signature,
    sizes: CallSizes,
    examples: Sequence[Any],
    written: list[int],
    in_place: Container[int],
) -> Shortcut:
    """For a model with new values that are made apart, and then copied to the tensors `written`."""
    count, specs = len(signature.outputs), [spec for _, spec in signature.updates]
    shapes = [(0,) * len(x) if at in in_place else x for at, x in enumerate(sizes.output_shapes)]
    whole = returning_list(signature, (*signature.outputs, *specs))
    plain = library.shortcut(runner, whole, replace(sizes, output_shapes=shapes), examples)
    copied = {at: target for at, target in enumerate(written, count) if at not in in_place}

    def call(*tensors: Any) -> Any:
        results = plain.call(*tensors)
        library.assign([tensors[at] for at in copied.values()], [results[at] for at in copied])
        return signature.result.fill(iter(results))

    return plain._replace(call=call)


def with_constants(plain: Shortcut, signature: Signature) -> Shortcut:
    """For a model that also returns constants, such as None. `plain` gives a list of the rest."""
    constants = {at: x.value for at, x in enumerate(signature.outputs) if isinstance(x, FixedSpec)}

    def call(*tensors: Any) -> Any:
        results = plain.call(*tensors)
        for at, value in constants.items():
            results.insert(at, value)
        return signature.result.fill(iter(results))

    return plain._replace(call=call)


def with_sizes(plain: Shortcut, examples: Sequence[Any], is_size: list[bool]) -> Shortcut:
    """For a model that also takes integers, which must be those of the examples."""
    sizes, is_tensor = list(compress(examples, is_size)), [not x for x in is_size]

    def fits(*inputs: Any) -> bool:
        given = compress(inputs, is_size)
        is_same = all(type(x) is int and x == y for x, y in zip(given, sizes, strict=True))
        return is_same and plain.fits(*compress(inputs, is_tensor))

    return Shortcut(len(examples), fits, lambda *inputs: plain.call(*compress(inputs, is_tensor)))
