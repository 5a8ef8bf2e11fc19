"""The models and the inputs that a user hands to validation."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from qcompile import api
from qcompile.errors import InputError
from qcompile.exporter.fx.examples import check_nesting
from qcompile.exporter.fx.pt2_files import load_program
from qcompile.exporter.fx.tensors import tensor_of
from qcompile.exporter.keywords import by_keyword, names_for, values_for
from qcompile.runtime.calls.tensors import NumpyTensors, QuantizedArray
from qcompile.runtime.calls.torch_tensors import TorchTensors
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.model import CompiledModel
from qcompile.signature import Leaf, Signature, TensorSpec
from qcompile.validation.blame import blaming
from qcompile.validation.outcome import map_inputs


@dataclass(frozen=True)
class Source:
    model: Any  # as `api.capture` takes it
    eager: Callable[..., Any] | None  # none for ONNX

    def taking(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.eager is None:
            return inputs
        with blaming("an input", "cannot become a tensor"):
            return map_inputs(lambda x: tensor_of(x) if isinstance(x, np.ndarray) else x, inputs)


def source_of(given: Any, who: str, names: Sequence[str] | None) -> Source:
    """`names` are those of the inputs, if they go by keyword."""
    if isinstance(given, CompiledModel | Decoder):
        raise InputError(f"{who} must be a source model, not one that qcompile has compiled")
    with blaming(who, "cannot be opened"):
        if api.is_onnx(given):
            return Source(given, None)
        model = load_program(given) if isinstance(given, str | os.PathLike) else given
        if isinstance(model, torch.export.ExportedProgram):
            return Source(model, _by_position(model))
    if not callable(model):
        raise InputError(
            f"{who} must be a module, a function, an exported or ONNX model, or the path of one, "
            f"not {type(model).__name__}"
        )
    model = model if names is None else by_keyword(model, names)
    return Source(model, model)


def _by_position(program: torch.export.ExportedProgram) -> Callable[..., Any]:
    """A compiled program takes by position even what was exported by keyword."""
    module = program.module()
    positional, named = program.call_spec.in_spec.children()
    if not named.num_children:
        return module

    def called(*inputs: Any) -> Any:
        given, rest = inputs[: positional.num_children], inputs[positional.num_children :]
        return module(*given, **dict(zip(named.context, rest, strict=True)))

    vars(called)["__self__"] = module  # by which its buffers are found
    return called


def positional(
    compiled: Any, reference: Any, inputs: Any
) -> tuple[Callable[..., Any], tuple[Any, ...], list[str] | None]:
    """The model and its inputs by position, with their names if they came by keyword."""
    if not callable(compiled):
        raise InputError(
            f"the first argument must be a compiled model, not {type(compiled).__name__}"
        )
    if compiled is reference:
        raise InputError("a model cannot be compared with itself; give it and its source")
    names = None
    if isinstance(inputs, Mapping) and not isinstance(compiled, Decoder):
        if isinstance(compiled, CompiledModel):
            names = list(compiled.entry.signature.names)
        else:
            names = names_for(reference if api.is_traced(reference) else compiled, inputs)
            compiled = by_keyword(compiled, names)
        inputs = values_for(names, inputs)
    if not isinstance(inputs, tuple | list):
        raise InputError(
            f"inputs must be a tuple, not {type(inputs).__name__}; write (x,) for one input"
        )
    check_nesting(inputs := tuple(inputs))
    if isinstance(compiled, CompiledModel):
        signature = compiled.entry.signature
        inputs = _with_native_tensors(signature, inputs)
        if any(isinstance(x, QuantizedArray) for x in compiled.state):  # it was loaded
            state = tuple(map(_native, signature.state, compiled.state))
            compiled = CompiledModel(compiled.executable, state, compiled.source)
        compiled = compiled.serving(inputs)
    return compiled, inputs, names


def _with_native_tensors(signature: Signature, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Eager takes no `QuantizedArray`."""
    if not any(getattr(spec, "scheme", None) for spec in signature.inputs):
        return inputs
    leaves = signature.flatten(inputs, {})
    if not any(isinstance(x, tuple) for x in leaves):
        return inputs
    converted = map(_native, signature.inputs, leaves)
    return tuple(x.fill(converted) for x in signature.arguments)


def _native(spec: Leaf, leaf: Any) -> Any:
    if not (isinstance(spec, TensorSpec) and isinstance(leaf, tuple) and len(leaf) == 3):
        return leaf
    buffers = NumpyTensors.buffers(spec, QuantizedArray(*leaf))
    return TorchTensors.result(spec, [tensor_of(x.copy()) for x in buffers])
