"""Walks an ONNX graph and translates each node."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import MutableMapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import MOST_AXES, MOST_ELEMENTS, SourceCall
from qcompile.exporter.onnx import operators  # noqa: F401  (registers the translators)
from qcompile.exporter.onnx.files import array_of, subgraphs
from qcompile.exporter.onnx.registry import TRANSLATORS, Call, domain_of
from qcompile.exporter.onnx.sizes import OnnxSizes
from qcompile.exporter.onnx.values import Value, constant, moved, node_of
from qcompile.ir.graph import Node, Origin, coming_from
from qcompile.ir.types import Array, GraphError

# An array is an initializer that nothing has read yet. None is the result of a failed node.
Scope = MutableMapping[str, Value | Array | None]
# The checker knows nothing of other domains' ops, and not all about the standard ones.
_MALFORMED = (
    ValueError,
    IndexError,
    KeyError,
    TypeError,
    AttributeError,
    ArithmeticError,
    AssertionError,
)


class _ReportedError(Exception):
    """A subgraph failed, for causes that are among the problems already."""


class Translation:
    def __init__(self, opset: int) -> None:
        self.sizes = OnnxSizes()
        self.calls: list[SourceCall] = []
        self.problems: list[tuple[Origin, str]] = []
        self._opset, self._serial = opset, count()

    def run(self, graph: onnx.GraphProto, outer: Scope) -> list[Value]:
        """Goes on past a node that fails, so that one error can list every unknown op."""
        scope: Scope = ChainMap({x.name: array_of(x, None) for x in graph.initializer}, outer)
        for node in graph.node:
            place = f"node {node.name or next(iter(node.output), '')!r}"
            origin = Origin(f"{next(self._serial)}:{node.name}", node.op_type, place)
            results: list[Value] = []
            try:
                with coming_from(origin):
                    results = self._node(node, scope, origin)
            except (UnsupportedError, GraphError) as error:
                self.problems.append((origin, str(error)))
            except _ReportedError:
                pass
            except _MALFORMED as error:
                self.problems.append((origin, _misfit(error)))
            scope.update(dict.fromkeys(node.output))
            scope.update(zip(node.output, results, strict=False))
        outputs = (_read(scope, output.name) for output in graph.output)
        return [value for value in outputs if value is not None]

    def _subgraph(self, scope: Scope, graph: onnx.GraphProto) -> list[Value]:
        results = self.run(graph, scope)
        if len(results) < len(graph.output):
            raise _ReportedError
        return results

    def _node(self, node: onnx.NodeProto, scope: Scope, origin: Origin) -> list[Value]:
        domain = domain_of(node.domain)
        translator = TRANSLATORS.get((domain, node.op_type))
        if translator is None:
            raise UnsupportedError(
                f"not supported (domain {domain})" if domain else "not supported"
            )
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        operands = [_read(scope, name) if name else None for name in node.input]
        if any(name and x is None for name, x in zip(node.input, operands, strict=True)):
            return []
        while operands and operands[-1] is None:
            operands.pop()
        wanted = max((at + 1 for at, name in enumerate(node.output) if name), default=0)
        call = Call(node.op_type, self._opset, wanted, self.sizes, partial(self._subgraph, scope))
        results = translator(call, *operands, **attributes)
        results = results if isinstance(results, list) else [results]
        if len(results) < wanted and not self.problems:
            raise UnsupportedError(f"its output {node.output[wanted - 1]!r} is not supported")
        for result in results:
            require_moderate(node_of(result))
        results = [moved(result, self.sizes.settled) for result in results]
        if not any(subgraphs([node])):
            self.calls.append(
                SourceCall(
                    origin,
                    (node, self._opset),
                    tuple(operands),
                    tuple(results[:wanted]),
                    self.sizes.path,
                )
            )
        return results


def _misfit(error: Exception) -> str:
    if unknown := re.search(r"unexpected keyword argument ('.*?')", str(error)):
        return f"the attribute {unknown[1]} is not supported"
    return f"its inputs or attributes do not fit ({error})"


def require_moderate(node: Node) -> None:
    sizes = [dim for dim in node.shape if isinstance(dim, int)]
    if node.rank > MOST_AXES:
        raise UnsupportedError(f"a tensor may have at most {MOST_AXES} axes")
    if min(sizes, default=0) < 0:
        raise UnsupportedError(f"a tensor cannot have the type {node.type}")
    if math.prod(filter(None, sizes)) > MOST_ELEMENTS:
        raise UnsupportedError(f"a tensor may have at most {MOST_ELEMENTS:,} elements")


def _read(scope: Scope, name: str) -> Value | None:
    value = scope[name]
    if isinstance(value, np.ndarray):
        value = scope[name] = constant(value)
    return value


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value, None)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
