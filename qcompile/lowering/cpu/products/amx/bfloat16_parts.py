"""Floats as sums of bfloat16 parts, which a matrix unit multiplies without rounding.

Three parts hold any float32, two a float16, and one the difference of two 8-bit codes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.formats import Integers, Table
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F16, F32, I32, U16, Array
from qcompile.lowering.codegen.values import U32, Value
from qcompile.lowering.cpu.isa.record import MatrixUnit
from qcompile.lowering.weights.layout import Layout
from qcompile.lowering.weights.narrow import NarrowWeights

SMALL = 16  # a table holds the whole numbers from minus this to below it
_UPPER_HALF = 0xFFFF0000
# The unit takes subnormal numbers for zero. No part of a weight within these limits is one.
_LEAST_WEIGHT, _GREATEST_WEIGHT = 2.0**-100, 2.0**40
_LEAST_FACTOR = 2.0**-70  # the same for scales and offsets, where those make the weights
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
    number, codes = weights.form.codes, weights.parts[0]
    if isinstance(number, Integers):
        low, high = weights.code_limits()
        return np.arange(low, high + 1, dtype=F32)
    return np.array(number.levels, F32) if isinstance(number, Table) else number.values(codes)


def is_moderate(weights: NarrowWeights) -> bool:
    """With offsets, the unit multiplies whole weights. Otherwise it takes them unscaled."""
    sizes = np.abs(_values(weights))
    if weights.form.offsets:
        is_whole = all((x == np.rint(x)).all() for x in (sizes, weights.zeros))
        limits = weights.size_limits()
        if not is_whole or not all(a >= _LEAST_FACTOR and b <= _GREATEST_WEIGHT for a, b in limits):
            return False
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


def parts_of(data: Node, weights: NarrowWeights, layout: Layout) -> Parts:
    form, origin, ((_, scale), (_, offset)) = weights.form, layout.origin(), weights.size_limits()
    zeros, values = np.unique(weights.zeros) - origin, _values(weights) - origin
    is_small = isinstance(form.codes, Integers) and 2**form.codes.bits <= SMALL and not form.offsets
    largest = float(np.abs(values).max() + np.abs(zeros).max())
    # Each term loses 2^-126 a few times over, times its weight, and float32 tells 2^-24 of a sum.
    least_sum = 2.0**-98 * weights.terms * max(largest, 1) * max(scale, offset, 1)
    return Parts(
        parts_in(data),
        MatrixUnit.MOST_PARTS if form.offsets else _weight_parts(values, zeros),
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
