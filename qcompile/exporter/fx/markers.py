"""Ops that mark in an FX graph what fake tensors cannot express.

A native quantized tensor is traced as a float32 stand-in. These ops say where one begins and ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from qcompile import torch_private
from qcompile.errors import UnsupportedError

_CODES = {"quint8": torch.uint8, "qint8": torch.int8, "qint32": torch.int32}
torch_private.optional("decomposed_ops")
_library = torch.library.Library("qcompile", "DEF")


def codes_dtype(quantized: torch.dtype) -> torch.dtype:
    name = str(quantized).removeprefix("torch.")
    if name not in _CODES:
        raise UnsupportedError(f"{quantized} is not supported")
    return _CODES[name]


def quantized_dtype(codes: torch.dtype) -> torch.dtype:
    name = next((name for name, dtype in _CODES.items() if dtype == codes), None)
    if name is None:
        raise UnsupportedError(f"no quantized dtype has codes of {codes}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def define(schema: str, fake: Callable[..., Any], eager: Callable[..., Any] | None = None) -> Any:
    name = _library.define(schema)
    _library.impl(name, fake, "Meta")
    if eager is not None:
        _library.impl(name, eager, "CompositeExplicitAutograd")
    return getattr(torch.ops.qcompile, name).default


def _stand_in(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(x, dtype=torch.float32)


def _parameters(x: torch.Tensor, axis: int | None, floats: bool) -> tuple[torch.Tensor, ...]:
    dtypes = (torch.float32, torch.float32) if floats else (torch.float64, torch.int64)
    return tuple(x.new_empty(() if axis is None else (x.shape[axis],), dtype=d) for d in dtypes)


def _nearest(x: torch.Tensor, size: Any, factors: Any, exact: bool) -> torch.Tensor:
    return F.interpolate(x, size, factors, "nearest-exact" if exact else "nearest")


native = define("native(Tensor codes, Tensor scale, Tensor zero, int? axis) -> Tensor", _stand_in)
quantize = define(
    "quantize(Tensor x, Tensor scale, Tensor zero, int? axis, ScalarType codes) -> Tensor",
    _stand_in,
)
dequantize = define("dequantize(Tensor x) -> Tensor", _stand_in, torch.dequantize)
codes = define(
    "codes(Tensor x, ScalarType dtype) -> Tensor", lambda x, dtype: torch.empty_like(x, dtype=dtype)
)
parameters = define("parameters(Tensor x, int? axis, bool floats) -> (Tensor, Tensor)", _parameters)
fma = define("fma(Tensor a, Tensor b, Tensor c) -> Tensor", _stand_in)
# Torch's own decomposition of nearest upsampling picks other pixels than its kernels do.
nearest = define(
    "nearest(Tensor x, SymInt[]? size, float[]? factors, bool exact) -> Tensor", _nearest, _nearest
)
# Unlike `min` and `max`, it takes an empty tensor, whose extremes are infinite.
extreme = define("extreme(Tensor x, str function) -> Tensor", lambda x, _: x.new_empty(()))
scaled_codes = define(
    "scaled_codes(Tensor codes, Tensor scale, Tensor bias, bool misread) -> Tensor", _stand_in
)
sum_bags = define(
    "sum_bags(Tensor rows, Tensor offsets, bool has_end) -> Tensor",
    lambda rows, offsets, has_end: rows.new_empty(offsets.shape[0] - has_end, rows.shape[1]),
)
recurrent = define(
    "recurrent(Tensor x, Tensor[] first, Tensor for_input, Tensor for_state, Tensor? input_bias, "
    "Tensor? state_bias, Tensor? projection, Tensor? lengths, str kind, bool reverse, int top) "
    "-> Tensor[]",
    lambda x, first, *_: [
        x.new_empty(*x.shape[:2], first[0].shape[1]),
        *(x.new_empty(each.shape) for each in first),
    ],
)
# Torch's own rule for sizes takes only bfloat16, though its kernels take more.
grouped = define(
    "grouped(Tensor rows, Tensor weights, Tensor ends) -> Tensor",
    lambda rows, weights, _: rows.new_empty(rows.shape[0], weights.shape[2]),
)
cached = define(
    "cached(Tensor new, SymInt past, int role) -> Tensor",
    lambda new, past, _: new.new_empty(*new.shape[:2], past + new.shape[2], new.shape[3]),
)
recent = define(
    "recent(Tensor rows, int length) -> Tensor",
    lambda rows, length: rows.new_empty(rows.shape[0], length, rows.shape[1]),
)
scan = define("scan(Tensor[] operands) -> Tensor", lambda x: x[2].new_empty(x[2].shape))
source_cached = define("source_cached(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape))
is_long = define(
    "is_long(Tensor positions, int switch) -> Tensor",
    lambda x, _: torch.empty_like(x, dtype=torch.bool),
)
layer_edge = define(
    "layer_edge(Tensor hidden, int layer, str kind) -> Tensor", lambda x, *_: x.new_empty(x.shape)
)
_library.define("suppress(Tensor boxes, Tensor scores, Tensor classes, float overlap) -> Tensor")
torch.library.register_fake(
    "qcompile::suppress",
    lambda boxes, *_: boxes.new_empty(
        torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64
    ),
    lib=_library,
)
suppress = torch.ops.qcompile.suppress.default

# For validation: marks the operands of a numbered call, and then its results.
record = define("record(Tensor[] tensors, int number) -> ()", lambda *_: None, lambda *_: None)
torch.fx.has_side_effect(record)
