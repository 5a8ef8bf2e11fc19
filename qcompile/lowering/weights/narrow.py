"""Finds the constant codes, or narrow floats, from which a product's weights are computed."""

from __future__ import annotations

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import Loop
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import coefficient
from qcompile.ir.types import BF16, F16, F32, I8, U8, Array, DType, is_float, is_integer
from qcompile.ir.views import origin_of, repeats

FLOAT8: tuple[DType, ...] = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
_USUAL_GROUPS = (256, 128, 64, 32, 16, 8)
_MOST_LEVELS = 16


@dataclass(frozen=True)
class Parameter:
    """Each row of `values` serves `period` terms. With a period of 0, one row serves them all."""

    values: Array
    period: int = 0

    def every(self, group: int, terms: int, columns: int) -> Array:
        """[group, column], for groups that lie within periods."""
        rows = np.arange(0, terms, group) // (self.period or terms)
        return np.broadcast_to(self.values[rows], (len(rows), columns)).astype(F32)


_ONE, _ZERO = Parameter(np.ones((1, 1), F32)), Parameter(np.zeros((1, 1), F32))


@dataclass(frozen=True)
class NarrowWeights:
    """`(value - zero) * scale + bias`, where a value is a code, or the level that it picks."""

    codes: Array  # [term, column]
    scale: Parameter = _ONE
    zero: Parameter = _ZERO
    bias: Parameter = _ZERO
    levels: Array | None = None

    @property
    def period(self) -> int:
        return int(np.gcd.reduce([x.period for x in (self.scale, self.zero, self.bias)]))


def unrounded(node: Node) -> Node:
    """Without any rounding to 16 bits, which sums do better without."""
    while (
        isinstance(node.op, ops.Cast) and is_float(node.inputs[0].dtype) and node.inputs[0].inputs
    ):
        node = node.inputs[0]
    return node


def narrow_weights(weights: Node) -> NarrowWeights | None:
    found = _narrow(weights) if weights.rank == 2 else None
    return found if found and found.codes.shape == weights.shape else None


def _narrow(node: Node) -> NarrowWeights | None:
    node = unrounded(node)
    if isinstance(node.op, ops.Cast):
        codes = known_value(node.inputs[0]) if node.inputs[0].dtype in (U8, I8, F16, BF16) else None
        return None if codes is None else NarrowWeights(codes)
    if isinstance(node.op, ops.Dequantize) and node.inputs[0].dtype in (U8, I8):
        codes, scale, zero = known_value(node.inputs[0]), *map(_parameter, node.inputs[1:])
        if codes is None or scale is None or zero is None:
            return None
        may_wrap = node.op.difference.itemsize < 4 and zero.values.any()
        return None if may_wrap else NarrowWeights(codes, scale, zero)
    if node.op in (ops.Math("mul"), ops.Math("add")):
        inner = _narrow(node.inputs[0])
        if inner is None or inner.bias is not _ZERO or not (other := _parameter(node.inputs[1])):
            return None
        if node.op == ops.Math("add"):
            return replace(inner, bias=other) if is_integer(inner.codes.dtype) else None
        return replace(inner, scale=other) if inner.scale is _ONE else None
    if node.op == ops.Permute((1, 0)) and (known := build.value_of(node.inputs[0])) is not None:
        return NarrowWeights(known.T) if node.dtype in (F16, BF16) else None
    if node.op == ops.Permute((1, 0)) and isinstance(unrounded(node.inputs[0]).op, ops.Elementwise):
        inner_node = unrounded(node.inputs[0])
        return _narrow(
            inner_node.with_inputs(*(node.op(x) if x.rank else x for x in inner_node.inputs))
        )
    return _looked_up(node)


def _looked_up(node: Node) -> NarrowWeights | None:
    """Constant codes that pick from a table of floats, and may then be moved."""
    moves = []
    while isinstance(node.op, ops.Reindex | ops.Cast) and is_float(node.inputs[0].dtype):
        moves += [node.op] if isinstance(node.op, ops.Reindex) else []
        node = node.inputs[0]
    if node.op != ops.Gather(0) or len(node.inputs) != 2:
        return None
    table, index = build.value_of(node.inputs[0]), node.inputs[1]
    if table is None or table.ndim != 1 or not isinstance(index.op, ops.Cast):
        return None
    index = index.inputs[0]
    for move in reversed(moves):
        index = move(index)
    if index.dtype != U8 or (codes := known_value(index)) is None:
        return None
    if len(table) <= _MOST_LEVELS:
        return NarrowWeights(
            codes, levels=np.pad(table.astype(F32), (0, _MOST_LEVELS - len(table)))
        )
    for dtype in FLOAT8:
        values = np.arange(256, dtype=U8).view(dtype).astype(F32)
        if np.array_equal(values, table, equal_nan=True) and np.isfinite(values)[codes].all():
            return NarrowWeights(codes.view(dtype))
    return None


def _parameter(node: Node) -> Parameter | None:
    if strided := _in_plain_groups(node):
        return strided
    if (known := known_value(node)) is None:
        return None
    values = np.atleast_2d(known)
    period = int(np.gcd.reduce(np.flatnonzero((values[1:] != values[:-1]).any(1)) + 1))
    return Parameter(values[:: period or len(values)], period)


def _in_plain_groups(node: Node) -> Parameter | None:
    """A view of a constant, read without first spreading it over all the weights."""
    while isinstance(node.op, ops.Cast) and node.dtype == F32:
        node = node.inputs[0]
    terms, columns = node.shape if node.rank == 2 else (1, 1)
    if not isinstance(terms, int) or not isinstance(columns, int) or terms == 1:
        return None
    if (period := next((n for n in _USUAL_GROUPS if repeats(node, 0, n)), None)) is None:
        return None
    shape = terms // period, columns
    loops = Loop("@group", shape[0]), Loop("@column", columns)
    source, place = origin_of(node, (loops[0].value * period, loops[1].value))
    steps = [coefficient(place, loop) for loop in loops]
    start = place - steps[0] * loops[0].value - steps[1] * loops[1].value
    known = known_value(source)
    numbers = [x for x in (*steps, start) if isinstance(x, int)]
    if known is None or len(numbers) < 3:
        return None
    rows, across = (np.arange(n) * step for n, step in zip(shape, numbers, strict=False))
    return Parameter(known.ravel()[rows[:, None] + across + numbers[2]], period)
