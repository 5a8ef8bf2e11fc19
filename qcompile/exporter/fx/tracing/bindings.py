"""Everything in Python that a model can reach, so that what it changes is found and undone."""

from __future__ import annotations

import gc
import sys
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from qcompile.exporter.fx.tracing import holders
from qcompile.exporter.fx.tracing.holders import ABSENT, Contents, Holder, is_a
from qcompile.exporter.fx.tracing.model_code import ModelCode
from qcompile.torch_private import FakeTensor

_MOST_OBJECTS = 1_000_000
_MOST_UNNAMED_DEPTH = 3  # an object that the model's code does not name may lead anywhere
_MODULE_TABLES = ("_buffers", "_parameters", "_modules")
_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
# What these hold is not the model's. pytest puts calls of its own into a test's `assert`.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "qcompile", "_pytest"}
_LIBRARIES -= {"collections"}
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_MEMO = type(lru_cache(len))
_PARTS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# A model does not call these as it runs, and they name all that an object has.
_NEVER_RUN = {
    *("__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__", "__getstate__"),
    *("__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__", "__repr__", "__str__"),
}
_ORDER = object()  # the key under which a dict's entries are said to have moved


@dataclass(frozen=True)
class Change:
    name: str
    old: Any
    new: Any
    is_draw: bool = False  # of random numbers


class _Step(NamedTuple):
    """A value, and the way to it. Its name is made only if needed, since that takes a `repr`."""

    value: Any
    parent: _Step | None = None
    kind: str = "variables"
    key: Any = ""
    depth: int = 0

    def to(self, value: Any, kind: str = "", key: Any = None, deeper: int = 0) -> _Step:
        return _Step(value, self, kind, key, self.depth + deeper)

    @property
    def name(self) -> str:
        parts, step = [], self
        while step.kind != "variables" and step.parent is not None:
            if step.key is not _ORDER and step.kind in ("attributes", "items"):
                parts.append(f".{step.key}" if step.kind == "attributes" else f"[{step.key!r}]")
            step = step.parent
        return (step.key + "".join(reversed(parts))).lstrip(".")


@dataclass
class _Table:
    step: _Step
    holder: Holder
    before: Contents
    is_named: bool  # whether the model's code names each step on the way here


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) in _PLAIN and a == b


def _is_library(module: Any) -> bool:
    return type(module) is str and module.partition(".")[0] in _LIBRARIES


def _is_from_library(kind: type) -> bool:
    return _is_library(type.__dict__["__module__"].__get__(kind))


def _differing_keys(table: _Table, now: Contents) -> list[Any]:
    before = table.before
    keys = [
        key
        for key in {**before, **now}
        if not _is_same(before.get(key, ABSENT), now.get(key, ABSENT))
    ]
    if table.holder.kind == "items" and not keys and list(before) != list(now):
        return [_ORDER]
    return keys


class Bindings:
    """All that can be reached from the roots, as it is now.

    What the model's code names is followed to any depth, and the rest for a few steps.
    """

    def __init__(
        self, roots: Mapping[str, Any], *, is_model: bool = True, with_process: bool = False
    ) -> None:
        self.places = Counter[int]()  # how many bindings each object has
        self._tables: list[_Table] = []
        self._steps: list[_Step] = []
        self._memos: list[Any] = []
        self._code, self._by_name = ModelCode(), is_model
        self._is_shared = is_model and threading.active_count() > 1
        self._unnamed = defaultdict[Any, list[_Step]](list)
        self._variables: dict[int, tuple[_Table, set[str]]] = {}
        self._visited: set[int] = set()
        self._pending = deque(_Step(value, key=name) for name, value in roots.items())
        self._walk()
        words, code, self._code = self._code.words, self._code, ModelCode()
        self._by_name = False
        self._pending += (step for steps in self._unnamed.values() for step in steps)
        self._walk()
        self._code = code
        for name, own_words, holder in holders.of_the_process() if with_process else ():
            is_named = not words.isdisjoint(own_words)
            self._tables.append(_Table(_Step(None, key=name), holder, holder.read(), is_named))

    def _walk(self) -> None:
        while self._pending:
            step = self._pending.popleft()
            self.places[id(step.value)] += 1
            if id(step.value) not in self._visited and len(self._steps) < _MOST_OBJECTS:
                self._visited.add(id(step.value))
                self._steps.append(step)
                self._visit(step)

    def _follow(self, step: _Step, *, if_named: bool = False) -> None:
        if type(step.value) in _PLAIN:
            return
        if if_named and self._by_name and step.key not in self._code.words:
            self._unnamed[step.key].append(step)
        else:
            self._pending.append(step)

    def _table(self, step: _Step, holder: Holder) -> _Table:
        self._tables.append(table := _Table(step, holder, holder.read(), self._by_name))
        return table

    def _watch(self, step: _Step, holder: Holder | None, deeper: int = 0) -> None:
        if holder is not None:
            for key, x in self._table(step, holder).before.items():
                self._follow(
                    step.to(x, holder.kind, key, deeper), if_named=holder.kind == "attributes"
                )

    def _visit(self, step: _Step) -> None:
        value, kind = step.value, type(step.value)
        if is_a(value, dict):
            self._watch(step, holders.of_dict(value))
        elif is_a(value, list | deque | set):
            self._watch(step, holders.of_collection(value))
        elif is_a(value, tuple):
            for at, x in enumerate(tuple.__iter__(value)):
                self._follow(step.to(x, "items", at))
        elif (raw := holders.of_raw_state(value)) is not None:
            self._table(step, raw)
        for base, parts in _PARTS.items():
            for part in parts if issubclass(kind, base) else ():
                self._follow(step.to(vars(base)[part].__get__(value)))
        if is_a(value, torch.nn.Module):
            self._visit_module(step._replace(depth=0))
        elif not self._by_name and step.depth >= _MOST_UNNAMED_DEPTH:
            return
        elif kind is FunctionType:
            self._visit_function(step)
        elif kind in (_MEMO, cached_property):
            self._memos += [value] * (kind is _MEMO)
            self._follow(step.to(value.__wrapped__ if kind is _MEMO else value.func))
        elif is_a(value, type):
            self._visit_class(step)
        elif kind is SimpleNamespace or not (
            _is_from_library(kind) or is_a(value, torch.Tensor | ModuleType)
        ):
            own = holders.own_dict(value)
            self._watch(step, None if own is None else holders.of_dict(own, "attributes"), 1)
            self._watch(step, holders.of_slots(value), 1)
            self._follow(step.to(kind))

    def _visit_module(self, step: _Step) -> None:
        own = holders.own_dict(step.value) or {}
        # A graph module's other private attributes are its code.
        is_code = is_a(step.value, torch.fx.GraphModule)
        holder = holders.of_dict(own, "attributes")
        if is_code:
            holder = holders.of_variables(own, lambda key, _: key in _BOOKKEEPING or key[:1] != "_")
        table = self._table(step, Holder("attributes", holder.read, holder.write))
        for key, x in table.before.items():
            if key in _MODULE_TABLES and is_a(x, dict):
                members = self._table(step, holders.of_dict(x, "attributes")).before
                for name, member in members.items():
                    self._follow(step.to(member, "attributes", name))
            else:
                is_run = key in _BOOKKEEPING or key == "forward"
                self._follow(step.to(x, "attributes", key), if_named=not is_run)
        self._follow(step.to(type(step.value)))

    def _visit_class(self, step: _Step) -> None:
        if _is_from_library(step.value):
            return
        self._table(step, holders.of_class(step.value))
        for key, x in list(holders.class_attributes(step.value).items()):
            inner = step.to(x, "attributes", key, 1)
            if key == "forward" or (key[:2] == "__" and callable(x) and key not in _NEVER_RUN):
                self._follow(inner)
            elif key[:2] != "__" and not callable(x):
                self._follow(inner, if_named=True)
            elif key[:2] != "__" and self._by_name:  # a method counts only if it may be called
                self._follow(inner._replace(depth=_MOST_UNNAMED_DEPTH), if_named=True)
        for base in holders.lineage(step.value)[1:]:
            self._follow(step.to(base))

    def _visit_function(self, step: _Step) -> None:
        function = step.value
        if (wrapped := vars(function).get("__wrapped__")) is not None:
            self._follow(step.to(wrapped))
        if _is_library(function.__globals__.get("__name__")):
            return
        words = self._code.add(function.__code__)
        for word in words:
            self._pending += self._unnamed.pop(word, ()) if self._by_name else ()
        self._watch(step, holders.of_dict(vars(function), "attributes"), 1)
        for default in (function.__defaults__, function.__kwdefaults__):
            self._follow(step.to(default, deeper=1))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if id(cell) not in self._visited:
                self._visited.add(id(cell))
                self._watch(step, holders.of_cell(name, cell), 1)
        self._watch_variables(step, function.__globals__, words, set())

    def _watch_variables(
        self, step: _Step, namespace: Contents, words: set[str], seen: set[int]
    ) -> None:
        """Those that a function names, in its own Python module and in the ones that it imports."""
        if id(namespace) in seen or _is_library(dict.get(namespace, "__name__")):
            return
        seen.add(id(namespace))
        if id(namespace) not in self._variables:
            watched: set[str] = set()
            # An import cannot be undone.
            holder = holders.of_variables(
                namespace, lambda key, x: key in watched and not is_a(x, ModuleType)
            )
            self._variables[id(namespace)] = _Table(step, holder, {}, self._by_name), watched
            self._tables.append(self._variables[id(namespace)][0])
        table, watched = self._variables[id(namespace)]
        for word in sorted(words):
            value = dict.get(namespace, word, ABSENT)
            if is_a(value, ModuleType):
                self._watch_variables(step, holders.own_dict(value) or {}, words, seen)
            elif value is not ABSENT and word not in watched and word[:2] != "__":
                table.before[word] = value
                self._follow(step.to(value, "variables", word, 1))
        watched |= {word for word in words if word[:2] != "__"}

    def _is_the_models(self, table: _Table, key: Any, new: Any) -> bool:
        """Another thread may have made the change, if there is one, and the model could not."""
        code, kind = self._code, table.holder.kind
        if not self._is_shared or holds_traced_values([new]):
            return True
        if kind in ("generator", "setting"):
            return table.is_named
        if code.may_write_anywhere:
            return True
        if kind in ("attributes", "variables"):
            owner = table.step.value
            by_pytorch = is_a(owner, torch.nn.Module) and (
                key == "training"
                or is_a(new, torch.Tensor | torch.nn.Module)
                or _is_from_library(type(owner))
            )
            return by_pytorch or code.may_assign(key)
        fills_itself = type(table.step.value) not in (dict, list, set, deque)
        return table.is_named and (fills_itself or code.may_write_to_containers)

    def _changed(self) -> Iterator[tuple[_Table, Contents, list[Any], bool]]:
        """Each table, with what it holds, the keys that the model changed, and if those are all."""
        for table in self._tables:
            now = table.holder.read()
            keys = _differing_keys(table, now) if now or table.before else []
            if own := [key for key in keys if self._is_the_models(table, key, now.get(key))]:
                yield table, now, own, len(own) == len(keys)

    def changes(self) -> list[Change]:
        return [
            Change(
                table.step.to(None, table.holder.kind, key).name,
                table.before.get(key, ABSENT),
                now.get(key, ABSENT),
                table.holder.kind == "generator",
            )
            for table, now, keys, _ in self._changed()
            for key in keys
        ]

    def restore(self) -> None:
        """Also keeps fake tensors out of the model."""
        for table, now, keys, are_all in self._changed():
            undone = now | {key: table.before.get(key, ABSENT) for key in keys}
            kept = {key: x for key, x in undone.items() if x is not ABSENT}
            table.holder.write(now, table.before if are_all else kept)
        for memo in self._memos:
            # It has no way to drop one entry.
            entries = (x for x in gc.get_referents(memo) if not callable(x) and x is not vars(memo))
            if holds_traced_values(entries):
                memo.cache_clear()

    def reached(self) -> list[Any]:
        return [step.value for step in self._steps]


def reached_from(values: Iterable[Any]) -> list[Any]:
    return Bindings({"": tuple(values)}, is_model=False).reached()


def holds_traced_values(values: Iterable[Any]) -> bool:
    return any(is_a(x, _TRACED) for x in reached_from(values))
