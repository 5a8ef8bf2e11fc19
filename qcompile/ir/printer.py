"""A graph as text, one node a line."""

from __future__ import annotations

import dataclasses
import hashlib
import textwrap
from collections import Counter
from enum import Enum

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, Op
from qcompile.ir.types import Array, TensorType

_MOST_SHOWN = 6


def graph_text(graph: Graph) -> str:
    """Values are numbered op by op, so that one more op renames few of the others."""
    names: dict[Node, str] = {}
    lines, counts = list[str](), Counter[str]()
    for node in dict.fromkeys([*graph.inputs, *graph.nodes]):
        if isinstance(node.op, ops.Constant):
            names[node] = constant_text(node.op.value)
            continue
        names[node] = f"%{node.op.name}{counts[node.op.name]}"
        counts[node.op.name] += 1
        arguments = [*(names[operand] for operand in node.inputs), *_attributes(node.op)]
        lines.append(f"{names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})")
        for region in node.op.regions:
            lines += ["  {", textwrap.indent(graph_text(region), "    "), "  }"]
    lines += [f"{symbol} = {names[node]}" for symbol, node in graph.measured_sizes]
    lines.append(f"return {', '.join(names[node] for node in graph.outputs)}".rstrip())
    return "\n".join(lines)


def constant_text(value: Array) -> str:
    if value.size <= _MOST_SHOWN and value.ndim < 2:
        return f"{value.dtype.name}({value.tolist()!r})"
    return f"{TensorType(value.dtype, value.shape)}{_attribute(value)}"


def _attributes(op: Op) -> list[str]:
    shown_elsewhere = (
        "dtype",
        "type",
        "shape",
        "bodies",
        "function" if isinstance(op, ops.Math) else "",
    )
    return [
        f"{field.name}={_attribute(getattr(op, field.name))}"
        for field in dataclasses.fields(op)
        if field.name not in shown_elsewhere and not isinstance(getattr(op, field.name), Graph)
        if field.repr or getattr(op, field.name) != field.default
    ]


def _attribute(value: object) -> str:
    if isinstance(value, np.ndarray):
        value = value.tobytes()
    if isinstance(value, bytes):
        return "#" + hashlib.sha256(value).hexdigest()[:12]
    if isinstance(value, Op):
        return f"{value.name}({', '.join(_attributes(value))})"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    return value.name.lower() if isinstance(value, Enum) else str(value)
