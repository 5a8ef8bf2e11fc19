"""Repeats one of a PyTorch model's own calls in eager."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qcompile import torch_private
from qcompile.exporter.captured import SourceCall
from qcompile.exporter.fx.native.quantization import split_native
from qcompile.exporter.fx.native.value import Native
from qcompile.exporter.fx.tensors import contents_of, tensor_of
from qcompile.exporter.fx.tracing.recording import Operand
from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.types import Array
from qcompile.torch_private import pytree
from qcompile.validation.references.saturation import Watch


class Eager:
    name = "eager"

    def buffers(self, value: Any) -> list[Node]:
        if isinstance(value, Native):
            return [value.codes, *(() if _is_irregular(value) else value.vectors())]
        return [value]

    def answers(self, call: SourceCall, operands: list[list[Array]]) -> Iterator[list[Array]]:
        if any(map(_is_irregular, (*call.operands, *call.results))):
            return
        watch, given = Watch({}), iter(zip(call.operands, operands, strict=True))
        try:
            args, kwargs = pytree.tree_map_only(
                Operand, lambda x: _tensor(x, *next(given)), call.op.arguments
            )
            with torch.no_grad(), warnings.catch_warnings(), watch:
                warnings.simplefilter("ignore")
                result = call.op.function(*args, **kwargs)
        except (RuntimeError, NotImplementedError):  # qcompile takes more than eager does
            return
        made = pytree.tree_leaves(args[0] if call.op.name == "__setitem__" else result)
        tensors = [x for x in made if isinstance(x, torch.Tensor)]
        if tensors and not watch.may_be_wrong:
            parts = (part for x in tensors for part in (split_native(x) if x.is_quantized else [x]))
            yield [contents_of(part) for part in parts]


def _is_irregular(value: Any) -> bool:
    """Eager is no reference for per-channel tensors that were moved."""
    return (
        isinstance(value, Native)
        and value.axis is not None
        and isinstance(value.codes.op, ops.Move)
    )


def _tensor(operand: Operand, value: Any, arrays: list[Array]) -> torch.Tensor:
    """A copy, laid out as the model's own tensor was."""
    stored, *parameters = (
        tensor_of(np.array(x, order="C")) for x in (arrays[0].transpose(operand.order), *arrays[1:])
    )
    codes = stored.permute(ops.Permute(operand.order).inverse.order)
    if not isinstance(value, Native):
        return codes
    scale, zero = parameters
    if value.axis is None:
        return torch_private.native_from_codes(codes, scale.item(), zero.item())
    return torch_private.channels_from_codes(codes, scale, zero, value.axis)
