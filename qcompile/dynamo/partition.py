"""Splits a functional ATen graph into the parts that compile and the ops that must run in eager."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx import markers
from qcompile.exporter.fx.native.quantization import Quantization
from qcompile.exporter.fx.native.value import Native
from qcompile.exporter.fx.tensors import TORCH_DTYPES
from qcompile.exporter.fx.translating.aliasing import Storage
from qcompile.exporter.fx.translating.boundary import Boundary, Inputs, translate
from qcompile.exporter.fx.translating.walk import Translation, Unknown
from qcompile.ir.graph import Origin
from qcompile.signature import Structure
from qcompile.torch_private import pytree

# Given a part as a graph of ours and as an FX module, returns what to call in its place.
PartCompiler = Callable[[Captured, GraphModule], Callable[..., Any]]
_NUMBERS = (torch.SymInt, torch.SymBool, torch.SymFloat, int, float)


def protect_from_decomposition(module: GraphModule) -> None:
    """Rewrites the two calls in a Dynamo graph whose meaning AOTAutograd would change."""
    for node in module.graph.nodes:
        example = node.meta.get("example_value")
        if not isinstance(example, torch.Tensor):
            continue
        if node.target in ("dequantize", torch.dequantize) and len(node.args) == 1:
            # A fake quantized tensor claims to be float, so this would be dropped.
            node.op, node.target = "call_function", markers.dequantize
        elif node.target is torch.nn.functional.interpolate and not example.requires_grad:
            names = ("input", "size", "scale_factor", "mode")
            given = {"mode": "nearest", **dict(zip(names, node.args, strict=False)), **node.kwargs}
            factors = given.get("scale_factor")
            if isinstance(factors, int | float):
                factors = [factors] * (example.dim() - 2)
            is_constant = not pytree.tree_any(lambda x: isinstance(x, Node), factors)
            is_plain = not given.get("recompute_scale_factor") and not any(node.args[5:])
            if factors and is_constant and is_plain and str(given["mode"]).startswith("nearest"):
                exact = given["mode"] != "nearest"
                node.target, node.kwargs = markers.nearest, {}
                node.args = (given["input"], None, list(map(float, factors)), exact)
    module.recompile()


class Partition:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._trial = module, Translation()
        inputs = Inputs(self._trial)
        operands, self.problems = [], list[tuple[Origin, str]]()
        for node in module.graph.find_nodes(op="placeholder"):
            try:
                operands.append(inputs.add(node.name, node.meta.get("val"))[0])
            except UnsupportedError as error:
                operands.append(Unknown())
                self.problems.append((Origin(op="placeholder"), str(error)))
        self._trial.run(module, operands)
        self.problems += self._trial.problems.values()
        self.is_on_gpu = any("cuda" in _devices(node) for node in module.graph.nodes)
        self._compiled = self._compilable()

    def _compilable(self) -> set[Node]:
        nodes, trial = list(self._module.graph.nodes), self._trial
        compiled: set[Node] = set()
        incomplete: set[Node] = set()
        for node in nodes:
            if node.op != "call_function" or node in trial.problems or node in trial.skipped:
                continue
            # A part's results are all on one device, so beside a GPU the CPU's ops stay in eager.
            if self.is_on_gpu and "cpu" in _devices(node):
                continue
            used = (x for x in node.users if x.target is operator.getitem and x.users)
            if any(
                isinstance(trial.values[x], Unknown) for x in used
            ):  # such as what only gradients need
                incomplete.add(node)
            if node in incomplete or (
                node.target is operator.getitem and node.args[0] in incomplete
            ):
                continue
            value = node.meta.get("val")
            is_bookkeeping = (
                value is None or isinstance(value, _NUMBERS) or node.target is operator.getitem
            )
            if not is_bookkeeping or compiled.intersection(node.all_input_nodes):
                compiled.add(node)
        # Compiled results are fresh memory, so a view whose aliasing could show stays in eager.
        for node in reversed(nodes):
            eager_users = [user for user in node.users if user not in compiled]
            if _is_view(node):
                shows = any(user.op == "output" or _is_view(user) for user in eager_users)
                is_idle = len(eager_users) == len(node.users) and node.args[0] not in compiled
                stays = shows or is_idle
            else:
                stays = bool(eager_users) and isinstance(
                    node.meta.get("val"), torch.SymBool | torch.SymFloat
                )
            if stays:
                compiled -= {
                    node,
                    *(user for user in node.users if user.target is operator.getitem),
                }
        return compiled

    def joined(self, compile_part: PartCompiler) -> GraphModule:
        """The graph again, with one call in place of each compiled part."""
        # Each node runs as late as it can, which keeps a dequantize beside the ops that use it.
        # Counted from the end, even rounds are eager and odd rounds compiled.
        nodes = list(self._module.graph.nodes)
        rounds: dict[Node, int] = {}
        for node in reversed(nodes):
            latest = max((rounds[user] for user in node.users), default=0)
            rounds[node] = latest + (latest % 2 != (node in self._compiled))
        for node in nodes:  # a tuple cannot cross between rounds, and an assertion has no users
            operands = [rounds[x] for x in node.all_input_nodes if x in self._compiled]
            if (
                node in self._compiled
                and operands
                and (node.target is operator.getitem or not node.users)
            ):
                rounds[node] = min(operands)
        # Eager ops keep their order, in case they draw random numbers or have other effects.
        while late := self._out_of_order(nodes, rounds):
            for node in reversed(nodes):
                latest = max([late.get(node, rounds[node]), *(rounds[user] for user in node.users)])
                rounds[node] = latest + (latest % 2 != (node in self._compiled))
        graph, copies = Graph(), dict[Node, Node]()
        for node in nodes:
            if node.op in ("placeholder", "get_attr"):
                copies[node] = graph.node_copy(node)
        for number in range(max(rounds.values()), -1, -1):
            members = [node for node in nodes if rounds[node] == number and node not in copies]
            if number % 2 == 0:
                for node in members:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
            elif members:
                part, inputs, outputs = self._extracted(members)
                function = compile_part(self._translated(part, inputs, len(outputs)), part)
                call = graph.call_function(function, tuple(copies[x] for x in inputs))
                for at, node in enumerate(outputs):
                    copies[node] = graph.call_function(operator.getitem, (call, at))
        return GraphModule(self._module, graph)

    def _out_of_order(self, nodes: list[Node], rounds: dict[Node, int]) -> dict[Node, int]:
        late, earliest = {}, 0
        for node in reversed(nodes):
            if node.op == "call_function" and node not in self._compiled and node.is_impure():
                if rounds[node] < earliest:
                    late[node] = earliest
                earliest = max(earliest, rounds[node])
        return late

    def _extracted(self, members: list[Node]) -> tuple[GraphModule, list[Node], list[Node]]:
        inside = set(members)
        operands = [x for node in members for x in node.all_input_nodes if x not in inside]
        placeholders = self._module.graph.find_nodes(op="placeholder")
        sizes = [node for node in placeholders if isinstance(node.meta.get("val"), torch.SymInt)]
        inputs = [x for x in dict.fromkeys([*sizes, *operands]) if x.op != "get_attr"]
        outputs = [node for node in members if not inside.issuperset(node.users)]
        graph, copies = Graph(), dict[Node, Node]()
        for node in inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in dict.fromkeys([*(x for x in operands if x.op == "get_attr"), *members]):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        return GraphModule(self._module, graph), inputs, outputs

    def _translated(self, part: GraphModule, inputs: list[Node], outputs: int) -> Captured:
        natives = {}
        for at, node in enumerate(inputs):
            value = self._trial.values[node]
            if isinstance(value, Storage) and isinstance(native := value.read(), Native):
                dtype = markers.quantized_dtype(TORCH_DTYPES[native.codes.dtype])
                natives[at] = Quantization(dtype, native.scheme, native.axis)
        leaf = Structure()
        names = tuple(node.name for node in inputs)
        result = Structure("tuple", (leaf,) * outputs)
        return translate(part, Boundary(names, (leaf,) * len(inputs), result, natives=natives))


def _devices(node: Node) -> set[str]:
    return {
        x.device.type
        for x in pytree.tree_leaves(node.meta.get("val"))
        if isinstance(x, torch.Tensor)
    }


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and _is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))
