"""Cuts the user's ONNX model into models of one node each, as the user wrote them.

Nothing here has been through opset conversion or inlining. A piece meets its translation only at
the names of the tensors that it reads and writes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from qcompile.exporter.captured import Captured, SourceCall
from qcompile.exporter.onnx.files import all_nodes, subgraphs
from qcompile.exporter.onnx.registry import MICROSOFT, MISPLACED
from qcompile.exporter.onnx.values import node_of
from qcompile.ir import ops
from qcompile.ir.graph import Origin
from qcompile.ir.types import I8, DType

# For each integer product, the positions of its weights and of their zero points.
_WEIGHTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "DynamicQuantizeMatMul": (1, 3),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
    "QGemm": (3, 5),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
}


@dataclass(frozen=True)
class Piece:
    nodes: tuple[onnx.NodeProto, ...]
    inputs: tuple[str, ...]  # without the model's own initializers
    outputs: tuple[str, ...]
    opsets: Sequence[onnx.OperatorSetIdProto]
    is_group: bool = False


def names_read(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    """With those that their subgraphs read, from within or without."""
    every = list(all_nodes(nodes))
    results = (x.name for graph in subgraphs(every) for x in graph.output)
    return list(dict.fromkeys(filter(None, [*(x for node in every for x in node.input), *results])))


def pieces_of(model: onnx.ModelProto, captured: Captured) -> list[SourceCall]:
    """Ops of constants come first, since a branch or a loop inherits their rounding."""

    def is_computed(call: SourceCall) -> bool:
        return not all(isinstance(node_of(x).op, ops.Constant) for x in call.operands)

    return sorted(_pieces(model, captured), key=lambda x: x.op.is_group or is_computed(x))


def _pieces(model: onnx.ModelProto, captured: Captured) -> Iterator[SourceCall]:
    """Each node of the graph, and then the ops inside its branches and functions."""
    stored = {x.name for x in model.graph.initializer}
    values = {name: x for name, x in captured.tensors.items() if name and name not in stored}
    makers = {name: node for node in model.graph.node for name in node.output if name}
    functions = {(x.domain, x.name) for x in model.functions}
    done, plain = set[str](), set[str]()
    for name in values:
        if name not in makers or name in done:
            continue
        last = makers[name]
        nodes = _with_unnamed(last, makers, values)
        inputs = tuple(x for x in names_read(nodes) if x in values and x not in last.output)
        outputs = tuple(x for x in last.output if x in values)
        is_group = any(subgraphs(nodes)) or any((x.domain, x.op_type) in functions for x in nodes)
        done.update(outputs)
        plain.update(() if is_group else outputs)
        yield SourceCall(
            Origin(name, last.op_type, f"node {last.name or last.output[0]!r}"),
            Piece(nodes, inputs, outputs, model.opset_import, is_group),
            tuple(values[x] for x in inputs),
            tuple(values[x] for x in outputs),
        )
    if done != plain:
        yield from (_inner(x) for x in captured.calls if plain.isdisjoint(x.op[0].output))


def _with_unnamed(
    last: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto], values: Mapping[str, Any]
) -> tuple[onnx.NodeProto, ...]:
    """A node whose result lost its name in conversion is checked with each node that reads it."""
    nodes = [last]
    for node in nodes:
        nodes += (makers[x] for x in names_read([node]) if x in makers and x not in values)
    return tuple({id(node): node for node in reversed(nodes)}.values())


def _inner(call: SourceCall) -> SourceCall:
    """Its weights come as operands, under names that no initializer of the model has."""
    original, opset = call.op
    node = onnx.NodeProto()
    node.CopyFrom(original)
    node.input[:] = [name and f"operand {at}" for at, name in enumerate(node.input)]
    node.domain = "" if node.op_type in MISPLACED else node.domain
    operands = {x: value for x, value in zip(node.input, call.operands, strict=False) if x}
    results = {x: value for x, value in zip(node.output, call.results, strict=False) if x}
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    piece = Piece((node,), tuple(operands), tuple(results), opsets)
    return SourceCall(call.origin, piece, (*operands.values(),), (*results.values(),), call.path)


def make_exact(body: onnx.GraphProto | onnx.FunctionProto, dtypes: Mapping[str, DType]) -> str:
    """Restates, in place and with the same meaning, each node that ONNX Runtime would not run as
    qcompile promises to. Gives what is wrong with any that cannot be restated.
    """
    nodes, flaws = [], [make_exact(graph, dtypes) for graph in subgraphs(body.node)]
    for node in body.node:
        if node.op_type == "TopK":  # `sorted=0` allows any order
            remove_attribute(node, "sorted")
        elif node.op_type == "MatMulNBits" and any(node.input[4:5]):
            if node.input[3]:
                flaws.append("ONNX Runtime drops the zero points of a MatMulNBits that has a g_idx")
            elif any(x.name == "bits" and x.i == 2 for x in node.attribute):
                flaws.append("ONNX Runtime misreads a 2-bit MatMulNBits that has a g_idx")
        elif node.op_type in _WEIGHTS and dtypes.get(node.input[_WEIGHTS[node.op_type][0]]) == I8:
            if dtypes.get(node.input[0]) == I8:
                flaws.append(f"ONNX Runtime may saturate in a {node.op_type} of signed codes")
            else:
                nodes += _with_unsigned_weights(node)
        nodes.append(node)
    if len(nodes) > len(body.node):
        del body.node[:]
        body.node.extend(nodes)
    return next(filter(None, flaws), "")


def remove_attribute(node: onnx.NodeProto, name: str) -> None:
    for attribute in [x for x in node.attribute if x.name == name]:
        node.attribute.remove(attribute)


def _with_unsigned_weights(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """ONNX Runtime saturates on signed weights only. Gives the nodes that add 128 to them."""
    half = f"{node.output[0]}: 128"
    constant = onnx.numpy_helper.from_array(np.array(128, np.int32))
    added = [helper.make_node("Constant", [], [half], value=constant)]
    for place in _WEIGHTS[node.op_type]:
        node.input.extend([""] * (place + 1 - len(node.input)))
        wide, moved, codes = (f"{node.output[0]}: {x} {place}" for x in ("wide", "moved", "codes"))
        if signed := node.input[place]:
            added.append(helper.make_node("Cast", [signed], [wide], to=TensorProto.INT32))
            added.append(helper.make_node("Add", [wide, half], [moved]))
        added.append(
            helper.make_node("Cast", [moved if signed else half], [codes], to=TensorProto.UINT8)
        )
        node.input[place] = codes
    return added
