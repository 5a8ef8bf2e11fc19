"""One call's arguments, checked against the signature, and the assembly of its result."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.runtime import seeds
from qcompile.runtime.calls.shortcut import first_overlap
from qcompile.runtime.calls.tensors import NumpyTensors, QuantizedArray, parts_of
from qcompile.signature import Leaf, Signature, SizeSpec, TensorSpec
from qcompile.targets import Target


class Arguments:
    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Any],
        named: dict[str, Any],
        state: Sequence[Any],
        target: Target | None = None,
    ) -> None:
        """Without a target, the tensors may be on any one device."""
        self._signature = signature
        specs = (*signature.inputs, *signature.state)
        self._leaves = [
            QuantizedArray(*x) if type(x) is tuple and len(x) == 3 and _is_native(spec) else x
            for spec, x in zip(specs, (*signature.flatten(inputs, named), *state), strict=True)
        ]
        self.tensors = _library_of(self._leaves, signature, target)
        self.buffers: list[Any] = []
        self.given_sizes: list[int] = []
        for spec, leaf in zip(specs, self._leaves, strict=True):
            self._add(spec, leaf)
        for position, spec in signature.updates:
            self.tensors.check_writable(spec, self._leaves[position])
        if signature.updates:
            self._refuse_overlap(dict(signature.updates))

    def _add(self, spec: Leaf, leaf: Any) -> None:
        if isinstance(spec, TensorSpec):
            self.buffers += self.tensors.buffers(spec, leaf)
            dims = zip(leaf.shape, spec.shape, strict=True)
            self.given_sizes += (have for have, want in dims if isinstance(want, str))
        elif isinstance(spec, SizeSpec):
            if type(leaf) is not int or abs(leaf) >= 2**63:
                raise InputError(f"input {spec.name!r} must be a 64-bit int, not {leaf!r}")
            self.given_sizes.append(leaf)
        elif type(leaf) is not type(spec.value) or repr(leaf) != repr(spec.value):
            raise InputError(
                f"input {spec.name!r} was compiled in as {spec.value!r}, so it cannot be {leaf!r}"
            )

    def _refuse_overlap(self, written: dict[int, TensorSpec]) -> None:
        spans = [self.tensors.span(x) if hasattr(x, "shape") else (0, 0) for x in self._leaves]
        if (position := first_overlap(spans, written)) is not None:
            raise InputError(
                f"the model writes to {written[position].name!r}, so no other input may share "
                "its memory"
            )

    def finish(self, outputs: Sequence[Any], size_outputs: Sequence[int]) -> Any:
        """Writes the updates back, and returns the outputs in the source's structure."""
        buffers, sizes = iter(outputs), iter(size_outputs)

        def result(spec: Leaf) -> Any:
            if isinstance(spec, TensorSpec):
                return self.tensors.result(spec, [next(buffers) for _ in spec.buffer_dtypes])
            return next(sizes) if isinstance(spec, SizeSpec) else spec.value

        results = list(map(result, self._signature.outputs))
        for position, spec in self._signature.updates:
            target = self._leaves[position]
            parts = spec.parts if isinstance(target, QuantizedArray) else (spec,)
            self.tensors.assign(list(parts_of(target)), list(map(result, parts)))
        return self._signature.result.fill(iter(results))


def _is_native(spec: Leaf) -> bool:
    return isinstance(spec, TensorSpec) and spec.scheme is not None


def _library_of(leaves: Sequence[Any], signature: Signature, target: Target | None) -> Any:
    """NumPy in gives NumPy out; anything else gives torch tensors where torch is loaded."""
    torch = sys.modules.get("torch")
    has_arrays = signature.source == "onnx" or any(
        isinstance(leaf, np.ndarray | np.generic | QuantizedArray) and spec != seeds.SPEC
        for spec, leaf in zip((*signature.inputs, *signature.state), leaves, strict=True)
    )
    if torch is None or (has_arrays and not any(isinstance(x, torch.Tensor) for x in leaves)):
        return NumpyTensors
    from qcompile.runtime.calls.torch_tensors import TorchTensors
    from qcompile.runtime.cuda.tensors import CudaTensors, SimulatedTensors

    if target and target.is_simulated:
        return SimulatedTensors()
    device = next((x.device for x in leaves if getattr(x, "is_cuda", False)), None)
    on_gpu = device is not None if target is None else target.name == "cuda"
    return CudaTensors(device) if on_gpu else TorchTensors()
