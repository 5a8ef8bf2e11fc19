"""Lets a model write `int(tensor)` or `float(tensor)` where `tensor.item()` would do.

Python's `int` and `float` can return no symbol, and no hook changes that. So where such a call has
stopped a trace, the next one runs with a look-alike among the globals of that one Python module.
"""

from __future__ import annotations

import dis
import gc
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from qcompile.exporter.fx.source_lines import is_users
from qcompile.exporter.fx.tracing.model_code import with_nested
from qcompile.torch_private import is_fake

_KINDS: dict[str, type] = {"int": int, "float": float}


def needing_a_value(error: BaseException | None) -> tuple[FrameType, int] | None:
    """The model's frame and line, if the error is that Python needed a tensor's value there."""
    if not isinstance(error, GuardOnDataDependentSymNode):
        return None
    places = reversed(list(traceback.walk_tb(error.__traceback__)))
    return next((x for x in places if is_users(x[0].f_code.co_filename)), None)


class NumberCalls:
    def __init__(self) -> None:
        self._places: dict[tuple[int, str], dict[str, Any]] = {}

    def learn_from(self, error: BaseException | None) -> bool:
        """Whether another trace may get further."""
        if (place := needing_a_value(error)) is None:
            return False
        namespace, known = place[0].f_globals, len(self._places)
        loads = (x for x in dis.get_instructions(place[0].f_code) if x.opname == "LOAD_GLOBAL")
        for name in {x.argval for x in loads} & _KINDS.keys() - namespace.keys():
            if not _is_identity_tested(name, namespace):
                self._places[id(namespace), name] = namespace
        return len(self._places) > known

    @contextmanager
    def installed(self) -> Iterator[None]:
        tracers = {threading.get_ident()}
        for (_, name), namespace in self._places.items():
            namespace[name] = _look_alike(_KINDS[name], lambda: threading.get_ident() in tracers)
        try:
            yield
        finally:
            tracers.clear()
            for (_, name), namespace in self._places.items():
                del namespace[name]


def _is_identity_tested(name: str, namespace: dict[str, Any]) -> bool:
    """As in `type(x) is int`, which a look-alike would get wrong."""
    functions = (x for x in gc.get_referrers(namespace) if type(x) is FunctionType)
    codes = (each for x in functions for each in with_nested(x.__code__) if name in each.co_names)
    pairs = (pair for code in codes for pair in pairwise(dis.get_instructions(code)))
    return any(a.argval == name and b.opname == "IS_OP" for a, b in pairs)


def _look_alike(kind: type, is_tracing: Callable[[], bool]) -> type:
    """To other threads, and to whoever keeps it, it acts as the built-in type."""

    class LookAlike(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            x = args[0] if len(args) == 1 and is_tracing() else None
            if isinstance(x, torch.Tensor) and is_fake(x):
                x = (x if kind is float and x.is_floating_point() else x.to(torch.int64)).item()
            if isinstance(x, torch.SymInt | torch.SymFloat) and x.node.hint is None:
                return torch.sym_int(x) if kind is int else torch.sym_float(x)
            return kind(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        def __hash__(cls) -> int:
            return hash(kind)

    return LookAlike(kind.__name__, (kind,), {"__module__": "builtins", "dtype": np.dtype(kind)})
