"""Traces what an op must know when it is compiled back to the inputs and sizes that decide it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from qcompile.errors import VaryingInputError
from qcompile.exporter.onnx.sizes import OnnxSizes
from qcompile.ir import ops
from qcompile.ir.graph import Node, NotConstantError, SizeSource
from qcompile.ir.polynomial import Dim, Symbol, symbols_of

_MOST_FIXED_ELEMENTS = 64

# The model's inputs whose values count, and its symbolic sizes.
Causes = frozenset[Node | Symbol]


class UnlikeBranchesError(NotConstantError):
    """No one type covers the results of both branches, so the choice must be known."""


class Deciders:
    def __init__(self, sizes: OnnxSizes) -> None:
        self._sizes = sizes
        self._found: dict[Node | Symbol, Causes | None] = {}

    def of(self, error: Exception) -> Causes | None:
        """What to fix so that the current op no longer fails so, if anything would do.

        A branch that is known not to run is not translated. Only sizes and single numbers are
        fixed for that, since a choice by other data would take a build for each call.
        """
        if isinstance(error, NotConstantError):
            most = 1 if isinstance(error, UnlikeBranchesError) else _MOST_FIXED_ELEMENTS
            if causes := self._causes(error.unknown, most):
                return causes
        return next(filter(None, (self._causes([x], 1) for x, _ in self._sizes.path)), None)

    def _causes(self, unknown: Iterable[Node | Dim], most: int) -> Causes | None:
        items = [x for each in unknown for x in self._items(each)]
        pending = list(items)
        while pending:
            item = pending[-1]
            sources = () if item in self._found else self._sources(item)
            if missing := [x for x in sources or () if x is not item and x not in self._found]:
                pending += missing
            elif pending.pop() not in self._found:
                is_own = sources is not None and item in sources
                self._found[item] = frozenset([item]) if is_own else self._united(sources)
        causes = self._united(items)
        sizes = (x.type.size for x in causes or () if isinstance(x, Node))
        return causes if causes and all(isinstance(n, int) and n <= most for n in sizes) else None

    @staticmethod
    def _items(unknown: Node | Dim) -> Iterable[Node | Symbol]:
        return [unknown] if isinstance(unknown, Node) else symbols_of(unknown)

    def _united(self, items: Sequence[Node | Symbol] | None) -> Causes | None:
        parts = [self._found[x] for x in items or ()]
        return None if items is None or None in parts else frozenset().union(*filter(None, parts))

    def _sources(self, item: Node | Symbol) -> Sequence[Node | Symbol] | None:
        """A cause is its own source. None is for what no caller can fix."""
        sizes = self._sizes
        if isinstance(item, Symbol):
            if item in sizes.steps:
                return None
            return [next((node for symbol, node in sizes.measured if symbol == item), item)]
        if sizes.is_derived(item):
            return [x for entry in sizes.dims(item) for x in symbols_of(entry)]
        if isinstance(item.op, ops.If):
            return item.inputs[:1]
        if item.is_tuple or item is sizes.seeds:
            return None
        if not isinstance(item.op, ops.Input):
            return [*item.inputs, *item.symbols]
        if item.op.position < 0 or (item.rank > 1 and item.type.size != 1):
            return None
        return list(item.symbols) or [item]


def varying(
    message: str,
    each: Iterable[Iterable[Node | Symbol]],
    inputs: Mapping[str, Node],
    given_sizes: Sequence[tuple[Dim, SizeSource]],
) -> VaryingInputError:
    causes = {x for causes in each for x in causes}
    values = [name for name, node in inputs.items() if node in causes]
    axes = [source for dim, source in given_sizes if not causes.isdisjoint(symbols_of(dim))]
    listed = ", ".join([*(f"the value of input {x!r}" for x in values), *map(str, axes)])
    return VaryingInputError(
        f"{message}\nThis follows from what may vary between calls: {listed}.",
        values,
        [(x.input, x.axis or 0) for x in axes],
    )
