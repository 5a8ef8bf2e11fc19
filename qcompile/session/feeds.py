"""Checks a call's feeds against what the model declares, and makes arrays of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.runtime.calls.tensors import numpy_dtype
from qcompile.runtime.memory import Array
from qcompile.signature import Declared, Header

Feeds = dict[str, Array]


def checked_feeds(header: Header, given: Mapping[str, Any]) -> Feeds:
    """In the order of the model's inputs, and then any initializers that the call overrides."""
    if not isinstance(given, Mapping):
        raise InputError(f"input_feed must map names to arrays, not be a {type(given).__name__}")
    if missing := [x.name for x in header.inputs if x.name not in given]:
        raise InputError(f"the inputs {missing} are missing from the feed, which has {list(given)}")
    declared = header.inputs + (header.defaults if len(given) > len(header.inputs) else ())
    feeds = {x.name: _array(x, given[x.name]) for x in declared if x.name in given}
    if len(feeds) < len(given):
        unknown = next(name for name in given if name not in feeds)
        raise InputError(f"the model has no input {unknown!r}, only {[x.name for x in declared]}")
    return feeds


def _array(declared: Declared, value: Any) -> Array:
    name, dtype = declared.name, numpy_dtype(declared.dtype)
    if isinstance(value, list | tuple | int | float):
        try:
            value = np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"input {name!r} is no array of {dtype.name}: {error}") from None
    elif type(value).__name__ == "OrtValue":
        value = value.numpy()
    elif not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"input {name!r} must be an array or a list, not {type(value).__name__}")
    if value.dtype != dtype:
        raise InputError(f"input {name!r} must have dtype {dtype.name}, not {value.dtype}")
    # Like ONNX Runtime, take any shape for a scalar: old exporters wrote unknown shapes so.
    if (shape := declared.shape) and (
        len(shape) != value.ndim
        or any(type(a) is int and a != b for a, b in zip(shape, value.shape, strict=True))
    ):
        raise InputError(f"input {name!r} must have shape {list(shape)}, not {list(value.shape)}")
    return np.asarray(value)
