"""What a compiled model takes and returns. The exporters describe it and the runtime enforces
it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from qcompile.errors import InputError

Scheme = Literal["per_tensor", "per_channel", "per_channel_float"]
_Size = TypeVar("_Size")


@dataclass(frozen=True)
class TensorSpec:
    """One tensor. A native quantized one is three buffers: codes, scales and zero points."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a symbolic dimension is its formula
    order: tuple[int, ...]  # the axes from outermost to innermost in memory
    scheme: Scheme | None = None
    axis: int = 0

    @property
    def buffer_dtypes(self) -> tuple[str, ...]:
        if self.scheme is None:
            return (self.dtype,)
        floats = self.scheme == "per_channel_float"
        return (self.dtype, "float32", "float32") if floats else (self.dtype, "float64", "int64")

    def buffer_shapes(self, dims: Sequence[_Size]) -> list[tuple[_Size, ...]]:
        """As stored, for a tensor of these sizes."""
        codes = tuple(dims[axis] for axis in self.order)
        if self.scheme is None:
            return [codes]
        return [codes, *[() if self.scheme == "per_tensor" else (dims[self.axis],)] * 2]

    @property
    def parts(self) -> tuple[TensorSpec, ...]:
        """Plain tensors: itself, or a native one's codes, scales and zero points."""
        if self.scheme is None:
            return (self,)
        shape = self.buffer_shapes(self.shape)[1]
        return replace(self, scheme=None, axis=0), *(
            TensorSpec(f"{self.name}.{part}", dtype, shape, tuple(range(len(shape))))
            for part, dtype in zip(("scale", "zero_point"), self.buffer_dtypes[1:], strict=True)
        )


@dataclass(frozen=True)
class SizeSpec:
    """A Python integer that may change between calls."""

    name: str


@dataclass(frozen=True)
class FixedSpec:
    """A Python value that was compiled in."""

    name: str
    value: Any


Leaf = TensorSpec | SizeSpec | FixedSpec


@dataclass(frozen=True)
class Structure:
    """How leaves nest in tuples, lists and dicts."""

    kind: Literal["leaf", "tuple", "list", "dict"] = "leaf"
    children: tuple[Structure, ...] = ()
    keys: tuple[Any, ...] = ()
    # Builds the source's own container, such as a named tuple, from its children.
    rebuild: Callable[[list[Any]], Any] | None = field(default=None, compare=False)

    def flatten(self, value: Any, name: str) -> Iterator[Any]:
        if self.kind == "leaf":
            yield value
            return
        if self.kind == "dict":
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            fits = all(key in fields for key in self.keys)
            if not fits or (fields is value and len(fields) != len(self.keys)):
                raise InputError(f"input {name!r} must be a dict with the keys {list(self.keys)}")
            items = [(key, fields[key]) for key in self.keys]
        elif isinstance(value, tuple | list) and len(value) == len(self.children):
            items = list(enumerate(value))
        else:
            raise InputError(f"input {name!r} must be a {self.kind} of {len(self.children)} items")
        for child, (key, item) in zip(self.children, items, strict=True):
            yield from child.flatten(item, f"{name}[{key!r}]")

    def fill(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        items = [child.fill(leaves) for child in self.children]
        if self.rebuild is not None:
            return self.rebuild(items)
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        return tuple(items) if self.kind == "tuple" else items

    def leaf_names(self, name: str) -> Iterator[str]:
        if self.kind == "leaf":
            yield name
        for position, child in enumerate(self.children):
            yield from child.leaf_names(
                f"{name}[{self.keys[position] if self.kind == 'dict' else position!r}]"
            )


@dataclass(frozen=True)
class Bound:
    """The range of a symbolic dimension, and the size that kernels were tuned for."""

    name: str
    least: int | None
    greatest: int | None
    typical: int


@dataclass(frozen=True)
class Parameters:
    """What the codes of a plain input or output stand for: per tensor, or along an axis."""

    tensor: str
    scales: tuple[float, ...]
    zero_points: tuple[float, ...]
    axis: int | None


@dataclass(frozen=True)
class Decoding:
    """Marks a decoder's step. `docs/artifacts.md` lists its inputs."""

    max_length: int
    vocabulary: int
    piece: int  # the most tokens that one step should take
    switch: int | None = None  # past this many tokens, they all take other rotary factors
    defaults: tuple[tuple[str, Any], ...] = ()  # arguments of `generate` that the model states
    # The graph's state: the position of each among the inputs, and its axis of tokens.
    state: tuple[tuple[int, int], ...] = ()
    # If set, sequences share the step, and its state is pools of blocks of this many tokens.
    block: int = 0
    recurrent: int = 0  # so many of the last pools have a slot for each sequence, and no blocks
    source_length: int = 0  # if the model has an encoder, the most positions that it gives
    tokenizer: str = field(default="", repr=False)  # as `runtime/generation/text.py` stores it


@dataclass(frozen=True)
class Value:
    """An input or output, as users see it. A symbolic dimension is its formula."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def values_of(leaves: Sequence[Leaf]) -> tuple[Value, ...]:
    """A size is a 64-bit scalar. Values that were compiled in are left out."""
    return tuple(
        Value(x.name, x.dtype, x.shape) if isinstance(x, TensorSpec) else Value(x.name, "int64", ())
        for x in leaves
        if not isinstance(x, FixedSpec)
    )


@dataclass(frozen=True)
class Declared:
    """An input or output as an ONNX file has it. None stands for an unknown size or shape."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Header:
    """What an ONNX file says of itself."""

    inputs: tuple[Declared, ...] = ()
    outputs: tuple[Declared, ...] = ()
    defaults: tuple[Declared, ...] = ()  # initializers that are also listed as inputs
    metadata: tuple[tuple[str, str], ...] = ()
    producer_name: str = ""
    domain: str = ""
    description: str = ""
    graph_name: str = ""
    graph_description: str = ""
    version: int = 0

    @cached_property
    def caches(self) -> dict[str, str]:
        """For a language model, each input of past keys or values, and its output.

        They go by the names that ONNX Runtime GenAI's builder and Optimum give them.
        """
        shapes = {x.name: x.shape or () for x in self.inputs}
        pasts = [x for x in shapes if re.fullmatch(r"past_key_values\.\d+\.(key|value)", x)]
        found = {x: x.replace("past_key_values", "present") for x in pasts}
        others = shapes.keys() - {*pasts, "attention_mask", "position_ids", "use_cache_branch"}
        fits = others == {"input_ids"} and {x.name for x in self.outputs} == {
            "logits",
            *found.values(),
        }
        fits = fits and len(shapes["input_ids"]) == 2 and all(len(shapes[x]) == 4 for x in pasts)
        return found if fits else {}


@dataclass(frozen=True)
class Signature:
    """Graph buffers follow `inputs` then `state`, and `outputs` then `updates`."""

    names: tuple[str, ...]
    arguments: tuple[Structure, ...]
    inputs: tuple[Leaf, ...]
    result: Structure
    outputs: tuple[Leaf, ...]
    state: tuple[TensorSpec, ...] = ()  # buffers that the model mutates
    # The new value of each mutated tensor, with its position in `inputs + state`.
    updates: tuple[tuple[int, TensorSpec], ...] = ()
    bounds: tuple[Bound, ...] = ()
    parameters: tuple[Parameters, ...] = ()
    source: Literal["torch", "onnx"] = "torch"
    decoding: Decoding | None = None
    header: Header | None = None

    @property
    def output_buffers(self) -> list[tuple[str, int]]:
        """The dtype of each, and its role in its tensor: 0 for codes, 1 and 2 for parameters."""
        specs = (*self.outputs, *(spec for _, spec in self.updates))
        tensors = (spec for spec in specs if isinstance(spec, TensorSpec))
        return [(dtype, role) for spec in tensors for role, dtype in enumerate(spec.buffer_dtypes)]

    def with_state_named(self, names: Mapping[str, str]) -> Signature:
        state = tuple(replace(spec, name=names.get(spec.name, spec.name)) for spec in self.state)
        updates = tuple(
            (at, spec if at < len(self.inputs) else replace(spec, name=names[spec.name]))
            for at, spec in self.updates
        )
        return replace(self, state=state, updates=updates)

    def is_whole_call(self, value: Any) -> bool:
        """Whether a lone argument holds the inputs by name, as a tokenizer's output does."""
        takes_a_dict = [x.kind for x in self.arguments] == ["dict"]
        if takes_a_dict or not isinstance(value, Mapping):
            return False
        return all(isinstance(key, str) for key in value) and any(x in value for x in self.names)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The leaves of a call's arguments, in the order of `inputs`."""
        rest = self.names[len(args) :]
        if len(args) > len(self.names) or set(kwargs) != set(rest):
            given = f"{len(args)} by position" + (
                f" and {sorted(kwargs)} by name" if kwargs else ""
            )
            raise InputError(f"the model takes the inputs {list(self.names)}, but got {given}")
        values = (*args, *(kwargs[name] for name in rest))
        return [
            leaf
            for name, structure, value in zip(self.names, self.arguments, values, strict=True)
            for leaf in structure.flatten(value, name)
        ]
