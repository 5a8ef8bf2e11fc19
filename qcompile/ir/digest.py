"""The structural hash of a graph."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np

from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import Symbol
from qcompile.ir.types import Array

_PLAIN = frozenset([int, bool, float, str, type(None)])
_THREADS, _LARGE_BYTES = 4, 1 << 16


def digest(graph: Graph) -> bytes:
    """Covers every op, attribute, weight, origin, region and size, and no object's identity."""
    number = {node: at for at, node in enumerate(dict.fromkeys([*graph.inputs, *graph.nodes]))}
    large: list[Future[bytes]] = []

    def text(value: Any) -> str:
        kind: Any = type(value)
        if kind in _PLAIN:
            return repr(value)
        if kind is Node:
            return f"%{number[value]}"
        if isinstance(value, tuple | list):
            inner = ",".join(map(text, value))
        elif isinstance(value, Graph):
            inner = digest(value).hex()
        elif isinstance(value, np.ndarray):
            is_turned = value.flags.f_contiguous and not value.flags.c_contiguous
            inner, stored = (
                f"{value.dtype.str}{value.dtype.type}{value.shape}{is_turned}",
                value.T if is_turned else value,
            )
            if value.nbytes >= _LARGE_BYTES:
                large.append(pool.submit(_of_bytes, stored))
            else:
                inner += _of_bytes(stored).hex()
        elif isinstance(value, Symbol):
            inner = text((value.key, value.interval))
        elif isinstance(value, Mapping):
            inner = text(list(value.items()))
        elif (names := _field_names(kind)) is not None:
            inner = ",".join([text(getattr(value, name)) for name in names])
        else:
            inner = repr(repr(value))
        return f"{kind.__name__}({inner})"

    with ThreadPoolExecutor(_THREADS) as pool:
        lines = [text((node.op, node.origin, node.inputs)) for node in number]
        lines.append(text([getattr(graph, each.name) for each in fields(graph)]))
    state = hashlib.sha256("\n".join(lines).encode(errors="surrogatepass"))
    for each in large:
        state.update(each.result())
    return state.digest()


@cache
def _field_names(kind: type) -> list[str] | None:
    return [each.name for each in fields(kind)] if is_dataclass(kind) else None


def _of_bytes(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
