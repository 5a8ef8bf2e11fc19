"""The dimensions of a model's inputs: which are symbolic, within what bounds, and how large."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from qcompile.errors import InputError
from qcompile.exporter.sizes import Limits, SizeRecord, limits_of, symbol_named
from qcompile.ir.graph import Graph
from qcompile.ir.polynomial import Dim, Shape, Substitution, coefficient, symbols_of, terms_of
from qcompile.ir.types import GraphError
from qcompile.ir.verify import size_conditions

# What to tune for where there is no example.
_TYPICAL_BATCH, _TYPICAL_SIZE = 1, 128
_MOST_RAISES = 4


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    """A dimension with neither size nor name is named after its input and axis."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{value.name}_{axis}"
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    ]


def input_shapes(
    declared: Mapping[str, list[int | str]],
    examples: Sequence[Any] | None,
    dynamic_shapes: Any,
    sizes: SizeRecord,
    implied: Mapping[Dim, int],
) -> list[Shape]:
    """`implied` has the sizes that an earlier translation of the model found it to need."""
    chosen = _limits_by_name(declared, dynamic_shapes)
    typical = _example_sizes(declared, examples)
    dims: dict[str, Dim] = {}
    for shape in declared.values():
        for axis, name in enumerate(shape):
            if isinstance(name, int) or name in dims:
                continue
            low, high = chosen.get(name, (0, None))
            symbol = symbol_named(name)
            only = implied.get(symbol.value, -1)
            if low <= only and (high is None or only <= high):
                low = high = only
            if low == high:
                dims[name] = low
                continue
            dims[name] = symbol.value
            sizes.hints[symbol] = typical.get(name) or (_TYPICAL_SIZE if axis else _TYPICAL_BATCH)
            sizes.bound(symbol, (low, high))
    return [
        tuple(x if isinstance(x, int) else dims[x] for x in shape) for shape in declared.values()
    ]


def imply_equal(sizes: SizeRecord, dims: Sequence[Dim]) -> None:
    """If one of these equal sizes is constant, `implied_sizes` will give the others its value."""
    known = next((dim for dim in dims if isinstance(dim, int)), None)
    if known is not None and not sizes.path:
        for dim in dict.fromkeys(dim for dim in dims if not isinstance(dim, int)):
            sizes.require_equal(dim, known)


def implied_sizes(shapes: Iterable[Shape], sizes: SizeRecord) -> dict[Dim, int]:
    """The inputs' symbolic dimensions of which the graph accepts only one value.

    Decoders from ONNX Runtime GenAI leave the size of a head symbolic in their caches.
    """
    symbolic = {dim for shape in shapes for dim in shape if not isinstance(dim, int)}
    margins, found = {x.margin for x in sizes.conditions}, {}
    for margin in (x.margin for x in sizes.conditions if -x.margin in margins):
        size = -terms_of(margin).get((), 0)
        if size >= 0 and margin + size in symbolic:
            found[margin + size] = size
    return found


def with_fitting_hints(graph: Graph) -> Graph:
    """Raises guessed sizes until the graph accepts them, since inputs are made up with them.

    A decoder's mask, for one, must be as long as its past and its new tokens together.
    """
    symbols = frozenset().union(*(symbols_of(dim) for dim, _ in graph.given_sizes))
    try:
        margins = [x.margin for x in size_conditions(graph) if symbols_of(x.margin) <= symbols]
    except GraphError:  # no sizes fit, which is reported later
        return graph
    hints = dict(graph.hints)
    for _ in range(_MOST_RAISES):
        value = Substitution(hints).integer
        if not (short := [x for x in margins if value(x) < 0]):
            return replace(graph, hints=hints)
        for margin in short:
            for symbol in sorted(symbols_of(margin), key=str):
                if (factor := value(coefficient(margin, symbol))) > 0:
                    needed = value(symbol.value) - value(margin) // factor
                    hints[symbol] = max(hints[symbol], needed)
                    break
    return graph


def _example_sizes(
    declared: Mapping[str, list[int | str]], examples: Sequence[Any] | None
) -> dict[str, int]:
    if examples is None:
        return {}
    if len(examples) != len(declared):
        raise InputError(f"the model takes the inputs {list(declared)}, but got {len(examples)}")
    found = {}
    for (name, shape), example in zip(declared.items(), examples, strict=True):
        given = tuple(getattr(example, "shape", ()))
        pairs = list(zip(shape, given, strict=False))
        if len(given) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise InputError(f"input {name!r} must have shape {tuple(shape)}, not {given}")
        found.update({dim: int(size) for dim, size in pairs if isinstance(dim, str)})
    return found


def _limits_by_name(declared: Mapping[str, list[int | str]], given: Any) -> dict[str, Limits]:
    """Takes limits by dimension, or as `torch.export` does: by input, and then by axis."""
    if isinstance(given, tuple | list) and len(given) == len(declared):
        given = dict(zip(declared, given, strict=True))
    if not isinstance(given, Mapping | None):
        raise InputError(
            f"dynamic_shapes must be a dict, or have an entry for each of {list(declared)}"
        )
    names = list(
        dict.fromkeys(x for shape in declared.values() for x in shape if isinstance(x, str))
    )
    found: dict[str, Limits] = {}
    for key, entry in (given or {}).items():
        if key in names:
            found[key] = limits_of(key, entry)
        elif key in declared and isinstance(entry, Mapping | tuple | list | None):
            axes = entry.items() if isinstance(entry, Mapping) else enumerate(entry or ())
            for axis, each in axes:
                if axis not in range(len(declared[key])):
                    raise InputError(f"input {key!r} has no axis {axis!r}")
                dim = declared[key][axis]
                if isinstance(dim, str) and each is not None:
                    found[dim] = limits_of(dim, each)
                elif each not in (None, dim):
                    raise InputError(f"the model fixes axis {axis} of input {key!r} at {dim}")
        else:
            raise InputError(f"the model has no dimension {key!r}; its symbolic ones are {names}")
    return found
