"""Checks a caller's tensors against their specs, and makes the results: the PyTorch side.

Imported only once a caller has passed a torch tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch

from qcompile import torch_private
from qcompile.errors import InputError
from qcompile.runtime.calls.cpu import CpuRunner
from qcompile.runtime.calls.runner import CallSizes, Runner
from qcompile.runtime.calls.shortcut import Shortcut
from qcompile.runtime.calls.tensors import NumpyTensors, check_type, logical_order
from qcompile.runtime.memory import address_of, out_of_memory
from qcompile.signature import Signature, TensorSpec

_NATIVE_DTYPES = {"uint8": "quint8", "int8": "qint8", "int32": "qint32"}
_SCHEMES = {
    "torch.per_tensor_affine": "per_tensor",
    "torch.per_channel_affine": "per_channel",
    "torch.per_channel_affine_float_qparams": "per_channel_float",
}
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _check_for(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether tensors are just like these. Without Dynamo's check, each call gets the full one."""
    if (guards := torch_private.optional("TensorGuards")) is None:
        return lambda *_: False
    return guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class TorchTensors:
    device = torch.device("cpu")

    def buffers(self, spec: TensorSpec, value: Any) -> list[Any]:
        if not isinstance(value, torch.Tensor):
            return list(NumpyTensors.buffers(spec, value))
        name = f"input {spec.name!r}"
        if not value.is_cpu and value.device != self.device:
            place = (
                "was compiled for the CPU"
                if self.device.type == "cpu"
                else f"runs on {self.device}"
            )
            raise InputError(f"{name} is on {value.device}, but the model {place}")
        if value.layout != torch.strided or value.is_nested or not _has_memory(value):
            raise InputError(f"{name} must be a dense tensor that holds its own data")
        if value.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{name} requires gradients, which compiled models do not compute; detach "
                "it, or call under torch.no_grad()"
            )
        expected = spec.dtype if spec.scheme is None else _NATIVE_DTYPES[spec.dtype]
        if _name(value.dtype) != expected:
            raise InputError(f"{name} must have dtype {expected}, not {_name(value.dtype)}")
        check_type(spec, spec.dtype, tuple(value.shape))
        if spec.scheme is None:
            return [_as_stored(spec, value.resolve_neg())]
        scheme = _SCHEMES.get(str(value.qscheme()), "")
        if scheme != spec.scheme:
            raise InputError(
                f"{name} must be quantized {spec.scheme}, not {scheme}".replace("per_", "per-")
            )
        if scheme == "per_tensor":
            parameters: list[Any] = [
                np.array(value.q_scale(), np.float64),
                np.array(value.q_zero_point(), np.int64),
            ]
        elif value.q_per_channel_axis() != spec.axis:
            raise InputError(
                f"{name} must have its channels on axis {spec.axis}, not "
                f"{value.q_per_channel_axis()}"
            )
        else:
            dtypes = (
                (torch.float64, torch.int64) if scheme == "per_channel" else (torch.float32,) * 2
            )
            given = (value.q_per_channel_scales(), value.q_per_channel_zero_points())
            parameters = [
                each.to(dtype).contiguous() for each, dtype in zip(given, dtypes, strict=True)
            ]
            if any(each.numel() != value.shape[spec.axis] for each in parameters):
                raise InputError(f"{name} must have one scale and one zero point for each channel")
        return [_as_stored(spec, _codes_in_place(value, spec.dtype)), *parameters]

    def address(self, buffer: Any) -> int:
        return buffer.data_ptr() if isinstance(buffer, torch.Tensor) else address_of(buffer)

    # Quicker, for what is known to be a tensor.
    own_address: Any = staticmethod(torch.Tensor.data_ptr)

    def empty(self, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
        if dtype in ("float4_e2m1fn", "int4", "uint4", "int2", "uint2"):
            raise InputError(f"the model returns {dtype}, so call it with NumPy arrays")
        element = getattr(torch, dtype)
        try:
            return torch.empty(shape, dtype=element, device=self.device)
        except RuntimeError as error:
            raise out_of_memory(math.prod(shape) * element.itemsize) from error

    @staticmethod
    def result(spec: TensorSpec, buffers: list[torch.Tensor]) -> torch.Tensor:
        codes = as_tensor(buffers[0])
        if spec.order != tuple(range(len(spec.order))):
            codes = codes.permute(logical_order(spec)).detach()
        return codes if spec.scheme is None else _native(spec, codes, *buffers[1:])

    def is_taken_as_is(self, value: Any, buffer: Any) -> bool:
        return isinstance(value, torch.Tensor) and 0 != value.data_ptr() == buffer.data_ptr()

    def _allocate(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def allocator(self) -> Allocate:
        """What Inductor allocates with is several times faster than Python's."""
        return torch_private.optional("empty_strided") or self._allocate

    def _prepared(self, runner: Runner, sizes: CallSizes) -> Callable[[Iterable[int]], None]:
        assert isinstance(runner, CpuRunner)
        return runner.prepared(sizes)

    def shortcut(
        self, runner: Runner, signature: Signature, sizes: CallSizes, inputs: Sequence[Any]
    ) -> Shortcut:
        specs = [spec for spec in signature.outputs if isinstance(spec, TensorSpec)]
        examples = [
            torch.empty(shape, dtype=getattr(torch, spec.dtype), device="meta").permute(
                logical_order(spec)
            )
            for spec, shape in zip(specs, sizes.output_shapes, strict=False)
        ]
        layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in examples]
        run, allocate, address = self._prepared(runner, sizes), self.allocator(), self.own_address

        def call_for_one(*tensors: Any) -> Any:
            output = allocate(*layouts[0])
            run(map(address, (*tensors, output)))
            return output

        def call(*tensors: Any) -> Any:
            outputs = list(starmap(allocate, layouts))
            run(map(address, (*tensors, *outputs)))
            return signature.result.fill(iter(outputs))

        check = _check_for(inputs)

        def fits_without_gradients(*tensors: Any) -> bool:
            return not torch.is_grad_enabled() and check(*tensors)

        fits = fits_without_gradients if any(x.requires_grad for x in inputs) else check
        return Shortcut(
            len(inputs), fits, call_for_one if signature.result.kind == "leaf" else call
        )

    @staticmethod
    def span(value: Any) -> tuple[int, int]:
        if not isinstance(value, torch.Tensor):
            return NumpyTensors.span(value)
        last = sum(
            (size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)
        )
        return value.data_ptr(), value.data_ptr() + (last + 1) * value.element_size() * bool(
            value.numel()
        )

    def assign(self, targets: list[Any], values: list[torch.Tensor]) -> None:
        with torch.no_grad():
            for target, value in zip(targets, values, strict=True):
                as_tensor(target).copy_(value)

    note_writes = staticmethod(torch.autograd.graph.increment_version)

    @staticmethod
    def check_writable(spec: TensorSpec, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            NumpyTensors.check_writable(spec, value)
        elif any(
            size > 1 and step == 0 for size, step in zip(value.shape, value.stride(), strict=True)
        ):
            raise InputError(
                f"the model writes to input {spec.name!r}, whose elements share memory"
            )


def as_tensor(value: Any) -> torch.Tensor:
    """A loaded model's state is in arrays. This shares their memory."""
    if isinstance(value, torch.Tensor):
        return value
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def _has_memory(value: torch.Tensor) -> bool:
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    try:
        return bool(value.data_ptr()) or not value.numel()
    except RuntimeError:
        return False


def _as_stored(spec: TensorSpec, value: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is laid out like the example, else a copy that is."""
    in_order = spec.order == tuple(range(len(spec.order)))
    return (value if in_order else value.permute(spec.order)).contiguous()


def stored_bytes(spec: TensorSpec, value: torch.Tensor) -> bytes:
    buffers = TorchTensors().buffers(spec, value.detach().to("cpu", copy=True))
    return b"".join(as_tensor(x).reshape(-1).view(torch.uint8).numpy().tobytes() for x in buffers)


def _codes_in_place(value: torch.Tensor, dtype: str) -> torch.Tensor:
    """`int_repr` without the copy."""
    codes = torch.empty(0, dtype=getattr(torch, dtype), device=value.device)
    return codes.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def _native(
    spec: TensorSpec, codes: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor
) -> torch.Tensor:
    """A native tensor over the codes' own memory."""
    dtype = getattr(torch, _NATIVE_DTYPES[spec.dtype])
    if spec.scheme == "per_tensor":
        result = torch_private.empty_per_tensor(
            (0,), scale=scale.item(), zero_point=int(zero), dtype=dtype, device=codes.device
        )
    else:
        result = torch_private.empty_per_channel(
            (0,), scales=scale, zero_points=zero, axis=spec.axis, dtype=dtype, device=codes.device
        )
    return result.set_(codes.untyped_storage(), 0, codes.shape, codes.stride())
