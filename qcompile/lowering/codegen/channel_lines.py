"""Gives a rescale with constant parameters a fixed-point line for each channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Accuracy, Node
from qcompile.ir.polynomial import Substitution, product
from qcompile.ir.types import I8, I64, U8, U16, Array, DType
from qcompile.lowering.codegen.fixed_point import Line, find_lines
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.tables import SIGN, rescaled
from qcompile.lowering.codegen.values import Value

_MOST_CHANNELS = 4096
_SHORTEST_RUN = 32  # of codes in one channel
_PLACES = Line((0, 8), (16, 16), (32, 16), (48, 16), (8, 8))  # in an int64: first bit, and width


@dataclass(frozen=True)
class AlongLines(ops.Elementwise):
    """Takes the codes, their packed lines, and the same result by its formula.

    The formula serves the few channels that have no line. The limits are of unsigned results.
    """

    low: int
    high: int

    def result_dtype(self, *dtypes: DType) -> DType:
        return dtypes[2]

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return operands[2]


def with_lines(node: Node, typical: Substitution) -> Node:
    if not isinstance(op := node.op, ops.Rescale) or node.accuracy is not Accuracy.EXACT:
        return node
    codes, *operands = node.inputs
    if codes.dtype not in (U8, I8) or node.dtype not in (U8, I8):
        return node
    sizes = [x.type.size for x in operands]
    if not all(isinstance(size, int) and 0 < size <= _MOST_CHANNELS for size in sizes):
        return node
    values = [value for x in operands if (value := known_value(x)) is not None]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    if len(values) < len(operands) or not 1 < np.prod(shape) <= _MOST_CHANNELS:
        return node
    shared = next(at for at, size in enumerate(reversed(shape)) if size > 1)
    if typical.integer(product(node.shape[node.rank - shared :])) < _SHORTEST_RUN:
        return node
    every = (np.arange(256, dtype=U8) ^ SIGN * (codes.dtype == I8)).astype(U8).view(codes.dtype)
    with np.errstate(all="ignore"):
        results = op.evaluate(Substitution({}), every.reshape(-1, *(1,) * len(shape)), *values)
    tables = results.view(U8).reshape(256, -1).T ^ np.uint8(SIGN * (node.dtype == I8))
    low, high = int(tables.min()), int(tables.max())
    lines = find_lines(tables, low, high)
    if np.count_nonzero(lines.multiplier) * 2 < len(tables):
        return node
    packed = sum(field << first for field, (first, _) in zip(lines, _PLACES, strict=True))
    count = len(node.inputs)
    steps = [(step, tuple(at + (at >= count) for at in places)) for step, places in op.steps]
    steps.append((AlongLines(low, high), (0, count, count + len(steps))))
    return ops.Rescale(tuple(steps))(*node.inputs, build.constant(np.reshape(packed, shape)))


def line_in(packed: Value) -> Line[Value]:
    assert packed.dtype == I64
    return Line(*((packed >> first & (1 << bits) - 1).to(U16) for first, bits in _PLACES))


def along(
    intrinsics: Intrinsics, op: AlongLines, line: Line[Value], codes: Value, dtype: DType
) -> Value:
    unsigned = codes.bits_as(U8) ^ SIGN if codes.dtype == I8 else codes
    result = rescaled(intrinsics, line, unsigned).at_least(op.low).at_most(op.high)
    return (result ^ SIGN if dtype == I8 else result).bits_as(dtype)
