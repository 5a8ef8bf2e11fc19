"""Floats as sums of bfloat16 parts, which a matrix unit multiplies without rounding.

Three parts hold any float32, two a float16, and one the difference of two 8-bit codes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F16, F32, I32, U16, Array, is_integer
from qcompile.lowering.codegen.values import U32, Value
from qcompile.lowering.cpu.isa.record import MatrixUnit
from qcompile.lowering.weights.narrow import NarrowWeights
from qcompile.lowering.weights.packing import Packed

SMALL = 16  # a table holds the whole numbers from minus this to below it
_UPPER_HALF = 0xFFFF0000
# The unit takes subnormal numbers for zero. No part of a weight within these limits is one.
_LEAST_WEIGHT, _GREATEST_WEIGHT = 2.0**-100, 2.0**40
_USUAL_LEAST_SUM = 2.0**-66  # one bound for nearly all layers, so that they share their code
_MOST_DIFFERENCES = 1 << 16


@dataclass(frozen=True)
class Parts:
    data: int
    weights: int
    has_small_integers: bool  # whether every code less its zero point is in the table
    least_sum: float  # below this, subnormal data and products may matter


def _values(weights: NarrowWeights) -> Array:
    """All that a code may stand for, before its zero point and scale."""
    values = weights.codes if weights.levels is None else weights.levels
    if is_integer(values.dtype):
        values = np.arange(int(values.min()), int(values.max()) + 1)
    return values.astype(F32, copy=False)


def is_moderate(weights: NarrowWeights) -> bool:
    sizes = np.abs(_values(weights))
    return sizes.max() <= _GREATEST_WEIGHT and not ((sizes < _LEAST_WEIGHT) & (sizes > 0)).any()


def _weight_parts(values: Array, zeros: Array) -> int:
    if zeros.any():
        if zeros.size * values.size > _MOST_DIFFERENCES:
            return MatrixUnit.MOST_PARTS
        values = values[..., None] - zeros
    bits = int(np.bitwise_or.reduce(values.view(U32), None))
    return 1 if not bits & 0xFFFF else 2 if not bits & 0xFF else MatrixUnit.MOST_PARTS


def parts_in(data: Node) -> int:
    """Floats that were widened from 16 bits have fewer, and so has padding."""
    most, pending, seen = 1, [data], {data}
    while pending:
        x = pending.pop()
        if isinstance(x.op, ops.Reindex | ops.Concat):
            pending += set(x.inputs) - seen
            seen.update(x.inputs)
        elif x.type.size != 1 or known_value(x) != 0:
            source = x.inputs[0].dtype if isinstance(x.op, ops.Cast) else x.dtype
            most = max(most, {BF16: 1, F16: 2}.get(source, MatrixUnit.MOST_PARTS))
    return most


def parts_of(data: Node, weights: NarrowWeights, packed: Packed) -> Parts:
    form, zeros, values = packed.form, np.unique(packed.zeros), _values(weights) - packed.shift
    is_small = bool(form.planes) and not form.levels and 2**form.bits <= SMALL
    largest = float(np.abs(values).max() + np.abs(zeros).max())
    scale = float(np.abs(packed.words[:, :, 0].view(F32)).max())
    # Each term loses 2^-126 a few times over, times its weight, and float32 tells 2^-24 of a sum.
    least_sum = 2.0**-98 * len(weights.codes) * max(largest, 1) * max(scale, 1)
    return Parts(
        parts_in(data),
        _weight_parts(values, zeros),
        is_small and bool((zeros == np.rint(zeros).clip(0, SMALL)).all()),
        min(max(_USUAL_LEAST_SUM, least_sum), 2.0**127),
    )


def split_rows(data: Node, count: int) -> Node:
    """Each row's parts, one after another."""
    parts = []
    for _ in range(count):
        bits = ops.Bitcast(I32)(data)
        parts.append(build.cast(build.math("shift_right", bits, 16), U16))
        data = build.math("sub", data, ops.Bitcast(F32)(build.math("and", bits, -(1 << 16))))
    return build.concat(parts, 1)


def split_pair(even: Value, odd: Value, count: int) -> list[Value]:
    """For each part, words that hold it for two neighbouring terms."""
    words = []
    for _ in range(count):
        low, high = (x.bits_as(U32) & _UPPER_HALF for x in (even, odd))
        words.append(low >> 16 | high)
        even, odd = even - low.bits_as(F32), odd - high.bits_as(F32)
    return words
