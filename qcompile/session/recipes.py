"""The ways to specialise an ONNX model for a call that its general build refuses."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from qcompile.session.feeds import Feeds
from qcompile.signature import Header


class Recipe(NamedTuple):
    """The empty one stands for the model as it is written."""

    shapes: tuple[tuple[str, tuple[int | str, ...]], ...] = ()
    # The inputs whose values decide a shape, an axis or a branch, each with a digest of its value.
    values: tuple[tuple[str, bytes], ...] = ()
    appends: bool = False  # a language model, for one sequence whose cache grows in place


def recipe_for(
    header: Header, feeds: Feeds, values: Collection[str], sizes: Container[tuple[str, int]]
) -> Recipe:
    """The one that serves the most calls, of those that fix these inputs and these axes."""
    digests = ((name, hashlib.sha256(feeds[name].tobytes()).digest()) for name in sorted(values))
    return Recipe(tuple(_relabelled(header, feeds, sizes)), tuple(digests))


def _relabelled(
    header: Header, feeds: Feeds, fixed: Container[tuple[str, int]]
) -> Iterator[tuple[str, tuple[int | str, ...]]]:
    """Dimensions share a name only if they also share a size. A size of 1 may broadcast."""
    declared = {x.name: x.shape for x in header.inputs + header.defaults}
    names: dict[object, str] = {}
    for name, array in feeds.items():
        dims = zip(declared[name] or (None,) * array.ndim, array.shape, strict=True)
        shape = (
            size
            if size <= 1 or isinstance(label, int) or (name, axis) in fixed
            else names.setdefault((label or (name, axis), size), f"size{len(names)}")
            for axis, (label, size) in enumerate(dims)
        )
        yield name, tuple(shape)
