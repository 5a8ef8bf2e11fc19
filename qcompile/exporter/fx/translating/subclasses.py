"""Tensor subclasses that wrap plain tensors, as torchao's quantized weights do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from qcompile.exporter.fx.narrow_floats import as_codes, from_float8, from_nf4, is_nf4, nf4_operands
from qcompile.exporter.fx.native.quantization import Quantization, split_native
from qcompile.exporter.fx.native.value import native_from
from qcompile.exporter.fx.tensors import contents_of
from qcompile.exporter.fx.translating.aliasing import Storage
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.torch_private import is_fake, is_wrapper_subclass

# Models call these functions, and a subclass may be right only for them, not for their ATen ops.
PUBLIC_FORMS: dict[Any, Callable[..., torch.Tensor]] = {
    torch.ops.aten.embedding.default: lambda weight, indices, *_: F.embedding(indices, weight),
    torch.ops.aten.linear.default: F.linear,
    **{
        getattr(getattr(torch.ops.aten, name), overload): getattr(F, name)
        for name in ("conv1d", "conv2d", "conv3d")
        for overload in ("default", "padding")
    },
}


@dataclass(frozen=True)
class Wrapper:
    """An op on it is translated by running the subclass's own code for that op."""

    tensor: Any  # real for a weight, and fake for what an op made of one
    parts: dict[str, Storage | Wrapper]


def wrapped(tensor: Any, storage_of: Callable[[torch.Tensor], Storage]) -> Storage | Wrapper:
    if not is_wrapper_subclass(tensor):
        return storage_of(tensor)
    return Wrapper(
        tensor,
        {
            name: wrapped(getattr(tensor, name), storage_of)
            for name in tensor.__tensor_flatten__()[0]
        },
    )


class OpenWeights(Protocol):
    """Weights that stay unknown during translation, so that others can take their place."""

    def owns(self, tensor: torch.Tensor) -> bool: ...

    def stored(self, tensor: torch.Tensor) -> Node: ...


def stored_constant(tensor: torch.Tensor, weights: OpenWeights | None = None) -> Storage | Wrapper:
    if tensor.is_quantized:
        codes, scale, zero = (build.constant(contents_of(x)) for x in split_native(tensor))
        return Storage(native_from(codes, scale, zero, Quantization.of(tensor).axis))

    def storage_of(plain: torch.Tensor) -> Storage:
        codes = as_codes(plain)
        node = weights.stored(codes) if weights else build.constant(contents_of(codes))
        return Storage(node if codes is plain else from_float8(node, plain.dtype))

    value = wrapped(tensor, storage_of)
    if isinstance(value, Wrapper) and is_nf4(tensor):
        parts = {name: x.read() for name, x in value.parts.items() if isinstance(x, Storage)}
        return Storage(from_nf4(*nf4_operands(tensor, parts)))
    return value


def plain_pairs(example: Any, value: Any) -> Iterator[tuple[torch.Tensor, Storage]]:
    """Each plain tensor in an example, with what holds its value."""
    if isinstance(value, Wrapper):
        for name, part in value.parts.items():
            yield from plain_pairs(getattr(example, name), part)
    elif isinstance(example, torch.Tensor):
        yield example, value


def example_of(example: Any, value: Any, fake_mode: Any) -> Any:
    """The graph may know a subclass only by a plain stand-in."""
    if not isinstance(value, Wrapper):
        return example
    return (
        value.tensor
        if is_fake(value.tensor)
        else fake_mode.from_tensor(value.tensor, static_shapes=True)
    )
