"""Lets the backend pack weights that Dynamo hands it as inputs, and notices when they change."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.tensors import array_of, readers_of
from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import symbols_of
from qcompile.ir.types import BF16, F16, DType, is_integer
from qcompile.signature import TensorSpec
from qcompile.torch_private import optional, storage_identity

# Weights that take more values than this are not weights, and are packed at each call instead.
_MOST_VERSIONS = 8


# The static inputs that a node is made of; None if it depends on anything else.
_Sources = frozenset[Node] | None


def _is_narrow(dtype: DType) -> bool:
    return is_integer(dtype) or dtype in (F16, BF16)


def _weight_inputs(
    graph: Graph, given: Sequence[_Sources], is_packed: Callable[[DType], bool]
) -> set[Node]:
    """The static inputs that a product's weights are made of, where some have such a dtype."""
    sources, found = dict(zip(graph.inputs, given, strict=True)), set[Node]()
    for node in graph.nodes:
        parts = [sources[operand] for operand in node.inputs]
        for region in node.op.regions:
            found |= _weight_inputs(region, parts[len(parts) - len(region.inputs) :], is_packed)
        is_product = isinstance(node.op, ops.Contraction)
        if is_product and parts[1] and any(is_packed(x.dtype) for x in parts[1]):
            found |= parts[1]
        is_derived = None not in parts and not is_product and not node.op.regions
        sources.setdefault(node, frozenset().union(*filter(None, parts)) if is_derived else None)
    return found


_stamps = WeakIdKeyDictionary()
_copies = WeakValueDictionary[object, torch.Tensor]()
_latest_stamp = [object()]
_stamping = threading.Lock()


def _is_lent(tensor: torch.Tensor) -> bool:
    """Whether an array of another library may lie over its memory, and write with no trace.

    NumPy's holds a second tensor on the storage, and leaves that unresizable. DLPack's holds this
    tensor.
    """
    storage_owners, tensor_owners = map(optional, ("storage_owners", "tensor_owners"))
    if storage_owners is None or tensor_owners is None or tensor_owners(tensor) > 1:
        return True
    if tensor.untyped_storage().resizable():
        return False
    harmless = 2 + readers_of(tensor)  # with this tensor, and the storage's Python object
    return bool(storage_owners(storage_identity(tensor)) > harmless)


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
            _stamps[storage] = _latest_stamp[0] = object()
            # Memory that torch has lent, or does not own, gets a new stamp every time.
            if not _is_lent(tensor):
                with suppress(RuntimeError):
                    mark(tensor)
    return _stamps[storage], tensor.storage_offset(), tensor.stride()


def _glance(weights: Sequence[torch.Tensor]) -> object:
    """Far quicker than their stamps. Unless it is None, it changes whenever any of those does."""
    is_marked, address = map(optional, ("is_copy_on_write", "address_for_reading"))
    if is_marked is None or address is None or not all(map(is_marked, weights)):
        return None
    return _latest_stamp[0], list(map(address, weights))


def _has_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Also where they are NaN. Whole words are compared several times as fast as bytes."""
    if a.shape != b.shape:
        return False
    order = sorted(range(a.dim()), key=a.stride, reverse=True)
    rows = [x.detach().cpu().permute(order).contiguous().view(-1).view(torch.uint8) for x in (a, b)]
    if not any(x.numel() % 8 or x.storage_offset() % 8 for x in rows):
        rows = [x.view(torch.int64) for x in rows]
    return torch.equal(*rows)


def _copy_of(tensor: torch.Tensor, stamp: tuple[object, ...]) -> torch.Tensor:
    """On the host, where memory is less scarce. The graphs of one model share it."""
    key = *stamp, tensor.shape, tensor.dtype
    copy = _copies.get(key)
    return _copies.setdefault(key, tensor.detach().to("cpu", copy=True)) if copy is None else copy


@dataclass
class Bound:
    """A model for one value of the weights. It takes the other inputs."""

    captured: Captured
    model: Callable[..., Any]
    weights: dict[int, torch.Tensor]  # copies, by their position among all the inputs
    stamps: list[tuple[object, ...]]

    @cached_property
    def _is_taken(self) -> list[bool]:
        count = len(self.weights) + len(self.captured.signature.inputs)
        return [at not in self.weights for at in range(count)]

    def arguments(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return list(compress(inputs, self._is_taken))

    def all_inputs(self, arguments: Sequence[Any], like: Sequence[Any]) -> list[Any]:
        """With the copies, since taking the address of an original would clear its mark."""
        rest = iter(arguments)
        return [
            next(rest) if x else self.weights[at].to(like[at].device)
            for at, x in enumerate(self._is_taken)
        ]


def _without_inputs(
    captured: Captured, values: Mapping[Node, Node], dropped: Container[int]
) -> Captured:
    """The nodes take these values, and the signature loses the leaves at those positions."""
    graph, signature = captured.graph, captured.signature
    rest = [node for node in graph.inputs if node not in values]
    renumbered = {x: ops.Input(at, x.type)() for at, x in enumerate(rest)}
    changed = graph.map_nodes(lambda old, node: values.get(old) or renumbered.get(old, node))
    kept = [at for at in range(len(signature.inputs)) if at not in dropped]
    return replace(
        captured,
        graph=replace(
            changed,
            inputs=tuple(renumbered.values()),
            updates=tuple((output, rest.index(graph.inputs[at])) for output, at in graph.updates),
        ),
        signature=replace(
            signature,
            names=tuple(signature.names[at] for at in kept),
            arguments=tuple(signature.arguments[at] for at in kept),
            inputs=tuple(signature.inputs[at] for at in kept),
            updates=tuple((kept.index(at), spec) for at, spec in signature.updates),
        ),
    )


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
        self._versions: list[Bound] = []
        self._latest: tuple[object, Bound | None] = None, None
        nodes, written = iter(captured.graph.inputs), dict(captured.signature.updates)
        candidates = {}
        for position, spec in enumerate(captured.signature.inputs):
            if isinstance(spec, TensorSpec):
                codes, *parameters = (next(nodes) for _ in spec.buffer_dtypes)
                is_fixed = not parameters and not any(map(symbols_of, codes.shape))
                if position in static and position not in written and is_fixed:
                    candidates[codes] = position, spec
        given = [frozenset([x]) if x in candidates else None for x in captured.graph.inputs]
        self._frozen, self._quantized = (
            {at: (node, spec) for node, (at, spec) in candidates.items() if node in weights}
            for weights in (
                _weight_inputs(captured.graph, given, x) for x in (_is_narrow, is_integer)
            )
        )

    @cached_property
    def _unfrozen(self) -> Bound:
        return Bound(self._captured, self._compile(self._captured), {}, [])

    def bound(self, inputs: Sequence[Any]) -> Bound:
        weights = [inputs[position] for position in self._frozen]
        if not weights:
            return self._unfrozen
        seen, latest = self._latest
        if latest is None or seen is None or seen != _glance(weights):
            if (latest := self._version_for(weights)) is None and self._stops_packing_floats():
                return self.bound(inputs)
            latest = latest or self._unfrozen
            self._latest = _glance(weights), latest
        return latest

    def _stops_packing_floats(self) -> bool:
        """Training changes 16-bit weights at every step, so they get only one version."""
        if has_floats := self._frozen != self._quantized:
            self._frozen, self._versions, self._latest = self._quantized, [], (None, None)
        return has_floats

    def _version_for(self, weights: Sequence[torch.Tensor]) -> Bound | None:
        stamps = list(map(_stamp, weights))
        if known := next((each for each in self._versions if each.stamps == stamps), None):
            return known
        for version in self._versions:
            states = zip(stamps, version.stamps, weights, version.weights.values(), strict=True)
            if all(now == then or _has_same_bits(x, copy) for now, then, x, copy in states):
                version.stamps = stamps
                return version
        if len(self._versions) >= (_MOST_VERSIONS if self._frozen == self._quantized else 1):
            return None
        copies = dict(zip(self._frozen, map(_copy_of, weights, stamps), strict=True))
        constants = {
            node: build.constant(array_of(copies[at]).transpose(spec.order))
            for at, (node, spec) in self._frozen.items()
        }
        frozen = _without_inputs(self._captured, constants, copies)
        self._versions.append(Bound(frozen, self._compile(frozen), copies, stamps))
        return self._versions[-1]
