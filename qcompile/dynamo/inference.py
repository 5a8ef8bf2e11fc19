"""Restates a Dynamo graph that needs no gradients in ATen's ops, without AOTAutograd.

AOTAutograd runs every call three times, to find writes and views and to remove them. The exporter
follows both itself. So this is many times quicker, for a graph that compiles whole. Any other
raises `UnsupportedError`, before anything has changed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from qcompile.dynamo.expansions import SYMBOLIC, Expander, Plain, Step, Wrapped, map_tensors
from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.narrow_floats import FLOAT8, decode_nf4, is_nf4, nf4_operands
from qcompile.exporter.fx.source_lines import place_of
from qcompile.exporter.fx.translating.boundary import Boundary, translate
from qcompile.progress import with_progress
from qcompile.signature import Structure
from qcompile.torch_private import (
    detect_fake_mode,
    is_static_input,
    pytree,
    schema_of,
    storage_identity,
)

# The packages whose functions keep no state of their own.
_STATELESS = {"torch", "operator", "_operator", "math", "builtins"}
_IDLE = {"_log_api_usage_once", "_set_grad_enabled", "_enter_autocast", "_exit_autocast"}
_CHECKS = {"_check", "_check_is_size", "_assert_scalar"}
_REMEMBERED_SIZES = 64


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _tensors(node: Node) -> list[torch.Tensor]:
    examples = pytree.tree_leaves(node.meta.get("example_value"))
    return [x for x in examples if isinstance(x, torch.Tensor)]


def _require_plain_inference(graph: Graph) -> None:
    """Then the nodes that switch gradients and autocast do nothing."""
    has_gradients, devices = torch.is_grad_enabled(), set[torch.device]()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module") or _name(node) == "requires_grad_":
            raise UnsupportedError("the graph has subgraphs, or sets up gradients")
        if _name(node) == "_set_grad_enabled":
            has_gradients = bool(node.args[0])
        if _name(node) == "_enter_autocast" and node.args[2:3] != (False,):
            raise UnsupportedError("the graph turns autocast on")
        for tensor in _tensors(node):
            devices.add(tensor.device)
            is_result = any(user.op == "output" for user in node.users)
            if tensor.grad_fn or (tensor.requires_grad and is_result):
                raise UnsupportedError("the graph needs gradients")
    if len(devices) != 1 or torch.is_autocast_enabled(devices.pop().type):
        raise UnsupportedError("the graph mixes devices, or autocast is on")
    if has_gradients != torch.is_grad_enabled():
        raise UnsupportedError("the graph leaves gradients switched")


class Inference:
    """`part` makes all new tensors and does all writes. Views of its results are taken in eager."""

    def __init__(self, module: GraphModule) -> None:
        _require_plain_inference(module.graph)
        # Its code is never generated, which would take long. Only validation runs it.
        self.part = GraphModule(torch.nn.Module(), Graph())
        self.static: set[str] = set()  # the names of its inputs that are parameters or buffers
        self._graph, self._outer = self.part.graph, Graph()
        self._expander = Expander(detect_fake_mode())
        self._outside: dict[Node, Node] = {}  # each one's counterpart in the outer graph
        self._views: set[Node] = set()
        self._read_only: set[Node] = set()
        self._symbols: dict[Any, Node] = {}
        self._sizes: dict[object, Node] = {}
        self._storages: dict[Node, int] = {}
        values: dict[Node, Any] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            values[node] = self._input(node)
        calls = [x for x in module.graph.nodes if x.op.startswith("call") and _name(x) not in _IDLE]
        for node in with_progress(calls, len(calls), "tracing", "call"):
            values[node] = self._call(node, torch.fx.map_arg((node.args, node.kwargs), values.get))
        self._results = self._operands(
            torch.fx.map_arg(module.graph.output_node().args[0], values.get)
        )
        returned = list(filter(_is_tensor, pytree.tree_leaves(self._results)))
        for node in returned:
            self._require_own(node)
        self._made = [x for x in dict.fromkeys(map(self._base, returned)) if x.op != "placeholder"]
        self._graph.output(tuple(self._made))
        for node in self._graph.find_nodes(op="placeholder"):
            if not node.users and _is_tensor(node):
                self._graph.erase_node(node)
        self._inputs = self._graph.find_nodes(op="placeholder")

    def _input(self, node: Node) -> Any:
        example, given = node.meta.get("example_value"), self._outer.placeholder(node.name)
        if isinstance(example, torch.SymInt):
            self._symbols[example.node.expr] = self._placeholder(given, example)
            return example
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError("an input is neither a tensor nor a size")

        def declared(x: Plain | Wrapped, source: Node) -> Plain | Wrapped:
            if isinstance(x, Wrapped):
                parts = {
                    name: declared(part, self._outer.call_function(getattr, (source, name)))
                    for name, part in x.parts.items()
                }
                if is_nf4(x.example):
                    return self._decoded(decode_nf4, nf4_operands(x.example, parts))
                return Wrapped(parts, x.kind, x.example)
            if x.example.dtype in FLOAT8:
                with x.example.fake_mode:  # type: ignore[attr-defined]
                    codes = self._expander.described(x.example.view(torch.uint8), lambda _: x.place)
                bits = declared(codes, self._outer.call_method("view", (source, torch.uint8)))
                return self._decoded(torch.ops.aten.view.dtype, (bits, x.example.dtype))
            own = self._placeholder(source, x.example)
            self._storages[own] = x.place
            if is_static_input(node):
                self.static.add(own.name)
            return Plain(own, x.kind, x.example)

        return declared(self._expander.described(example, storage_identity), given)

    def _decoded(self, op: Any, operands: tuple[Any, ...]) -> Plain:
        """A weight that the part takes as codes, so that a route can pack it."""
        decoded: Plain = self._expanded(op, op, (operands, {}), ("", ""))
        self._read_only.add(decoded.place)
        return decoded

    def _placeholder(self, source: Node, example: Any) -> Node:
        node = self._graph.placeholder(source.name)
        node.meta["val"], self._outside[node] = example, source
        return node

    def _call(self, node: Node, arguments: tuple[Any, Any]) -> Any:
        function: Any = node.target
        if function is operator.getitem and isinstance(arguments[0][0], tuple | list):
            return function(*arguments[0])
        if node.op == "call_method":
            function = lambda x, *args, **kwargs: getattr(x, _name(node))(*args, **kwargs)  # noqa: E731
        package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
        identity = node.target if package in _STATELESS else node
        count, place = len(self._graph.nodes), place_of(node)
        result = self._expanded(function, identity, arguments, place)
        if result is None and len(self._graph.nodes) == count and _name(node) not in _CHECKS:
            raise UnsupportedError(f"{_name(node)} may have an effect outside tensors")
        return result

    def _expanded(
        self, function: Any, identity: object, arguments: tuple[Any, Any], place: tuple[str, str]
    ) -> Any:
        try:
            expansion, nodes = self._expander.expand(function, identity, arguments)
        except Exception as error:  # if it is the model's fault, AOTAutograd will report it
            raise UnsupportedError(f"a call cannot be expanded: {error}") from error

        def placed(values: Any) -> Any:
            return map_tensors(values, lambda x: Plain(nodes[x.place], x.kind, x.example))

        for step in expansion.steps:
            nodes += self._add(step, self._operands(placed(step.arguments)), {"qcompile": place})
        return placed(expansion.result)

    def _add(self, step: Step, arguments: tuple[Any, Any], noted: dict[str, Any]) -> list[Node]:
        """Gives the nodes of its new tensors."""
        node = self._graph.call_function(step.op, *arguments)
        if schema_of(step.op).is_mutable:
            self._require_own(node.all_input_nodes[0])
        node.meta.update(val=step.example, custom=noted)
        made = [node] if isinstance(step.results, Plain) else []
        for at, result in enumerate(step.results if isinstance(step.results, tuple | list) else ()):
            if isinstance(result, tuple | list):
                raise UnsupportedError("an op returns lists of lists")
            if isinstance(result, Plain):
                made.append(self._graph.call_function(operator.getitem, (node, at)))
                made[-1].meta.update(val=result.example, custom=noted)
        if step.is_view:
            self._views.update([node, *made])
        return made

    def _operands(self, values: Any) -> Any:
        def operand(x: Any) -> Any:
            if isinstance(x, Wrapped):
                raise UnsupportedError("a result is a tensor subclass")
            if isinstance(x, torch.Tensor):  # as `torch.tensor` makes one
                self.part.register_buffer(name := f"constant_{len(self._graph.nodes)}", x)
                (node := self._graph.get_attr(name)).meta["val"] = detect_fake_mode().from_tensor(
                    x, static_shapes=True
                )
                return node
            if isinstance(x, SYMBOLIC):
                return self._size(x)
            return x.place if isinstance(x, Plain) else x

        return map_aggregate(values, operand)

    def _size(self, size: Any) -> Node:
        formula = size.node.expr
        if (key := (type(size), formula)) not in self._sizes:
            symbols, kind = list(formula.free_symbols), size.node.pytype
            if not self._symbols.keys() >= set(symbols):
                raise UnsupportedError("a size is no input of the graph")

            @lru_cache(_REMEMBERED_SIZES)
            def computed_size(*values: int) -> Any:
                return kind(formula.subs(dict(zip(symbols, values, strict=True))))

            sizes = tuple(self._symbols[x] for x in symbols)
            self._sizes[key] = self._graph.call_function(computed_size, sizes)
            self._sizes[key].meta["val"] = size
        return self._sizes[key]

    def _require_own(self, node: Node) -> None:
        """Of a tensor that is written or returned."""
        while node in self._views and node not in self._read_only:
            node = node.all_input_nodes[0]
        if node in self._read_only:
            raise UnsupportedError("a weight in float8 or NF4 is written or returned")

    def _base(self, node: Any) -> Node:
        while node in self._views:
            node = node.args[0]
        assert isinstance(node, Node)
        return node

    def captured(self) -> Captured:
        leaf, names = Structure(), tuple(x.name for x in self._inputs)
        result = Structure("tuple", (leaf,) * len(self._made))
        captured = translate(self.part, Boundary(names, (leaf,) * len(names), result))
        if captured.signature.state:
            raise UnsupportedError("random numbers must be PyTorch's own")
        storages = list(map(self._storages.get, self._inputs))
        if any(storages.count(storages[at]) > 1 for at, _ in captured.signature.updates):
            raise UnsupportedError("an input that is written shares memory with another")
        return captured

    @property
    def is_on_gpu(self) -> bool:
        return any(x.meta["val"].is_cuda for x in (*self._inputs, *self._made) if _is_tensor(x))

    def around(self, compiled: Callable[..., Sequence[Any]] | None) -> Callable[..., Any]:
        """What to call in the graph's place, given what to call in the part's."""
        outer, outside = self._outer, self._outside
        if compiled:
            call = outer.call_function(compiled, tuple(outside[x] for x in self._inputs))
            for at, node in enumerate(self._made):
                outside[node] = outer.call_function(operator.getitem, (call, at))

        def copied(node: Node) -> Node:
            if node not in outside:
                outside[node] = outer.node_copy(node, copied)
            return outside[node]

        outer.output(torch.fx.map_arg(self._results, copied))
        return GraphModule(torch.nn.Module(), outer).forward


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta["val"], torch.Tensor)
