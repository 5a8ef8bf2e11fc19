"""Keeps each kernel's machine code from build to build, apart from the weights that it reads.

So other weights, or a model with layers of the same sizes, generate almost no code.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import Scaled
from qcompile.ir.graph import Node, Op
from qcompile.ir.polynomial import Atom, Expr, Named, Substitution, Symbol
from qcompile.lowering.kernels.fingerprints import Fingerprints, OpaqueError
from qcompile.lowering.planning.kernel import Launch

_MOST_VARIANTS = 8  # of one kernel, which differ in the constants that their code holds


class Store(Protocol):
    """Bytes by name, for one target and one version of the compiler."""

    def load(self, name: bytes) -> bytes | None: ...

    def store(self, entries: Mapping[bytes, bytes]) -> None: ...


class Operand(NamedTuple):
    """Among a launch's arguments, it stands for a node of the kernel, or for its check's number."""

    node: int
    is_check: bool = False


@dataclass(frozen=True)
class Written:
    """A kernel, in terms that fit any nodes of the same structure."""

    inlined: Mapping[int, Op]  # the constants whose values are in its code
    schedules: list[str]
    launches: list[Launch]


class KeptKernels:
    def __init__(self, store: Store, typical: Substitution) -> None:
        self._store, self._fingerprint = store, Fingerprints(typical)

    def load(self, structure: Hashable) -> list[Written]:
        with suppress(OpaqueError):
            if data := self._store.load(self._fingerprint(structure)):
                found: list[Written] = _Unpickler(data, self._fingerprint.names).load()
                return found
        return []

    def store(
        self, kernels: Mapping[Hashable, list[Written]], built: Callable[[Launch], Launch | None]
    ) -> None:
        entries = {}
        for structure, variants in kernels.items():
            finished = []
            for variant in variants[-_MOST_VARIANTS:]:
                made = (x if isinstance(x.function, bytes) else built(x) for x in variant.launches)
                if len(launches := list(filter(None, made))) == len(variant.launches):
                    finished.append(replace(variant, launches=launches))
            with suppress(OpaqueError):
                if finished:
                    name, data = self._fingerprint(structure), io.BytesIO()
                    _Pickler(data, self._fingerprint.names_in(structure)).dump(finished)
                    entries[name] = data.getvalue()
        self._store.store(entries)


class _Pickler(pickle.Pickler):
    """Sizes and constants are made anew, without what they have cached."""

    def __init__(self, file: io.BytesIO, names: frozenset[Named]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._names = names

    def persistent_id(self, x: object) -> str | None:
        """A named size may rest on thousands of others."""
        return x.key if isinstance(x, Named) and x in self._names else None

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Node) and isinstance(x.op, ops.Constant):  # a table of the kernel's own
            return build.constant, (x.op.value,)
        if isinstance(x, ops.Constant) and x.is_compared_by_value:
            return ops.Constant, (x.value,)
        if isinstance(x, Node | Op):
            raise OpaqueError(x)
        if isinstance(x, Expr):
            return Expr, (x.terms,)
        if isinstance(x, Named):
            return Named, (x.formula, x.interval)
        if isinstance(x, Symbol):
            return Symbol, (x.key, *x.interval)
        if isinstance(x, Scaled):
            return Scaled, (*x.operands, x.factor, x.single)
        return (type(x), x.operands) if isinstance(x, Atom) else NotImplemented


class _Unpickler(pickle.Unpickler):
    """The cache holds native code, so it is trusted already."""

    def __init__(self, data: bytes, names: Mapping[str, Named]) -> None:
        super().__init__(io.BytesIO(data))
        self._names = names

    def persistent_load(self, key: str) -> Named:
        return self._names[key]
