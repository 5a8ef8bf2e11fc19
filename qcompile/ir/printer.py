"""A graph as text, one node a line."""

from __future__ import annotations

import dataclasses
import hashlib
from enum import Enum

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, Op


def graph_text(graph: Graph) -> str:
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in dict.fromkeys([*graph.inputs, *graph.nodes]):
        if isinstance(node.op, ops.Constant) and not node.shape:
            names[node] = f"{node.dtype.name}({node.op.value.item()!r})"
            continue
        names[node] = f"%{len(lines)}"
        arguments = [*(names[operand] for operand in node.inputs), *_attributes(node.op)]
        lines.append(f"{names[node]}: {node.type} = {node.op.name}({', '.join(arguments)})")
    lines += [f"{symbol} = {names[node]}" for symbol, node in graph.measured_sizes]
    lines.append(f"return {', '.join(names[node] for node in graph.outputs)}")
    return "\n".join(lines)


def _attributes(op: Op) -> list[str]:
    shown_elsewhere = ("dtype", "type", "shape", "function" if isinstance(op, ops.Math) else "")
    return [
        f"{field.name}={_attribute(getattr(op, field.name))}"
        for field in dataclasses.fields(op)
        if field.name not in shown_elsewhere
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
