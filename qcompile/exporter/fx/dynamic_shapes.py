"""A caller's `dynamic_shapes`: which sizes may vary, and within what bounds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch.export import Dim

from qcompile.errors import InputError
from qcompile.exporter.fx.examples import with_plain_dicts
from qcompile.exporter.fx.tensors import memory_order
from qcompile.ir import polynomial
from qcompile.ir.arithmetic import is_nonnegative
from qcompile.ir.graph import Condition, at_most, same_size
from qcompile.torch_private import pytree


def _parameters(source: Any) -> list[inspect.Parameter]:
    try:
        function = source.forward if isinstance(source, torch.nn.Module) else source
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        return []


def argument_names(source: Any, count: int) -> tuple[str, ...]:
    names: list[str] = []
    for parameter in _parameters(source):
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{at}" for at in range(count)]
        names.append(parameter.name)
    return tuple(names[at] if at < len(names) else f"input_{at}" for at in range(count))


def by_position(shapes: Any, source: Any, examples: Sequence[Any], names: Sequence[str]) -> Any:
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        shapes = shapes.dynamic_shapes(source, tuple(examples))
    if shapes is None:
        return None
    parameters = _parameters(source)
    packed = next((at for at, p in enumerate(parameters) if p.kind is p.VAR_POSITIONAL), None)
    if isinstance(shapes, dict):
        if packed is not None and isinstance(
            rest := shapes.get(parameters[packed].name), tuple | list
        ):
            shapes = {key: value for key, value in shapes.items() if value is not rest}
            shapes.update(zip(names[packed:], rest, strict=False))
        if unknown := set(shapes) - set(names):
            raise InputError(
                f"dynamic_shapes names {sorted(unknown)}, but the inputs are {list(names)}"
            )
        shapes = [shapes.get(name) for name in names]
    elif (
        packed is not None
        and len(shapes) == packed + 1
        and _is_packed(shapes[packed], examples[packed:])
    ):
        shapes = [*shapes[:packed], *shapes[packed]]
    if len(shapes) != len(names):
        raise InputError(f"dynamic_shapes has {len(shapes)} entries for {len(names)} inputs")
    return tuple(shapes)


def _is_packed(entry: Any, examples: Sequence[Any]) -> bool:
    """Whether an entry is for all of `*args`, and not for its one member."""
    if len(examples) != 1 or not isinstance(examples[0], torch.Tensor):
        return len(examples) != 1
    return (
        isinstance(entry, tuple | list)
        and len(entry) == 1
        and (isinstance(entry[0], dict | tuple | list) or examples[0].dim() != 1)
    )


def _mapped(structure: Any, shapes: Any, function: Callable[[Any], Any]) -> Any:
    """Applies the function to the entry of each leaf of the inputs, in order."""
    if structure.is_leaf():
        return function(shapes)
    children = structure.children()
    if isinstance(shapes, dict):
        return {
            key: _mapped(x, shapes.get(key), function)
            for key, x in zip(structure.context, children, strict=True)
        }
    entries = [
        _mapped(x, entry, function)
        for x, entry in zip(children, shapes or [None] * len(children), strict=False)
    ]
    return shapes and (tuple if isinstance(shapes, tuple) else list)(entries)


def _kind(dim: Any) -> str:
    """AUTO, DYNAMIC, STATIC or NAMED."""
    if dim is None or isinstance(dim, int):
        return "STATIC"
    return "NAMED" if isinstance(dim, Dim) else dim.type.name


def _limits(dim: Any) -> tuple[int | None, int | None]:
    low, high = (int(x) if x is not None and 0 <= x < 2**62 else None for x in (dim.min, dim.max))
    return low, high


class Request:
    """The dimensions that a caller asked to vary, for inputs like the examples."""

    def __init__(self, shapes: Any, examples: tuple[Any, ...]) -> None:
        """`shapes` has an entry for each input, or is None."""
        self.shapes, self._entries = shapes, list[Any]()
        leaves, self._structure = pytree.tree_flatten(with_plain_dicts(examples))
        _mapped(self._structure, shapes, self._entries.append)
        # By the position of the leaf, and the axis; an integer input has no axis.
        self.dims: dict[tuple[int, int | None], Any] = {}
        for at, (leaf, entry) in enumerate(zip(leaves, self._entries, strict=False)):
            if isinstance(leaf, torch.Tensor) and isinstance(entry, dict | tuple | list | None):
                axes = entry.items() if isinstance(entry, dict) else enumerate(entry or ())
                self.dims |= {
                    (at, axis % leaf.dim()): x
                    for axis, x in axes
                    if _kind(x) != "STATIC" and axis < leaf.dim()
                }
            elif isinstance(leaf, int) and _kind(entry) != "STATIC":
                self.dims[at, None] = entry
        self._forms = self._forms_of(leaves)

    def _forms_of(self, leaves: Sequence[Any]) -> list[Any]:
        """All about the leaves that must not vary."""
        return [
            (
                x.dtype,
                [None if (at, axis) in self.dims else size for axis, size in enumerate(x.shape)],
            )
            if isinstance(x, torch.Tensor)
            else None
            if (at, None) in self.dims
            else repr(x)
            for at, x in enumerate(leaves)
        ]

    def sizes_in(self, leaves: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Each dimension, with its size."""
        for (at, axis), dim in self.dims.items():
            yield dim, leaves[at] if axis is None else leaves[at].shape[axis]

    def names_in(self, leaves: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """The name of each `Dim`, with a size that has its symbol and no other."""
        for dim, size in self.sizes_in(leaves):
            if _kind(dim) == "NAMED" and isinstance(size, torch.SymInt):
                root = getattr(dim, "root", None)  # that of `2 * n` is `n`
                if root is None or not size.node.expr.is_Symbol:
                    yield (root or dim).__name__, size

    def conditions(self, sizes: Iterable[tuple[Any, polynomial.Dim]]) -> Iterator[Condition]:
        """What the caller's own bounds and names demand."""
        named: dict[str, polynomial.Dim] = {}
        for dim, size in (pairs := list(sizes)):
            low, high = _limits(dim)
            # Torch takes a least size of 2 for no bound at all.
            yield from [at_most(low, size)] if low is not None and low > 2 else []
            yield from [at_most(size, high)] if high is not None else []
            if _kind(dim) == "NAMED":
                yield from same_size(named.setdefault(dim.__name__, size), size)
        for dim, size in pairs:
            if (root := getattr(dim, "root", None)) and root.__name__ in named:  # such as 2 * n
                yield from same_size(dim.fn(named[root.__name__]), size)

    def admits(self, inputs: tuple[Any, ...]) -> bool:
        leaves, structure = pytree.tree_flatten(with_plain_dicts(inputs))
        if structure != self._structure or self._forms_of(leaves) != self._forms:
            return False
        return all(is_nonnegative(x.margin) for x in self.conditions(self.sizes_in(leaves)))

    def loosened(self, hint: Any, *, but_automatic: bool = False) -> Any:
        """The shapes, with this hint of `torch.export.Dim` for each dimension that may vary."""
        positions = count()

        def entry(_: Any) -> Any:
            at = next(positions)
            axes = {
                axis: Dim.AUTO if but_automatic and _kind(dim) == "AUTO" else hint
                for (leaf, axis), dim in self.dims.items()
                if leaf == at
            }
            return axes.get(None, axes or None)

        return _mapped(self._structure, self.shapes, entry)

    def enlarged(self, leaves: Sequence[Any]) -> list[Any]:
        """Torch would fix a size of 0 or 1, so one that must vary is traced as 2."""
        leaves = list(leaves)
        for (at, axis), dim in self.dims.items():
            x = leaves[at]
            if axis is not None and x.shape[axis] < 2 and _kind(dim) != "AUTO":
                shape = [2 if each == axis else size for each, size in enumerate(x.shape)]
                leaves[at] = torch.empty_permuted(
                    shape, memory_order(x), dtype=x.dtype, device=x.device
                )
        return leaves


def request_for(source: Any, examples: tuple[Any, ...], dynamic_shapes: Any) -> Request:
    shapes = by_position(dynamic_shapes, source, examples, argument_names(source, len(examples)))
    try:
        return Request(shapes, examples)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError):
        raise InputError(
            "dynamic_shapes must nest as the inputs do, with a Dim or None for an axis"
        ) from None


def exported_names(leaves: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """As `Request.names_in`, for an exported program. One that has been saved has lost them."""
    shapes = (x.shape if isinstance(x, torch.Tensor) else [x] for x in leaves)
    for size in (x for shape in shapes for x in shape if isinstance(x, torch.SymInt)):
        environment = size.node.shape_env
        given = getattr(environment, "source_name_to_debug_name", {})
        for symbol in size.node.expr.free_symbols if given else ():
            # The source of the `n` in `2 * n` is that name itself.
            names = (given.get(x.name, x.name) for x in environment.var_to_sources.get(symbol, ()))
            yield from ((name, size) for name in names if name.isidentifier())
