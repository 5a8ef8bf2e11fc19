"""Lets the backend pack weights that Dynamo hands it as inputs, and notices when they change."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.tensors import array_of
from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import symbols_of
from qcompile.ir.types import is_integer
from qcompile.passes.driver import rewrite
from qcompile.signature import TensorSpec
from qcompile.torch_private import optional

# Weights that take more values than this are not weights, and are packed at each call instead.
_MOST_VERSIONS = 8


# The static inputs that a node is made of; None if it depends on anything else.
_Sources = frozenset[Node] | None


def _weight_inputs(graph: Graph, given: Sequence[_Sources]) -> set[Node]:
    """The static inputs that a product's weights are made of, where some of those are integers."""
    sources, found = dict(zip(graph.inputs, given, strict=True)), set[Node]()
    for node in graph.nodes:
        parts = [sources[operand] for operand in node.inputs]
        for region in node.op.regions:
            found |= _weight_inputs(region, parts[len(parts) - len(region.inputs) :])
        is_product = isinstance(node.op, ops.Contraction)
        if is_product and parts[1] and any(is_integer(x.dtype) for x in parts[1]):
            found |= parts[1]
        is_derived = None not in parts and not is_product and not node.op.regions
        sources.setdefault(node, frozenset().union(*filter(None, parts)) if is_derived else None)
    return found


_stamps = WeakIdKeyDictionary()
_copies = WeakValueDictionary[object, torch.Tensor]()
_stamping = threading.Lock()


def _stamp(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal stamps mean equal contents.

    A version counter misses writes through `.data`. But any access for writing clears a storage's
    copy-on-write mark, and with no second owner that mark costs no copy.
    """
    is_marked, mark = map(optional, ("is_copy_on_write", "lazy_clone"))
    if is_marked is None or mark is None:
        return (object(),)  # equal to no other, so the contents are compared
    storage = tensor.untyped_storage()
    if not is_marked(tensor) or storage not in _stamps:
        with _stamping:
            _stamps[storage] = object()
            # Memory that torch does not own gets a new stamp every time.
            with suppress(RuntimeError):
                mark(tensor)
    return _stamps[storage], tensor.storage_offset(), tensor.stride()


def _copy_of(tensor: torch.Tensor, stamp: tuple[object, ...]) -> torch.Tensor:
    """The graphs of one model share it."""
    key = *stamp, tensor.shape, tensor.dtype
    copy = _copies.get(key)
    return _copies.setdefault(key, tensor.detach().clone()) if copy is None else copy


@dataclass
class _Version:
    model: Callable[..., Any]
    weights: list[torch.Tensor]
    stamps: list[tuple[object, ...]]


class Freezer:
    """Finds the model that was compiled for the weights as they are now."""

    def __init__(
        self,
        captured: Captured,
        static: Collection[int],
        compile_model: Callable[[Captured], Callable[..., Any]],
    ) -> None:
        """`static` holds the positions of the inputs that are parameters or buffers."""
        self._captured, self._compile = captured, compile_model
        self._versions: list[_Version] = []
        nodes, written = iter(captured.graph.inputs), dict(captured.signature.updates)
        candidates = {}
        for position, spec in enumerate(captured.signature.inputs):
            if isinstance(spec, TensorSpec):
                codes, *parameters = (next(nodes) for _ in spec.buffer_dtypes)
                is_fixed = not parameters and not any(map(symbols_of, codes.shape))
                if position in static and position not in written and is_fixed:
                    candidates[codes] = position, spec
        given = [frozenset([x]) if x in candidates else None for x in captured.graph.inputs]
        weights = _weight_inputs(captured.graph, given)
        self._frozen = {
            at: (node, spec) for node, (at, spec) in candidates.items() if node in weights
        }

    @cached_property
    def _unfrozen(self) -> Callable[..., Any]:
        return self._compile(self._captured)

    def bound(self, inputs: Sequence[Any]) -> tuple[Callable[..., Any], Sequence[Any]]:
        """The model for these inputs, and what to call it with."""
        weights = [inputs[position] for position in self._frozen]
        if (version := self._version_for(weights) if weights else None) is None:
            return self._unfrozen, inputs
        arguments = list(inputs)
        for position, copy in zip(self._frozen, version.weights, strict=True):
            arguments[position] = copy  # taking the address of the original would clear its mark
        return version.model, arguments

    def _version_for(self, weights: Sequence[torch.Tensor]) -> _Version | None:
        stamps = list(map(_stamp, weights))
        if known := next((each for each in self._versions if each.stamps == stamps), None):
            return known
        for version in self._versions:
            states = zip(stamps, version.stamps, weights, version.weights, strict=True)
            if all(now == then or torch.equal(given, copy) for now, then, given, copy in states):
                version.stamps = stamps
                return version
        if len(self._versions) >= _MOST_VERSIONS:
            return None
        copies = list(map(_copy_of, weights, stamps))
        constants = {
            node: build.constant(array_of(copy).transpose(spec.order))
            for (node, spec), copy in zip(self._frozen.values(), copies, strict=True)
        }
        graph = rewrite(self._captured.graph, [constants.get])
        version = _Version(self._compile(replace(self._captured, graph=graph)), copies, stamps)
        self._versions.append(version)
        return version
