"""A model's own functions: how many nodes they stand for, and their inlining."""

from __future__ import annotations

from collections.abc import Iterable
from graphlib import TopologicalSorter

import onnx
from onnx import defs, inliner

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import MOST_NODES
from qcompile.exporter.onnx.files import MOST_NESTING, all_nodes
from qcompile.exporter.onnx.registry import TRANSLATORS, domain_of

_Key = tuple[str, str, str]


def _by_key(model: onnx.ModelProto) -> dict[_Key, onnx.FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def _key(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def refuse_large(model: onnx.ModelProto) -> None:
    """Counts before inlining, since a few functions can stand for any number of nodes."""
    functions = _by_key(model)
    sizes: dict[_Key, int] = {}

    def size(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MOST_NESTING:
            raise UnsupportedError(f"functions may call each other at most {MOST_NESTING} deep")
        keys = list(map(_key, all_nodes(nodes)))
        for key in keys:
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
        return sum(1 + sizes.get(key, 0) for key in keys)

    if size(model.graph.node, 0) > MOST_NODES:
        raise UnsupportedError(f"the graph has more than {MOST_NODES:,} nodes")


def needed_functions(model: onnx.ModelProto) -> list[onnx.FunctionProto]:
    """Those that are called. As in ONNX Runtime, a function never replaces a known op."""
    functions = {
        key: f
        for key, f in _by_key(model).items()
        if (domain_of(f.domain), f.name) not in TRANSLATORS
        and not defs.has(f.name, domain_of(f.domain))
    }
    needed: list[onnx.FunctionProto] = []
    bodies = [model.graph.node]
    for nodes in bodies:
        for key in map(_key, all_nodes(nodes)):
            if key in functions:
                needed.append(functions.pop(key))
                bodies.append(needed[-1].node)
    return needed


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner drops the defaults of attributes, so each call is given them beforehand.

    Callers go first, since an attribute that they hand on may turn out to be absent.
    """
    functions, order = _by_key(model), TopologicalSorter[_Key]()
    for key, function in functions.items():
        order.add(key)
        for called in filter(functions.__contains__, map(_key, all_nodes(function.node))):
            order.add(called, key)
    order.prepare()
    while ready := {key: functions[key] for key in order.get_ready()}:
        for node in all_nodes(model.graph.node):
            if _key(node) in ready:
                given = {x.name for x in node.attribute}
                defaults = ready[_key(node)].attribute_proto
                node.attribute.extend(x for x in defaults if x.name not in given)
        outer = onnx.ModelProto(
            ir_version=model.ir_version,
            opset_import=model.opset_import,
            graph=model.graph,
            functions=ready.values(),
        )
        model = inliner.inline_local_functions(outer)
        order.done(*ready)
    return model
