"""What a model changes in Python while it runs: attributes, containers and variables.

Tracing runs the model once, so a change that later calls would see must be reproduced or refused.
"""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.tracing import Tracing
from qcompile.report import printable
from qcompile.torch_private import pytree

_MOST_OBJECTS = 200_000
_MOST_PLAIN_DEPTH = 3  # objects that are no modules may lead anywhere
_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
_LIBRARIES = {*sys.stdlib_module_names, "torch", "qcompile"}
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
ABSENT = object()


@dataclass(frozen=True)
class Change:
    name: str
    old: Any
    new: Any


@dataclass(frozen=True)
class _Table:
    """Something that binds keys to values, and what it held at first."""

    name: Callable[[Any], str]
    read: Callable[[], Mapping[Any, Any]]
    write: Callable[[Mapping[Any, Any]], object]
    before: Mapping[Any, Any]


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) and isinstance(a, tuple) and len(a) == len(b):
        return all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and a == b)


def _is_from_library(owner: Any) -> bool:
    return (getattr(owner, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _refill(container: Any, contents: Mapping[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(contents)
    else:
        (container.update if isinstance(container, set) else container.extend)(contents.values())


class Bindings:
    """All that can be reached from the roots, as it is now."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._tables: list[_Table] = []
        self._pending = [(name, value, 0) for name, value in roots.items()]
        self.places = Counter[int]()  # how many bindings each object has
        for name, value, depth in self._pending:
            self.places[id(value)] += 1
            if self.places[id(value)] == 1 and len(self._pending) < _MOST_OBJECTS:
                self._visit(name, value, depth)

    def _watch(
        self,
        name: Callable[[Any], str],
        read: Callable[[], Mapping[Any, Any]],
        write: Callable[[Mapping[Any, Any]], object],
        depth: int,
    ) -> None:
        self._tables.append(table := _Table(name, read, write, read()))
        self._pending += (
            (name(key), x, depth) for key, x in table.before.items() if not isinstance(x, _PLAIN)
        )

    def _watch_keys(
        self,
        name: Callable[[Any], str],
        table: dict[Any, Any],
        counts: Callable[[Any], bool],
        depth: int,
    ) -> None:
        def write(contents: Mapping[Any, Any]) -> None:
            for key in set(filter(counts, table)) - set(contents):
                del table[key]
            table.update(contents)

        self._watch(name, lambda: {key: x for key, x in table.items() if counts(key)}, write, depth)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        def attribute(key: Any) -> str:
            return f"{name}.{key}".lstrip(".")

        if isinstance(value, torch.nn.Module):
            own = vars(value)
            # A graph module's other attributes are its code.
            is_code = isinstance(value, torch.fx.GraphModule)
            self._watch_keys(
                attribute,
                own,
                lambda key: key not in _BOOKKEEPING and not (is_code and key.startswith("_")),
                0,
            )
            for table in _MODULE_TABLES:
                self._watch_keys(attribute, own.get(table, {}), lambda _: True, 0)
            hooks = (
                x
                for key in _BOOKKEEPING
                if key.endswith("hooks")
                for x in own.get(key, {}).values()
            )
            self._pending += ((name, x, 1) for x in (*hooks, type(value).forward))
        elif isinstance(value, dict):
            self._watch(
                lambda key: f"{name}[{key!r}]", lambda: dict(value), partial(_refill, value), depth
            )
        elif isinstance(value, list | deque | set):
            key_of = (lambda _, x: id(x)) if isinstance(value, set) else (lambda at, _: at)
            self._watch(
                lambda _: name,
                lambda: {key_of(at, x): x for at, x in enumerate(value)},
                partial(_refill, value),
                depth,
            )
        elif isinstance(value, tuple):
            self._pending += ((f"{name}[{at}]", x, depth) for at, x in enumerate(value))
        elif isinstance(value, MethodType | partial):
            parts = (
                (value.__self__, value.__func__)
                if isinstance(value, MethodType)
                else (value.func, value.args, value.keywords)
            )
            self._pending += ((name, x, depth) for x in parts)
        elif depth < _MOST_PLAIN_DEPTH and not isinstance(value, type | torch.Tensor):
            if isinstance(value, FunctionType):
                self._visit_function(value, depth + 1)
            elif hasattr(value, "__dict__") and (
                isinstance(value, SimpleNamespace) or not _is_from_library(type(value))
            ):
                self._watch_keys(attribute, vars(value), lambda _: True, depth + 1)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        if _is_from_library(function):
            return
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))

        def read() -> dict[str, Any]:
            return {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}

        def write(contents: Mapping[str, Any]) -> None:
            for name, value in contents.items():
                cells[name].cell_contents = value

        self._watch(str, read, write, depth)
        self._watch_keys(str, function.__globals__, set(code.co_names).__contains__, depth)

    def _changes_in(self, table: _Table) -> Iterator[Change]:
        now = table.read()
        for key in {**table.before, **now}:
            old, new = table.before.get(key, ABSENT), now.get(key, ABSENT)
            if not _is_same(old, new):
                yield Change(table.name(key), old, new)

    def changes(self) -> list[Change]:
        return [change for table in self._tables for change in self._changes_in(table)]

    def restore(self) -> None:
        """Also keeps fake tensors out of the model."""
        for table in self._tables:
            if any(self._changes_in(table)):
                table.write(table.before)

    def reached(self) -> list[Any]:
        return [value for _, value, _ in self._pending]


def refusal(name: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        printable(f"the model changes {name!r} as it runs, {why}. ")
        + "Keep state in a buffer of fixed shape, and return other values as results."
    )


def reproduce(bindings: Bindings, tracing: Tracing, result: Any) -> tuple[Any, list[str]]:
    """Turns each assignment of new state into a write to the old tensor, and gives the result.

    Also names the changes that depend on no input, which may be mere caches.
    """
    writes, caches = [], []
    for change in bindings.changes():
        old, new = change.old, change.new
        inner = Bindings({"": new}).reached()
        is_read = isinstance(old, torch.Tensor) and id(old) in tracing.read
        if not is_read and not any(map(tracing.depends_on_inputs, inner)):
            is_recomputed = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
            caches += [] if is_recomputed else [change.name]
        elif not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
            raise refusal(change.name, "and a compiled model cannot keep a new value there")
        elif (old.shape, old.dtype) != (new.shape, new.dtype):
            raise refusal(change.name, "to a tensor of another type")
        elif bindings.places[id(old)] > 1:
            raise refusal(change.name, "and its old tensor is in use elsewhere")
        else:
            writes.append((old, new.clone()))
    # The result may be one of the old tensors, which eager leaves as they were.
    result = pytree.tree_map_only(torch.Tensor, torch.clone, result) if writes else result
    for old, new in writes:
        old.copy_(new)
    return result, caches
