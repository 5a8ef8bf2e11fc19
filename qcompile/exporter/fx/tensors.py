"""Dtypes, data and memory order of torch tensors, in the IR's terms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.errors import UnsupportedError
from qcompile.exporter.sizes import UNKNOWN_SIZE_HINT
from qcompile.ir.types import BF16, DTYPES, Array, DType
from qcompile.torch_private import storage_identity, without_dispatch_modes

_DTYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
TORCH_DTYPES = {dtype: key for key, dtype in _DTYPES.items()}
_COPIED_BYTES = 1 << 18
# The tensor that lies under each array from `contents_of`, with the identity of its storage.
_readers = WeakIdKeyDictionary()


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"{dtype} is not supported")
    return _DTYPES[dtype]


def require_plain(tensor: torch.Tensor) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the tensor is on {tensor.device}, not on the CPU or a CUDA GPU")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not supported")
    if hasattr(tensor, "__tensor_flatten__"):
        raise UnsupportedError(f"the tensor subclass {type(tensor).__name__} is not supported")


def array_of(tensor: torch.Tensor) -> Array:
    """Shares a CPU tensor's memory."""
    require_plain(tensor)
    dtype = dtype_of(tensor.dtype)
    with without_dispatch_modes():
        tensor = tensor.detach().resolve_neg().cpu()
        return (tensor.view(torch.int16) if dtype == BF16 else tensor).numpy().view(dtype)


def contents_of(tensor: torch.Tensor) -> Array:
    """For reading. A small tensor is copied: one that NumPy has seen can never be resized again."""
    require_plain(tensor)
    with without_dispatch_modes():
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        if tensor.nbytes <= _COPIED_BYTES:
            return array_of(tensor.detach().clone())
        owner: Any = (array := array_of(tensor))
        while isinstance(owner, np.ndarray):
            owner = owner.base
        _readers[owner] = storage_identity(owner)
        return array


def readers_of(tensor: torch.Tensor) -> int:
    """How many arrays from `contents_of` lie over its memory. Nothing writes through those."""
    return list(_readers.data.copy().values()).count(storage_identity(tensor))


def tensor_of(array: Array) -> torch.Tensor:
    """Shares the array's memory where torch can."""
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy("K")
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def hint_of(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    known = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, UNKNOWN_SIZE_HINT)))


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Axes from outermost to innermost. Axes of size one, which fit anywhere, keep their place."""
    axes = [axis for axis, size in enumerate(tensor.shape) if hint_of(size) > 1]
    strides = {axis: hint_of(tensor.stride(axis)) for axis in axes}
    ranked = iter(axes if 0 in strides.values() else sorted(axes, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in strides else axis for axis in range(tensor.dim()))


def _on_arrays(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda *arrays: function(*(torch.from_numpy(np.array(a)) for a in arrays)).numpy()


FUNCTIONS = {
    name: _on_arrays(function)
    for name, function in {
        **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "log1p", "pow", "sin")},
        **{name: getattr(torch, name) for name in ("cos", "tanh", "erf", "sigmoid")},
        **{name: getattr(torch, name) for name in ("log2", "log10", "atan", "atan2")},
        "silu": F.silu,
        "gelu": F.gelu,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
    }.items()
}
