"""A tensor's bytes, read as another dtype."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from qcompile.exporter.fx.narrow_floats import FLOAT8, from_float8, from_nf4
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.layers.constants import plain_value
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Shape
from qcompile.ir.types import BOOL, I16, I32, I64, U8, DType

_WORDS = {1: U8, 2: I16, 4: I32, 8: I64}


@translates("view.dtype view_copy.dtype")
def view_as_dtype(call: Call, x: Node, dtype: torch.dtype) -> Node:
    if call.examples[0].dtype == dtype:
        return x
    dtype_of(call.examples[0].dtype)  # float8 values are held as floats, without their bits
    if dtype in FLOAT8:
        return from_float8(_reinterpreted(x, U8, call.shape), dtype)
    if dtype == torch.bool:
        return build.math("ne", _reinterpreted(x, U8, call.shape), 0)
    return _reinterpreted(x, call.dtype, call.shape)


def _reinterpreted(x: Node, dtype: DType, shape: Shape) -> Node:
    """Every target keeps a word's lowest byte first."""
    if (known := plain_value(x)) is not None:  # a weight stays a constant, which routes can pack
        return build.reshape(build.constant(np.ascontiguousarray(known).view(dtype)), shape)
    x = build.cast(x, U8) if x.dtype == BOOL else x
    old, new = x.dtype.itemsize, dtype.itemsize
    if old < new:
        x = _joined(build.reshape(_bits(x, _WORDS[old]), (*shape, new // old)), _WORDS[new])
    elif old > new:
        words = build.reshape(_bits(x, _WORDS[old]), (*x.shape, 1))
        shifts = build.constant(np.arange(0, 8 * old, 8 * new, dtype=words.dtype))
        x = build.cast(build.math("shift_right", words, shifts), _WORDS[new])
    return _bits(build.reshape(x, shape), dtype)


def _bits(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else ops.Bitcast(dtype)(x)


def _joined(parts: Node, word: DType) -> Node:
    """One word from each run along the last axis."""
    width = 8 * parts.dtype.itemsize

    def placed(at: int) -> Node:
        part = build.cast(build.take_slice(parts, parts.rank - 1, at, 1), word)
        return build.math("shift_left", build.math("and", part, 2**width - 1), at * width)

    return reduce(partial(build.math, "or"), map(placed, range(8 * word.itemsize // width)))


@translates("qcompile::decode_nf4")
def _decode_nf4(call: Call, *operands: Any) -> Node:
    return from_nf4(*operands)
