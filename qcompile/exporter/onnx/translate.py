"""Walks an ONNX graph and translates each node."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import MOST_AXES, MOST_ELEMENTS, SourceCall
from qcompile.exporter.onnx import operators  # noqa: F401  (registers the translators)
from qcompile.exporter.onnx.deciding import Causes, Deciders
from qcompile.exporter.onnx.definitions import evaluated, function_body, has_function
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


class Problem(NamedTuple):
    origin: Origin
    text: str
    is_misfit: bool  # the op is supported, but not its operands' shapes or values
    causes: Causes | None  # what a caller could fix


class _ReportedError(Exception):
    """A subgraph failed, for causes that are among the problems already."""


def _module(node: onnx.NodeProto) -> str:
    """PyTorch's exporter lists the modules around a node, outermost first, and then the node."""
    scopes = "".join(x.value for x in node.metadata_props if x.key == "pkg.torch.onnx.name_scopes")
    return "".join(re.findall(r"'([^']*)'", scopes)[-2:-1])


class Translation:
    def __init__(self, opset: int) -> None:
        self.sizes = OnnxSizes()
        self.calls: list[SourceCall] = []
        self.latest: Scope = {}  # of the graph that ended last, which finally is the model's own
        self.problems: list[Problem] = []
        self._deciders = Deciders(self.sizes)
        self._opset, self._serial = opset, count()

    def run(self, graph: onnx.GraphProto, outer: Scope) -> list[Value]:
        """Goes on past a node that fails, so that one error can list every unknown op."""
        scope: Scope = ChainMap({x.name: array_of(x, None) for x in graph.initializer}, outer)
        for node in graph.node:
            place = f"node {node.name or next(iter(node.output), '')!r}"
            origin = Origin(f"{next(self._serial)}:{node.name}", node.op_type, place, _module(node))
            results: list[Value] = []
            try:
                with coming_from(origin):
                    results = self._node(node, scope, origin)
            except _ReportedError:
                pass
            except (UnsupportedError, GraphError, *_MALFORMED) as error:
                is_worded = isinstance(error, UnsupportedError | GraphError)
                text, causes = str(error) if is_worded else _misfit(error), self._deciders.of(error)
                self.problems.append(Problem(origin, text, isinstance(error, GraphError), causes))
            scope.update(dict.fromkeys(node.output))
            scope.update(zip(node.output, results, strict=False))
        self.latest = scope
        outputs = (_read(scope, output.name) for output in graph.output)
        return [value for value in outputs if value is not None]

    def _subgraph(self, scope: Scope, graph: onnx.GraphProto, *operands: Value) -> list[Value]:
        given: Scope = {x.name: value for x, value in zip(graph.input, operands, strict=False)}
        results = self.run(graph, ChainMap(given, scope))
        if len(results) < len(graph.output):
            raise _ReportedError
        return results

    def _function(
        self, body: onnx.GraphProto, opset: int, operands: Mapping[str, Value]
    ) -> list[Value]:
        outer, self._opset = self._opset, opset
        try:
            return self._subgraph(dict(operands), body)
        finally:
            self._opset = outer

    def _standard(
        self,
        origin: Origin,
        name: str,
        operands: Sequence[Value | None],
        attributes: Mapping[str, Any],
    ) -> Value:
        names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
        node = helper.make_node(name, names, ["y"], **attributes)
        recorded = len(self.calls)
        (result,) = self._node(node, dict(zip(names, operands, strict=True)), origin)
        del self.calls[recorded:]  # validation checks the op that the model has
        return result

    def _node(self, node: onnx.NodeProto, scope: Scope, origin: Origin) -> list[Value]:
        domain = domain_of(node.domain)
        translator = TRANSLATORS.get((domain, node.op_type))
        refusal = UnsupportedError(f"not supported{f' (domain {domain})' if domain else ''}")
        operands = [_read(scope, name) if name else None for name in node.input]
        named = {name: x for name, x in zip(node.input, operands, strict=True) if x is not None}
        if named.keys() != set(filter(None, node.input)):
            if translator or has_function(node, self._opset):
                return []
            raise refusal
        if translator is None and (defined := function_body(node, named, self._opset)):
            return _in_order(node, self._function(*defined, named))
        while operands and operands[-1] is None:
            operands.pop()
        wanted = max((at + 1 for at, name in enumerate(node.output) if name), default=0)
        standard, inline = partial(self._standard, origin), partial(self._subgraph, scope)
        call = Call(node.op_type, self._opset, wanted, self.sizes, standard, inline)
        draws = self.sizes.draws
        try:
            if translator is None:
                raise refusal
            results = translator(call, *operands, **_attributes(node))
        except (UnsupportedError, GraphError):
            if (known := evaluated(node, named, self._opset)) is None:
                raise
            results = _in_order(node, known)
        results = results if isinstance(results, list) else [results]
        if len(results) < wanted and not self.problems:
            raise UnsupportedError(f"its output {node.output[wanted - 1]!r} is not supported")
        for result in results:
            require_moderate(node_of(result))
        results = [moved(result, self.sizes.settled) for result in results]
        if not any(subgraphs([node])) and draws == self.sizes.draws:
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


def _in_order(node: onnx.NodeProto, results: list[Value]) -> list[Value]:
    """One for each output. An omitted output gets another's value, which nothing reads."""
    given = iter(results)
    return [next(given) if name else results[0] for name in node.output]


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _attribute(attribute) for attribute in node.attribute}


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
