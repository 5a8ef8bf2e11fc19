"""qcompile compiles quantized PyTorch and ONNX graphs into exact, fast native kernels."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qcompile import errors as _errors
from qcompile.errors import ArtifactError, Error, InputError, UnsupportedError, ValidationError
from qcompile.runtime.calls import threads as _threads
from qcompile.version import __version__

if TYPE_CHECKING:
    from qcompile.api import compile
    from qcompile.pretrained import compile_decoder, from_pretrained
    from qcompile.runtime.calls.tensors import QuantizedArray
    from qcompile.runtime.loading import load
    from qcompile.session.bindings import IOBinding
    from qcompile.session.session import InferenceSession
    from qcompile.validation.check import validate

__all__ = [
    "ArtifactError",
    "Error",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "QuantizedArray",
    "UnsupportedError",
    "ValidationError",
    "compile",
    "compile_decoder",
    "from_pretrained",
    "load",
    "validate",
]
_LAZY = {
    "IOBinding": "qcompile.session.bindings",
    "InferenceSession": "qcompile.session.session",
    "QuantizedArray": "qcompile.runtime.calls.tensors",
    "compile": "qcompile.api",
    "compile_decoder": "qcompile.pretrained",
    "from_pretrained": "qcompile.pretrained",
    "load": "qcompile.runtime.loading",
    "validate": "qcompile.validation.check",
}


def __getattr__(name: str) -> Any:
    if name in ("onnx_backend", "testing"):
        return import_module(f"qcompile.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    try:
        return getattr(import_module(_LAZY[name]), name)
    except ModuleNotFoundError as missing:
        message = str(_errors.needs_compiler(f"qcompile.{name}", missing))

    # The name stays importable, so that code which only sometimes compiles runs without a compiler.
    def refuse(*_: Any, **__: Any) -> Any:
        raise Error(message)

    return refuse


def __dir__() -> list[str]:
    return __all__
