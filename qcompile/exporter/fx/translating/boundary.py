"""The edges of a graph: its buffers, laid out as they are in memory, and their description."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import MOST_AXES, Captured, unsupported
from qcompile.exporter.fx.dynamic_shapes import Request, exported_names
from qcompile.exporter.fx.guards import Assumptions
from qcompile.exporter.fx.markers import codes_dtype
from qcompile.exporter.fx.native.quantization import Quantization
from qcompile.exporter.fx.native.value import Native, Value, codes_of, native_from
from qcompile.exporter.fx.tensors import FUNCTIONS, dtype_of, memory_order, require_plain
from qcompile.exporter.fx.translating.aliasing import Storage
from qcompile.exporter.fx.translating.subclasses import OpenWeights, stored_constant
from qcompile.exporter.fx.translating.walk import Translation
from qcompile.exporter.layers.random import seeds_input
from qcompile.ir import build, ops
from qcompile.ir.evaluate import solve_sizes
from qcompile.ir.graph import Graph, Node, SizeSource
from qcompile.ir.polynomial import Dim, Shape, symbols_of
from qcompile.ir.types import F32, F64, I64, DType, TensorType
from qcompile.report import printable
from qcompile.signature import FixedSpec, Leaf, Signature, SizeSpec, Structure, TensorSpec
from qcompile.torch_private import is_wrapper_subclass, pytree


@dataclass(frozen=True)
class Boundary:
    """What an FX graph leaves unsaid. Placeholders that are not weights are the inputs' leaves."""

    names: tuple[str, ...]
    arguments: tuple[Structure, ...]
    result: Structure
    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)  # by placeholder name
    natives: Mapping[int, Quantization] = field(default_factory=dict)  # by position of the leaf
    # For each leading output that is the new value of a placeholder, that placeholder's name.
    written: tuple[str, ...] = ()
    ranges: Mapping[Any, Any] = field(default_factory=dict)
    guards: Sequence[str] = ()
    guard_names: Sequence[str] = ()  # what the guards call each leaf
    # For a model that qcompile traced, these take the place of the guards.
    assumptions: Assumptions | None = None
    request: Request | None = None
    open_weights: OpenWeights | None = None


class Inputs:
    def __init__(self, translation: Translation) -> None:
        self._sizes = translation.sizes
        self.nodes: list[Node] = []
        self.given_sizes: list[tuple[Dim, SizeSource]] = []

    def add(self, name: str, example: Any, native: Quantization | None = None) -> tuple[Any, Leaf]:
        if isinstance(example, torch.SymInt):
            self.given_sizes.append((self._sizes.declare(example, signed=True), SizeSource(name)))
            return example, SizeSpec(name)
        if not isinstance(example, torch.Tensor):
            return example, FixedSpec(name, example)
        try:
            require_plain(example)
            dtype = dtype_of(codes_dtype(native.dtype) if native else example.dtype)
            if example.dim() > MOST_AXES:
                raise UnsupportedError(f"a tensor may have at most {MOST_AXES} axes")
        except UnsupportedError as error:
            raise UnsupportedError(f"input {name!r}: {error}") from None
        shape, order = tuple(map(self._sizes.declare, example.shape)), memory_order(example)
        for axis, dim in enumerate(shape):
            if not isinstance(dim, int):
                self.given_sizes.append((dim, SizeSource(name, axis)))
        stored = self._buffer(dtype, tuple(shape[axis] for axis in order))
        value: Value = build.permute(stored, ops.Permute(order).inverse.order)
        if native is not None:
            channels = () if native.axis is None else (shape[native.axis],)
            dtypes = (F32, F32) if native.scheme == "per_channel_float" else (F64, I64)
            scale, zero = (self._buffer(each, channels) for each in dtypes)
            value = native_from(codes_of(value), scale, zero, native.axis)
        return Storage(value), _spec(name, value, order)

    def _buffer(self, dtype: DType, shape: Shape) -> Node:
        self.nodes.append(ops.Input(len(self.nodes), TensorType(dtype, shape))())
        return self.nodes[-1]


def _spec(name: str, value: Value, order: tuple[int, ...]) -> TensorSpec:
    codes = codes_of(value)
    shape = tuple(dim if isinstance(dim, int) else str(dim) for dim in codes.shape)
    if isinstance(value, Native):
        return TensorSpec(name, codes.dtype.name, shape, order, value.scheme, value.axis or 0)
    return TensorSpec(name, codes.dtype.name, shape, order)


def _buffers(value: Value, order: tuple[int, ...]) -> list[Node]:
    stored = build.permute(codes_of(value), order)
    return [stored, *value.vectors()] if isinstance(value, Native) else [stored]


def translate(
    module: torch.fx.GraphModule, boundary: Boundary, shared: Sequence[str] = ()
) -> Captured:
    """`shared` names the weights that the model mutates; they become inputs."""
    translation = Translation(boundary.assumptions)
    inputs, sizes = Inputs(translation), translation.sizes
    placeholders = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
    given = [name for name in placeholders if name not in boundary.weights]
    names = [
        leaf
        for name, structure in zip(boundary.names, boundary.arguments, strict=True)
        for leaf in structure.leaf_names(name)
    ]
    examples = [placeholders[key].meta.get("val") for key in given]
    sizes.name(
        boundary.request.names_in(examples) if boundary.request else exported_names(examples)
    )
    operands: dict[str, Any] = {}
    specs: dict[str, Any] = {}
    first_buffers: dict[str, int] = {}
    for position, (key, name) in enumerate(zip([*given, *shared], [*names, *shared], strict=True)):
        example, first_buffers[key] = placeholders[key].meta.get("val"), len(inputs.nodes)
        is_native = key in shared and boundary.weights[key].is_quantized
        native = (
            Quantization.of(boundary.weights[key]) if is_native else boundary.natives.get(position)
        )
        operands[key], specs[key] = inputs.add(name, example, native)
    for key, tensor in boundary.weights.items():
        operands.setdefault(key, stored_constant(tensor, boundary.open_weights))
    initial = {key: x.read() for key, x in operands.items() if isinstance(x, Storage)}

    translation.given = {x for x in operands.values() if isinstance(x, Storage)}
    sizes.seeds = seeds_input(len(inputs.nodes))
    results = translation.run(module, [operands[key] for key in placeholders])
    if translation.problems:
        raise unsupported(list(translation.problems.values()))
    for key, result in zip(boundary.written, results, strict=False):
        operands[key].write(result.read())
    mutated = [key for key, value in initial.items() if operands[key].read() is not value]
    if newly_shared := [key for key in mutated if key not in specs]:
        used = {
            key: x
            for key, x in boundary.weights.items()
            if placeholders[key].users or key in mutated
        }
        _refuse_aliases(used, newly_shared)
        return translate(module, boundary, [*shared, *newly_shared])

    outputs: list[Node] = []
    size_outputs: list[Dim] = []
    leaves: list[Leaf] = []
    returned = pytree.tree_leaves(module.graph.output_node().args[0])
    for position, (result, node) in enumerate(
        list(zip(results, returned, strict=True))[len(boundary.written) :]
    ):
        name = f"output_{position}"
        if isinstance(result, Storage):
            dtype_of(
                node.meta["val"].dtype
            )  # float8 weights are held as floats, which they are not
            order = memory_order(node.meta["val"])
            outputs += _buffers(result.read(), order)
            leaves.append(_spec(name, result.read(), order))
        elif isinstance(result, torch.SymInt):
            size_outputs.append(sizes.dim(result))
            leaves.append(SizeSpec(name))
        elif isinstance(result, torch.SymFloat | torch.SymBool):
            raise UnsupportedError("a result that is a Python float or bool must be a constant")
        else:
            leaves.append(FixedSpec(name, result))
    updates, places = [], []
    for key in mutated:
        if specs[key].scheme is None:
            places.append((len(outputs), first_buffers[key]))
        outputs += _buffers(operands[key].read(), specs[key].order)
        update = _spec(specs[key].name, operands[key].read(), specs[key].order)
        if (update.scheme, update.axis) != (specs[key].scheme, specs[key].axis):
            raise UnsupportedError(
                printable(
                    f"the model would change the scheme or the channel axis of {update.name!r}"
                )
            )
        updates.append((list(specs).index(key), update))

    _add_guards(translation, boundary, examples)
    solvable = solve_sizes((formula, 0) for formula, _ in inputs.given_sizes)
    for formula, source in inputs.given_sizes:
        if not symbols_of(formula) <= solvable.keys():
            raise UnsupportedError(f"{source} is {formula}, whose symbols no other size gives")
    graph = Graph(
        tuple(inputs.nodes),
        tuple(outputs),
        tuple(inputs.given_sizes),
        tuple(sizes.measured),
        tuple(size_outputs),
        tuple(sizes.conditions),
        sizes.hints,
        tuple(places),
    )
    signature = Signature(
        boundary.names,
        boundary.arguments,
        tuple(specs[key] for key in given),
        boundary.result,
        tuple(leaves),
        tuple(specs[key] for key in shared),
        tuple(updates),
    )
    state = tuple(boundary.weights[key] for key in shared)
    captured = Captured(
        graph,
        signature,
        state,
        FUNCTIONS,
        tuple(dict.fromkeys(translation.eager_faults)),
        calls=tuple(translation.calls),
        joined=tuple(translation.joined),
    )
    return captured.with_seeds(sizes.seeds) if sizes.draws else captured


def _refuse_aliases(weights: Mapping[str, torch.Tensor], mutated: Sequence[str]) -> None:
    """`weights` are those that the graph uses."""
    plain = {key: x for key, x in weights.items() if x.numel() and not is_wrapper_subclass(x)}
    addresses = {key: tensor.untyped_storage().data_ptr() for key, tensor in plain.items()}
    for key in filter(addresses.__contains__, mutated):
        if others := [x for x, at in addresses.items() if at == addresses[key] and x != key]:
            raise UnsupportedError(
                printable(
                    f"the model mutates {key!r}, a buffer that shares memory with {others[0]!r}"
                )
            )


def _add_guards(translation: Translation, boundary: Boundary, examples: Sequence[Any]) -> None:
    sizes = translation.sizes
    if boundary.assumptions and boundary.request:
        boundary.assumptions.require(sizes, layout_matters=translation.layout_matters)
        asked = ((dim, sizes.dim(size)) for dim, size in boundary.request.sizes_in(examples))
        for condition in boundary.request.conditions(asked):
            sizes.require(condition.margin, condition.text)
        return
    sizes.require_ranges(boundary.ranges)
    known: dict[str, Dim] = {}
    for name, example in zip(boundary.guard_names, examples, strict=False):
        if isinstance(example, torch.SymInt):
            known[name] = translation.sizes.dim(example)
        elif isinstance(example, torch.Tensor):
            for axis, size in enumerate(example.shape):
                known[f"{name}.size()[{axis}]"] = translation.sizes.dim(size)
    for guard in boundary.guards:
        # The runtime lays every input out as the example was, so its strides need no guard.
        if ".stride()" not in guard and ".storage_offset()" not in guard:
            translation.sizes.require_guard(guard, known)
