"""Training leaves subnormal weights, and each one stalls the multiplier of an Intel core."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F32

_LEAST_NORMAL, _LEAST_ORDINARY = np.finfo(F32).tiny, 2.0**-30


def without_subnormal_weights(product: Node) -> Node:
    """Each becomes zero if an ordinary weight, which is 2^96 times its size, is in the same sum."""
    data, weights = product.inputs
    if weights.dtype != F32 or (known := build.value_of(weights)) is None:
        return product
    sizes = np.abs(known)
    if not (is_lost := (sizes < _LEAST_NORMAL) & (sizes > 0)).any():
        return product
    summed = (0, 1, 2) if isinstance(product.op, ops.Convolution) else -2
    is_lost &= sizes.max(summed, keepdims=True) >= _LEAST_ORDINARY
    return product.with_inputs(data, build.constant(np.where(is_lost, F32.type(0), known)))
