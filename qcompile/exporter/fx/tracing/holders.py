"""Reads and writes what Python objects hold, without running any code of theirs.

A subclass may override any method, and a proxy even `__class__` and `__dict__`. So an object is
known by its real type, and is touched only through the built-in type that stores its contents.
"""

from __future__ import annotations

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal

import numpy as np
import torch

from qcompile.torch_private import untraced

ABSENT: Any = object()
Contents = dict[Any, Any]
_MOST_ARRAY_BYTES = 1 << 16  # a larger array is taken for data, and not for a counter or a flag


@dataclass(frozen=True)
class Holder:
    """Binds keys to values. `write` takes what it holds now, and what it is to hold."""

    kind: Literal["attributes", "variables", "items", "elements", "generator", "setting"]
    read: Callable[[], Contents]
    write: Callable[[Contents, Contents], object]


def is_a(value: Any, kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def class_attributes(kind: type) -> Any:
    return type.__dict__["__dict__"].__get__(kind)


def lineage(kind: type) -> tuple[type, ...]:
    return type.__dict__["__mro__"].__get__(kind)


def own_dict(value: Any) -> Contents | None:
    for kind in lineage(type(value)):
        found = class_attributes(kind).get("__dict__")
        if is_a(found, GetSetDescriptorType | MemberDescriptorType):
            own = found.__get__(value)
            return own if is_a(own, dict) else None
    return None


def _by_key(put: Callable[[Any, Any], object], delete: Callable[[Any], object]) -> Any:
    def write(now: Contents, wanted: Contents) -> None:
        for key in now.keys() - wanted.keys():
            delete(key)
        for key, value in wanted.items():
            if now.get(key, ABSENT) is not value:
                put(key, value)

    return write


def of_dict(table: Contents, kind: Any = "items") -> Holder:
    base: Any = OrderedDict if is_a(table, OrderedDict) else dict
    put, delete = partial(base.__setitem__, table), partial(base.__delitem__, table)

    def write(now: Contents, wanted: Contents) -> None:
        # Only an entry that is taken out and put back can change its place.
        kept = [key for key in now if key in wanted]
        first = next((at for at, key in enumerate(wanted) if kept[at : at + 1] != [key]), len(kept))
        in_place = {key: wanted[key] for key in kept[:first]}
        _by_key(put, delete)(now, in_place)
        _by_key(put, delete)(in_place, wanted)

    return Holder(kind, lambda: dict(list(base.items(table))), write)


def of_variables(namespace: Contents, counts: Callable[[str, Any], bool]) -> Holder:
    return Holder(
        "variables",
        lambda: {key: x for key, x in list(dict.items(namespace)) if counts(key, x)},
        _by_key(partial(dict.__setitem__, namespace), partial(dict.__delitem__, namespace)),
    )


def of_collection(collection: Any) -> Holder:
    """A list, a deque or a set."""
    base: Any = next(x for x in (list, deque, set) if is_a(collection, x))

    def read() -> Contents:
        members = list(base.__iter__(collection))
        return {id(x): x for x in members} if base is set else dict(enumerate(members))

    def write(_: Contents, wanted: Contents) -> None:
        base.clear(collection)
        for member in wanted.values():
            (base.add if base is set else base.append)(collection, member)

    return Holder("elements", read, write)


def _of_descriptors(kind: Any, places: dict[str, tuple[Any, Any]]) -> Holder:
    def read() -> Contents:
        contents = {}
        for name, (descriptor, owner) in places.items():
            with suppress(AttributeError, ValueError):  # it is empty
                contents[name] = descriptor.__get__(owner)
        return contents

    return Holder(
        kind,
        read,
        _by_key(
            lambda name, value: places[name][0].__set__(places[name][1], value),
            lambda name: places[name][0].__delete__(places[name][1]),
        ),
    )


def of_cell(name: str, cell: CellType) -> Holder:
    return _of_descriptors("variables", {name: (vars(CellType)["cell_contents"], cell)})


def of_slots(value: Any) -> Holder | None:
    tables = (class_attributes(kind) for kind in lineage(type(value)))
    slots = {
        name: (descriptor, value)
        for table in tables
        if "__slots__" in table
        for name, descriptor in table.items()
        if is_a(descriptor, MemberDescriptorType)
    }
    return _of_descriptors("attributes", slots) if slots else None


def of_class(kind: type) -> Holder:
    return Holder(
        "attributes",
        # Python itself adds some special names at their first use.
        lambda: {key: x for key, x in list(class_attributes(kind).items()) if key[:2] != "__"},
        _by_key(partial(type.__setattr__, kind), partial(type.__delattr__, kind)),
    )


def _of_value(kind: Any, get: Callable[[], Any], put: Callable[[Any], object]) -> Holder:
    return Holder(kind, lambda: {None: get()}, lambda _, wanted: put(wanted[None]))


def _frozen(state: Any) -> Any:
    """NumPy's nested dicts and arrays, as tuples that can be compared."""
    if isinstance(state, dict):
        return "dict", tuple((key, _frozen(x)) for key, x in state.items())
    return ("array", state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _thawed(state: Any) -> Any:
    if not isinstance(state, tuple):
        return state
    if state[0] == "dict":
        return {key: _thawed(x) for key, x in state[1]}
    return np.frombuffer(state[2], state[1]).copy()


def _of_torch_generator(generator: torch.Generator) -> Holder:
    def get() -> bytes:
        with untraced():
            return generator.get_state().numpy().tobytes()

    def put(state: bytes) -> None:
        with untraced():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    return _of_value("generator", get, put)


def _of_numpy_generator(owner: Any) -> Holder:
    get = partial(owner.get_state, legacy=False)
    return _of_value("generator", lambda: _frozen(get()), lambda x: owner.set_state(_thawed(x)))


def of_raw_state(value: Any) -> Holder | None:
    """For a random number generator or a small array, whose contents are no Python objects."""
    kind: Any = type(value)
    if kind is random.Random:
        return _of_value("generator", value.getstate, value.setstate)
    if kind is torch.Generator:
        return _of_torch_generator(value)
    if kind is np.random.RandomState:
        return _of_numpy_generator(value)
    if kind is np.random.Generator:
        bits = value.bit_generator
        return _of_value(
            "generator", lambda: _frozen(bits.state), lambda x: setattr(bits, "state", _thawed(x))
        )
    if kind is bytearray and len(value) <= _MOST_ARRAY_BYTES:
        return _of_value("elements", partial(bytes, value), partial(value.__setitem__, slice(None)))
    if kind is np.ndarray and value.flags.writeable and value.dtype.kind in "biufc":
        view = value.view()  # its shape stays as it is

        def put(data: bytes) -> None:
            view[...] = np.frombuffer(data, view.dtype).reshape(view.shape)

        return (
            _of_value("elements", view.tobytes, put) if view.nbytes <= _MOST_ARRAY_BYTES else None
        )
    return None


def of_the_process() -> Iterator[tuple[str, set[str], Holder]]:
    """The generators and settings that all code shares, each with words that code changes it by."""
    yield "random", {"random"}, _of_value("generator", random.getstate, random.setstate)
    yield "numpy.random", {"random"}, _of_numpy_generator(np.random)
    yield "torch.default_generator", {"manual_seed"}, _of_torch_generator(torch.default_generator)
    for name in ("default_dtype", "num_threads", "deterministic_debug_mode"):
        get, put = (getattr(torch, f"{verb}_{name}") for verb in ("get", "set"))
        words = {f"set_{name}", "use_deterministic_algorithms"}
        yield f"torch.get_{name}()", words, _of_value("setting", get, put)
    for name, get in ("enabled", torch.is_autocast_enabled), ("dtype", torch.get_autocast_dtype):
        put = getattr(torch, f"set_autocast_{name}")
        holder = _of_value("setting", partial(get, "cpu"), partial(put, "cpu"))
        yield "torch.autocast", {put.__name__, "autocast"}, holder
