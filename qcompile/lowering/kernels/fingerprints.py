"""Names a kernel's structure by a hash that is the same in every process.

It follows every attribute of every object, down to the routes and their instruction sets, so a
new attribute cannot be forgotten. The store adds the version of the code.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from enum import Enum
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple

import numpy as np

from qcompile.ir.polynomial import Atom, Expr, Named, Substitution, names_of

_PLAIN = NoneType, int, float, str, bytes, range, Enum, np.dtype, type, BuiltinFunctionType


class OpaqueError(Exception):
    """Something in a kernel has no fingerprint, or cannot be stored."""


class _Known(NamedTuple):
    digest: bytes
    names: frozenset[Named]
    owner: object  # kept, so that its id is not reused


class Fingerprints:
    def __init__(self, typical: Substitution) -> None:
        self._typical = typical
        self._known: dict[int, _Known] = {}
        self.names: dict[str, Named] = {}  # every named size that it has met

    def __call__(self, value: object) -> bytes:
        return self._of(value).digest

    def names_in(self, value: object) -> frozenset[Named]:
        return self._of(value).names

    def _of(self, value: Any) -> _Known:
        if id(value) not in self._known:
            state = hashlib.sha256(f"{type(value).__module__}.{type(value).__qualname__}:".encode())
            names = frozenset(names_of(value) if isinstance(value, Expr) else ())
            self.names |= {x.key: x for x in names}
            for part in self._parts(value):
                if isinstance(part, _PLAIN):
                    state.update(f"{len(text := repr(part))}:{text}".encode())
                else:
                    known = self._of(part)
                    state.update(b"<" + known.digest)
                    names |= known.names
            self._known[id(value)] = _Known(state.digest(), names, value)
        return self._known[id(value)]

    def _parts(self, x: Any) -> tuple[Any, ...] | list[Any]:
        if isinstance(x, tuple | list):
            return x
        if isinstance(x, Expr | Atom):  # a schedule is tuned for typical sizes
            symbols = sorted(x.symbols, key=repr)
            return x.key, *((s.key, s.interval, repr(self._typical(s.value))) for s in symbols)
        if isinstance(x, np.ndarray | np.generic):
            return x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
        if isinstance(x, Mapping):
            return list(x.items())
        if isinstance(x, set | frozenset):
            return sorted(self((member,)) for member in x)
        if isinstance(x, FunctionType):
            cells = [cell.cell_contents for cell in x.__closure__ or ()]
            place = x.__module__, x.__qualname__, (code := x.__code__).co_firstlineno
            # Only lambdas can share a line.
            body = x.__name__ == "<lambda>" and (code.co_code, code.co_names, repr(code.co_consts))
            return place, body, cells, x.__defaults__, x.__kwdefaults__
        if isinstance(x, MethodType):
            return x.__self__, x.__func__
        if isinstance(x, partial):
            return x.func, x.args, x.keywords
        if not type(x).__module__.startswith("qcompile."):
            raise OpaqueError(type(x))
        attributes = vars(x).items()
        return [a for a in attributes if not isinstance(getattr(type(x), a[0], 0), cached_property)]
