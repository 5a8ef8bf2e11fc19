"""States the format of a matmul's weights, where a graph spells it out in plain ops."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import Loop
from qcompile.ir.evaluate import known_value
from qcompile.ir.formats import (
    E4M3,
    E5M2,
    MOST_LEVELS,
    Floats,
    Integers,
    Number,
    Part,
    Table,
    WeightFormat,
)
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Shape, coefficient
from qcompile.ir.types import BF16, F16, F32, I8, U8, Array, is_float, is_integer, limits
from qcompile.ir.views import origin_of, repeats, unrounded

_USUAL_GROUPS = (256, 128, 64, 32, 16, 8)
_TURN = ops.Permute((1, 0))


@dataclass(frozen=True)
class _Parameter:
    """Each row of `values` serves `period` terms. With a period of 0, one row serves them all."""

    values: Array
    period: int = 0


@dataclass(frozen=True)
class _Spelled:
    """`(code - zero) * scale + offset`, as far as it has been read."""

    codes: Array  # [term, column]
    number: Number | None = None  # unless the codes' dtype tells it
    scale: _Parameter | None = None
    zero: _Parameter | None = None
    offset: _Parameter | None = None


def state_weight_format(node: Node) -> Node | None:
    """Leaves the weights as the transpose of one `DecodeWeights`, which is what routes take."""
    if not isinstance(node.op, ops.MatMul) or node.rank != 2 or node.dtype != F32:
        return None
    data, weights = node.inputs
    turned = unrounded(weights)
    rows = unrounded(turned.inputs[0]) if turned.op == _TURN else turned
    if turned.op == _TURN and isinstance(rows.op, ops.DecodeWeights):
        is_stated = weights is turned and turned.inputs[0] is rows
        return None if is_stated else node.op(data, _TURN(rows))
    found = _spelled(weights)
    if found is None or found.codes.shape != weights.shape or not found.codes.size:
        return None
    parameters = filter(None, (found.scale, found.zero, found.offset))
    if any(x.period % _USUAL_GROUPS[-1] for x in parameters):  # no kernel has such small groups
        return None
    return node.op(data, _TURN(_stated(found)))


def share_zero_point(node: Node) -> Node | None:
    """Files store zero points even where they are all equal. Kernels are faster without."""
    if not isinstance(node.op, ops.DecodeWeights) or not isinstance(node.op.form.zero, Part):
        return None
    codes, zeros, *others = node.inputs
    if (known := known_value(zeros)) is None or not known.size or (known != known.flat[0]).any():
        return None
    zero = node.op.form.zero.number.values(known.ravel()[:1]).item()
    return ops.DecodeWeights(replace(node.op.form, zero=zero))(codes, *others)


def move_rows_first(node: Node) -> Node | None:
    """Picks or regroups whole rows before they are decoded, as for an embedding or an expert."""
    if not isinstance(node.op, ops.Gather | ops.Slice | ops.Reshape):
        return None
    op, (real, *indices), casts = node.op, node.inputs, []
    while isinstance(real.op, ops.Cast):
        casts.append(real.op)
        real = real.inputs[0]
    # A lookup stays after `Unpack`, where lowering can tell that a product has the same table.
    is_packed = isinstance(real.op, ops.Unpack) and not indices
    if not (isinstance(real.op, ops.DecodeWeights) or is_packed):
        return None
    if node.shape[-1:] != real.shape[-1:]:
        return None
    if isinstance(op, ops.Reshape):
        parts = [build.reshape(x, (*node.shape[:-1], x.shape[-1])) for x in real.inputs]
    elif op.axis + max(len(indices), 1) < real.rank:
        parts = [op(x, *indices) for x in real.inputs]
    else:
        return None
    real = real.op(*parts)
    for cast in reversed(casts):
        real = cast(real)
    return real


def _stated(found: _Spelled) -> Node:
    """Each part takes the narrowest type that holds its values exactly."""
    codes, (_, columns) = found.codes, found.codes.shape
    number = found.number or (
        Integers.spanning(codes) if is_integer(codes.dtype) else Floats(codes.dtype)
    )
    operands = [codes.T]

    def parts(parameter: _Parameter | None, neutral: int, whole: bool = False) -> tuple[Part, ...]:
        if parameter is None or (parameter.values == neutral).all():
            return ()
        values = parameter.values.astype(F32, copy=False).T
        integers = _as_integers(values, number) if whole else None
        kind, held = integers or _as_floats(values)
        operands.append(np.broadcast_to(held, (columns, held.shape[1])))
        return (Part(kind, parameter.period),)

    (zero,) = parts(found.zero, 0, whole=True) or (0,)
    form = WeightFormat(number, zero, parts(found.scale, 1), parts(found.offset, 0))
    return ops.DecodeWeights(form)(*map(build.constant, operands))


def _as_integers(values: Array, codes: Number) -> tuple[Number, Array] | None:
    """Like the codes if they can be, so that equal layers get equal formats."""
    for dtype in (U8, I8):
        if (values == np.rint(values).clip(*limits(dtype))).all():
            is_like = isinstance(codes, Integers) and (
                codes.low <= values.min() and values.max() <= codes.high
            )
            return codes if is_like else Integers(8, limits(dtype)[0]), values.astype(dtype)
    return None


def _as_floats(values: Array) -> tuple[Number, Array]:
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = (values.astype(dtype) for dtype in (BF16, F16))
        held = next((x for x in narrow if (x.astype(F32) == values).all()), values)
    return Floats(held.dtype), held


def _spelled(node: Node) -> _Spelled | None:
    node = unrounded(node)
    if isinstance(node.op, ops.Cast):
        codes = known_value(node.inputs[0]) if node.inputs[0].dtype in (U8, I8, F16, BF16) else None
        return None if codes is None else _Spelled(codes)
    if isinstance(node.op, ops.Dequantize) and node.inputs[0].dtype in (U8, I8):
        if (codes := known_value(node.inputs[0])) is None or not codes.size:
            return None
        scale, zero = map(_parameter, node.inputs[1:])
        if scale is None or zero is None:
            return None
        may_wrap = node.op.difference.itemsize < 4 and zero.values.any()
        return None if may_wrap else _Spelled(codes, None, scale, zero)
    if node.op in (ops.Math("mul"), ops.Math("add")):
        # GPTQ's layers write the scale first, and 16-bit scales could be taken for weights.
        real, factor = node.inputs[:: -1 if _is_widened(node.inputs[1], node.shape) else 1]
        inner = _spelled(real)
        if inner is None or inner.offset or not (other := _parameter(factor)):
            return None
        if node.op == ops.Math("add"):
            is_code = is_integer(inner.codes.dtype) and not isinstance(inner.number, Floats)
            return replace(inner, offset=other) if is_code else None
        return None if inner.scale else replace(inner, scale=other)
    if node.op == _TURN and (known := build.value_of(node.inputs[0])) is not None:
        return _Spelled(known.T) if node.dtype in (F16, BF16) else None
    if node.op == _TURN and isinstance((rows := unrounded(node.inputs[0])).op, ops.Elementwise):
        return _spelled(rows.with_inputs(*(_TURN(x) if x.rank else x for x in rows.inputs)))
    return _looked_up(node)


def _is_widened(node: Node, shape: Shape) -> bool:
    """Whether it is a code for each weight, as a float."""
    node = unrounded(node)
    return (
        node.shape == shape and isinstance(node.op, ops.Cast) and node.inputs[0].dtype in (U8, I8)
    )


def _looked_up(node: Node) -> _Spelled | None:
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
    if len(table) <= MOST_LEVELS:
        count = max(1 << (len(table) - 1).bit_length(), 2)
        levels = np.pad(table.astype(F32), (0, count - len(table)))
        return _Spelled(codes, Table(tuple(levels.tolist())))
    for number in map(Floats, (E4M3, E5M2)):
        if np.array_equal(number.values(np.arange(256, dtype=U8)), table, equal_nan=True):
            return _Spelled(codes, number)
    return None


def _parameter(node: Node) -> _Parameter | None:
    if strided := _in_plain_groups(node):
        return strided
    if (known := known_value(node)) is None:
        return None
    values = np.atleast_2d(known)
    period = int(np.gcd.reduce(np.flatnonzero((values[1:] != values[:-1]).any(1)) + 1))
    return _Parameter(values[:: period or max(len(values), 1)], period)


def _in_plain_groups(node: Node) -> _Parameter | None:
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
    return _Parameter(known.ravel()[rows[:, None] + across + numbers[2]], period)
