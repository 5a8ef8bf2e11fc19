"""The structural hash of a graph."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import numpy as np

from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import Symbol


def digest(graph: Graph) -> bytes:
    """Covers every op, attribute, weight, origin, region and size, and no object's identity."""
    number = {node: at for at, node in enumerate(dict.fromkeys([*graph.inputs, *graph.nodes]))}
    state = hashlib.sha256()

    def add(value: object) -> None:
        state.update(f"<{type(value).__name__}>".encode())
        if isinstance(value, Node):
            add(number[value])
        elif isinstance(value, Graph):
            state.update(digest(value))
        elif isinstance(value, np.ndarray):
            add((value.dtype, value.shape))
            state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, Symbol):
            add((value.key, value.interval))
        elif isinstance(value, Mapping):
            add(list(value.items()))
        elif isinstance(value, tuple | list):
            state.update(f"{len(value)}:".encode())
            for item in value:
                add(item)
        elif is_dataclass(value):
            add([getattr(value, each.name) for each in fields(value)])
        else:
            state.update(repr(value).encode())

    for node in number:
        add((node.op, node.origin, node.inputs))
    add([getattr(graph, each.name) for each in fields(graph)])
    return state.digest()
