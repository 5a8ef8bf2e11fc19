"""Checks a caller's tensors against their specs, and makes the results: the NumPy side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from qcompile.errors import InputError, SizeError
from qcompile.runtime.calls.runner import CallSizes, Runner
from qcompile.runtime.calls.shortcut import Shortcut
from qcompile.runtime.memory import Array, address_of, aligned_array
from qcompile.signature import Signature, TensorSpec


class QuantizedArray(NamedTuple):
    """A native quantized tensor without PyTorch. It stands for `(codes - zero_point) * scale`.

    The parameters are numbers, or vectors with one element for each channel.
    """

    codes: Array
    scale: Any
    zero_point: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.codes)


QuantizedArray.__module__ = "qcompile"  # which pickles then name


def check_type(spec: TensorSpec, dtype: str, shape: tuple[int, ...]) -> None:
    if dtype != spec.dtype:
        raise InputError(f"input {spec.name!r} must have dtype {spec.dtype}, not {dtype}")
    pairs = zip(spec.shape, shape, strict=False)
    if len(shape) != len(spec.shape) or any(
        isinstance(want, int) and want != have for want, have in pairs
    ):
        expected = ", ".join(map(str, spec.shape))
        raise SizeError(
            f"input {spec.name!r} must have shape ({expected}), not {shape}; "
            "only a dimension that was symbolic when compiling may vary"
        )


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise InputError(f"arrays of {name} need the package ml_dtypes") from None
    return np.dtype(getattr(ml_dtypes, name))


def logical_order(spec: TensorSpec) -> list[int]:
    """The permutation from a buffer as stored to the tensor that the caller sees."""
    return [spec.order.index(axis) for axis in range(len(spec.order))]


def _layout(x: Any) -> object:
    return type(x) is np.ndarray and (x.dtype, x.shape, x.strides, x.flags.writeable)


def _stored(
    spec: TensorSpec, shape: tuple[int, ...]
) -> tuple[int, np.dtype[Any], tuple[int, ...], tuple[int, ...]]:
    """The bytes, dtype, shape and strides of a result that is stored in this shape."""
    dtype, order = numpy_dtype(spec.dtype), logical_order(spec)
    strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in order)
    return dtype.itemsize * math.prod(shape), dtype, tuple(shape[x] for x in order), tuple(strides)


class NumpyTensors:
    @staticmethod
    def on_gpu() -> None:
        """NumPy has no stream or allocator to lend to a CUDA program."""

    @staticmethod
    def buffers(spec: TensorSpec, value: Any) -> list[Array]:
        if spec.scheme is not None:
            return _native_buffers(spec, value)
        if not isinstance(value, np.ndarray | np.generic):
            raise InputError(f"input {spec.name!r} must be a tensor, not {type(value).__name__}")
        check_type(spec, value.dtype.name if value.dtype.isnative else value.dtype.str, value.shape)
        return [np.asarray(np.asarray(value).transpose(spec.order), order="C")]

    address = own_address = staticmethod(address_of)

    @staticmethod
    def empty(dtype: str, shape: tuple[int, ...]) -> Array:
        element = numpy_dtype(dtype)
        return aligned_array(element.itemsize * math.prod(shape), element, shape)

    @staticmethod
    def is_taken_as_is(value: Any, buffer: Array) -> bool:
        return type(value) is np.ndarray and address_of(value) == address_of(buffer)

    @staticmethod
    def shortcut(
        runner: Runner, signature: Signature, sizes: CallSizes, inputs: Sequence[Array]
    ) -> Shortcut:
        specs = [spec for spec in signature.outputs if isinstance(spec, TensorSpec)]
        layouts, made = list(map(_layout, inputs)), list(map(_stored, specs, sizes.output_shapes))
        run = runner.prepared(sizes, [*(x.nbytes for x in inputs), *(size for size, *_ in made)])

        def fits(*arrays: Any) -> bool:
            return layouts == list(map(_layout, arrays))

        def call_for_one(*arrays: Any) -> Any:
            output = aligned_array(*made[0])
            run(map(address_of, (*arrays, output)))
            return output

        def call(*arrays: Any) -> Any:
            outputs = list(starmap(aligned_array, made))
            run(map(address_of, (*arrays, *outputs)))
            return signature.result.fill(iter(outputs))

        is_one = signature.result.kind == "leaf"
        return Shortcut(len(inputs), fits, call_for_one if is_one else call)

    @staticmethod
    def result(spec: TensorSpec, buffers: list[Array]) -> Any:
        codes = buffers[0].transpose(logical_order(spec))
        return codes if spec.scheme is None else QuantizedArray(codes, *buffers[1:])

    @staticmethod
    def span(value: Array | QuantizedArray) -> tuple[int, int]:
        low, high = np.lib.array_utils.byte_bounds(parts_of(value)[0])
        return low, high

    @staticmethod
    def assign(targets: list[Array], values: list[Array]) -> None:
        for target, value in zip(targets, values, strict=True):
            target[...] = value

    @staticmethod
    def note_writes(values: list[Array]) -> None:
        """Arrays keep no record."""

    @staticmethod
    def check_writable(spec: TensorSpec, value: Array | QuantizedArray) -> None:
        if not all(isinstance(x, np.ndarray) and x.flags.writeable for x in parts_of(value)):
            raise InputError(f"the model writes to input {spec.name!r}, which is read-only")


def parts_of(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, QuantizedArray) else (value,)


def _native_buffers(spec: TensorSpec, value: Any) -> list[Array]:
    if not isinstance(value, QuantizedArray):
        raise InputError(
            f"input {spec.name!r} must be a native quantized torch tensor, or a "
            f"qcompile.QuantizedArray(codes, scale, zero_point), not {type(value).__name__}"
        )
    plain, *parameters = spec.parts
    buffers, shape = NumpyTensors.buffers(plain, value.codes), spec.buffer_shapes(value.shape)[1]
    for part, given in zip(parameters, map(np.asarray, value[1:]), strict=True):
        is_whole = part.dtype == "int64"
        if given.shape != shape or given.dtype.kind not in ("iu" if is_whole else "iuf"):
            kind = "integer" if is_whole else "number"
            wanted = f"one {kind}" + f" for each of its {math.prod(shape)} channels" * len(shape)
            raise InputError(
                f"input {part.name!r} must be {wanted}, not {given.dtype.name}{list(given.shape)}"
            )
        limits = np.iinfo(spec.dtype)
        if is_whole and (bad := given[(given < limits.min) | (given > limits.max)]).size:
            raise InputError(f"input {part.name!r} must fit in {spec.dtype}, but has {bad[0]}")
        buffers.append(np.asarray(given, part.dtype, order="C"))
    return buffers
