"""Traces one layer of each kind, and repeats its graph with the weights of the others."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch

from qcompile.exporter.decoders.placeholders import Edge, Weight
from qcompile.exporter.fx import markers
from qcompile.exporter.fx.narrow_floats import as_codes
from qcompile.exporter.fx.tensors import contents_of
from qcompile.ir import build
from qcompile.ir.graph import Graph, Node, coming_from, topological
from qcompile.ir.types import TensorType
from qcompile.torch_private import is_wrapper_subclass, pytree

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_NUMBER = "layer_idx"
_IGNORED = (_NUMBER, "extra_repr", "_modules", "_is_hf_initialized")


class _HiddenNumber:
    """Takes the place of a layer's number. A layer that computes with it fails to trace."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("the layer depends on its own number")

    __bool__ = __eq__ = __hash__ = __str__ = _refuse


@contextmanager
def with_attribute(module: torch.nn.Module, name: str, value: Any) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _described(value: Any, tensors: list[torch.Tensor]) -> object:
    """Equal for values that differ at most in the elements of their tensors, which it lists."""
    if is_wrapper_subclass(value):
        names, context = value.__tensor_flatten__()
        parts = tuple((name, _described(getattr(value, name), tensors)) for name in names)
        return type(value), value.dtype, value.shape, repr(context), parts
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return tuple((key, _described(x, tensors)) for key, x in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(_described(x, tensors) for x in value)
    if isinstance(value, torch.nn.Module) and not any(value.children()):  # a function in a wrapper
        return type(value), _described(vars(value), tensors)
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()


class Layers:
    def __init__(self, model: torch.nn.Module) -> None:
        lists = [x for x in model.named_modules() if isinstance(x[1], torch.nn.ModuleList)]
        lists.append(("", torch.nn.ModuleList()))
        path, found = max(lists, key=lambda x: len(list(x[1].modules())))
        self._path, self._layers = str(path), list(found)
        self._tensors: list[list[torch.Tensor]] = [[] for _ in self._layers]
        self._kinds = list(map(self._kind, self._layers, self._tensors))
        self._places = {
            _place(x): (layer, at)
            for layer, tensors in enumerate(self._tensors)
            for at, x in enumerate(tensors)
        }
        self.begin()

    @staticmethod
    def _kind(layer: torch.nn.Module, tensors: list[torch.Tensor]) -> object:
        owns = (
            (path, type(x), {key: own for key, own in vars(x).items() if key not in _IGNORED})
            for path, x in layer.named_modules()
        )
        return tuple((path, kind, _described(own, tensors)) for path, kind, own in owns)

    @property
    def can_repeat(self) -> bool:
        """Not if layers share a tensor, since it could not be told whose it is."""
        return 0 < len(self._places) == sum(map(len, self._tensors))

    def begin(self) -> None:
        """Before each trace."""
        self._traced: dict[Hashable, tuple[int, Any, Any]] = {}
        self._model_of: dict[int, int] = {}

    @contextmanager
    def traced_once(self) -> Iterator[None]:
        with ExitStack() as changes:
            for at, layer in enumerate(self._layers):
                forward = partial(self._run, at, layer.forward)
                changes.enter_context(with_attribute(layer, "forward", forward))
                for module in (x for x in layer.modules() if _NUMBER in vars(x)):
                    changes.enter_context(with_attribute(module, _NUMBER, _HiddenNumber()))
            yield

    def _run(self, at: int, forward: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rest = pytree.tree_leaves_with_path((args, kwargs))
        given = tuple((str(path), repr(x) if isinstance(x, _PLAIN) else id(x)) for path, x in rest)
        key = self._kinds[at], hidden.dtype, given
        if key in self._traced:
            self._model_of[at], result, _ = self._traced[key]
            hidden = markers.layer_edge(hidden, at, "skipped")
            return (
                hidden if isinstance(result, torch.Tensor) else (hidden, *[None] * len(result[1:]))
            )
        result = forward(markers.layer_edge(hidden, at, "enters"), *args, **kwargs)
        # A layer that is given a dict may leave something in it for the next.
        if not any(isinstance(x, dict) for x in (*args, *kwargs.values())):
            self._traced[key] = at, result, rest
        if isinstance(result, torch.Tensor):
            return markers.layer_edge(result, at, "leaves")
        return markers.layer_edge(result[0], at, "leaves"), *result[1:]

    def owns(self, tensor: torch.Tensor) -> bool:
        return _place(tensor) in self._places

    def stored(self, tensor: torch.Tensor) -> Node:
        contents = contents_of(tensor)
        if not self.owns(tensor):
            return build.constant(contents)
        return Weight(*self._places[_place(tensor)], TensorType(contents.dtype, contents.shape))()

    def repeated(self, graph: Graph) -> Graph:
        edges = {x.op: x for x in graph.nodes if isinstance(x.op, Edge)}
        done: dict[Node, Node] = {}

        def weight(layer: int, number: int) -> Node:
            return build.constant(contents_of(as_codes(self._tensors[layer][number])))

        def copy_of(model: int, layer: int, hidden: Node) -> Node:
            entry, (last,) = edges[Edge(model, "enters")], edges[Edge(model, "leaves")].inputs
            own, paths = {entry: hidden}, [f"{self._path}.{at}." for at in (model, layer)]
            for node in topological([last], {entry}):
                if isinstance(node.op, Weight) and node.op.layer == model:
                    own[node] = weight(layer, node.op.number)
                elif not own.keys().isdisjoint(node.inputs):
                    origin = node.origin
                    module = f"{origin.module}.".replace(paths[0], paths[1])[:-1]
                    with coming_from(replace(origin, name=f"{origin.name}/{layer}", module=module)):
                        own[node] = node.op(*(own.get(x) or done[x] for x in node.inputs))
            return own[last]

        def visit(old: Node, node: Node) -> Node:
            op = node.op
            if isinstance(op, Weight):
                node = weight(op.layer, op.number)
            elif isinstance(op, Edge):
                (node,) = node.inputs
                if op.kind == "skipped":
                    node = copy_of(self._model_of[op.layer], op.layer, node)
            done[old] = node
            return node

        return graph.map_nodes(visit)
