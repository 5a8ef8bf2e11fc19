"""ONNX Runtime's `IOBinding` and `OrtValue`, for memory of the CPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.runtime.calls.tensors import numpy_dtype
from qcompile.runtime.memory import Array, address_of
from qcompile.session.description import type_name

# ONNX's numbers for its types, which `element_type` may be.
_NUMBERED = "- float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64"
_DTYPES = {at: x for at, x in enumerate(_NUMBERED.split()) if x != "-"} | {16: "bfloat16"}


class OrtValue:
    """A result. Sessions take ONNX Runtime's own values too."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_ptr(self) -> int:
        self._array = np.ascontiguousarray(self._array).reshape(self._array.shape)
        return address_of(self._array)

    def data_type(self) -> str:
        return type_name(self._array.dtype.name)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    has_value = is_tensor


def _require_cpu(name: str, device_type: str) -> None:
    if device_type != "cpu":
        raise InputError(f"{name!r} cannot be bound to {device_type!r}: sessions run on the CPU")


def _array_at(name: str, element_type: Any, shape: Any, address: Any) -> Array:
    try:
        is_number = isinstance(element_type, int)
        dtype = numpy_dtype(_DTYPES[element_type]) if is_number else np.dtype(element_type)
        sizes = [int(x) for x in shape]
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{name!r} cannot have the type {element_type!r} and the shape {shape!r}"
        ) from None
    size = math.prod(sizes) * dtype.itemsize
    if (
        element_type is None
        or dtype.hasobject
        or min(sizes, default=0) < 0
        or (size and not address)
    ):
        raise InputError(f"{name!r} needs a type of numbers, a shape and the address of its memory")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, dtype).reshape(sizes)


def _memory_of(name: str, value: Any) -> Array:
    _require_cpu(name, value.device_name().lower())
    array: Array = value.numpy()
    return _array_at(name, array.dtype, array.shape, value.data_ptr())


class IOBinding:
    """Inputs are read where they lie, at each run. Results are copied to any bound memory."""

    def __init__(self, session: Any) -> None:
        inputs = *session.get_inputs(), *session.get_overridable_initializers()
        self._known = {
            "input": [x.name for x in inputs],
            "output": [x.name for x in session.get_outputs()],
        }
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, tuple[Array | None, Any]] = {}  # with the value that owns it
        self._results: list[Any] = []

    def _named(self, kind: str, name: str) -> str:
        if name not in self._known[kind]:
            raise InputError(f"the model has no {kind} {name!r}, only {list(self._known[kind])}")
        return name

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[self._named("input", name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        _require_cpu(name, device_type)
        self.bind_cpu_input(name, _array_at(name, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(name, device_type)
        memory = None if buffer_ptr is None else _array_at(name, element_type, shape, buffer_ptr)
        self._outputs[self._named("output", name)] = memory, None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[self._named("output", name)] = _memory_of(name, ortvalue), ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[Any]:
        """In the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(x.numpy()) for x in self._results]

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Any]], list[Array]]) -> None:
        """If a result does not fit its memory, none is written."""
        if not self._outputs:
            raise InputError("no output is bound")
        results = run(list(self._outputs), self._inputs)
        pairs = list(zip(self._outputs.items(), results, strict=True))
        for (name, (memory, _)), x in pairs:
            if memory is not None and (memory.dtype, memory.shape) != (x.dtype, x.shape):
                raise InputError(
                    f"output {name!r} is {x.dtype}{list(x.shape)}, but is bound to "
                    f"{memory.dtype}{list(memory.shape)}"
                )
        self._results = []
        for (_, (memory, owner)), x in pairs:
            if memory is not None:
                memory[...] = x
            self._results.append(owner or OrtValue(x if memory is None else memory))
