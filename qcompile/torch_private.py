"""Every private name of PyTorch's that qcompile uses.

Names are looked up at first use. If a newer PyTorch lacks one, `optional` gives None, and the
caller takes a slower path; any other use is an `UnsupportedError` that names it.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompile.errors import UnsupportedError

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils import _pytree
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    pytree = _pytree

PATHS = {
    # Tracing and translating.
    "pytree": "torch.utils._pytree",
    "OpOverload": "torch._ops:OpOverload",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_function_modes": "torch._C:DisableTorchFunction",
    "without_subclass_functions": "torch._C:DisableTorchFunctionSubclass",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "decomposition_table": "torch._decomp:decomposition_table",
    "core_decompositions": "torch._decomp:_core_aten_decompositions_post_autograd",
    "pack_int4_for_cpu": "torch:_convert_weight_to_int4pack_for_cpu",
    "check": "torch:_check",
    # Packages that are known only by name, as the askers of questions about sizes.
    "decompositions": "torch._decomp",
    "layout_rules": "torch._prims_common",
    # Native quantized tensors.
    "native_from_codes": "torch:_make_per_tensor_quantized_tensor",
    "channels_from_codes": "torch:_make_per_channel_quantized_tensor",
    "empty_per_tensor": "torch:_empty_affine_quantized",
    "empty_per_channel": "torch:_empty_per_channel_affine_quantized",
    # The backend.
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    # Optional. Importing this one registers PT2E's ops, which a model may have done already.
    "decomposed_ops": "torch.ao.quantization.fx._decomposed",
    # Optional: it holds the last exported graph, and so its weights, unless it is emptied.
    "exported_nodes": "torch.fx.experimental.proxy_tensor:_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT",
    # Optional: without these, the backend packs or compares weights at each call.
    "tracing_context": "torch._guards:TracingContext.get",
    "is_copy_on_write": "torch._C:_is_cow_tensor",
    "address_for_reading": "torch:Tensor.const_data_ptr",
    "lazy_clone": "torch:_lazy_clone",
    "storage_owners": "torch._C:_storage_Use_Count",
    "tensor_owners": "torch._C:TensorBase._use_count",
    # Optional: without these, a call checks and allocates in Python, and runs on our own threads.
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    "empty_strided": "torch._C:_dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "current_device": "torch._C:_cuda_getDevice",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "library_file": "torch._C:__file__",
}


@cache
def optional(name: str) -> Any:
    try:
        return pkgutil.resolve_name(PATHS[name] + ":" * (":" not in PATHS[name]))
    except (ImportError, AttributeError):
        return None


def _lacking(path: str) -> UnsupportedError:
    return UnsupportedError(
        f"PyTorch {import_module('torch').__version__} lacks {path}, which qcompile needs here; "
        "upgrade qcompile, or install an older PyTorch"
    )


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    if (found := optional(name)) is None:
        raise _lacking(PATHS[name].replace(":", "."))
    return found


def _attribute(name: str) -> Callable[[Any], Any]:
    def read(owner: Any) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            raise _lacking(f"{type(owner).__name__}.{name}") from None

    return read


schema_of = _attribute("_schema")
overload_name = _attribute("_overloadname")
buffers_of = _attribute("_buffers")
guards_of = _attribute("_guards_code")


def can_decompose(op: Any) -> bool:
    return _attribute("_can_decompose")(op)()


def storage_identity(tensor: Any) -> int:
    return _attribute("_cdata")(tensor.untyped_storage())


def qualified_name(function: Any) -> str:
    """As `namespace::name` for an op, and empty for any other function."""
    return getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")


def is_static_input(placeholder: Any) -> bool:
    """Whether Dynamo marked it as a parameter or a buffer. Unmarked weights pack at each call."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def line_map(module: Any) -> dict[int, int]:
    """From the lines of a graph module's code to its nodes. Without it, ops lose their places."""
    return getattr(module, "_lineno_map", None) or {}


@contextmanager
def untraced() -> Iterator[None]:
    """Ops in the block really run, even while a model is being traced."""
    with __getattr__("without_dispatch_modes")(), __getattr__("without_function_modes")():
        yield
