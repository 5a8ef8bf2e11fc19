"""Decodes in ordinary ops the weights that no route packs, such as an embedding's rows."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.formats import Integers, Part
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, I64, U8


def spelled_out(node: Node) -> Node:
    if isinstance(node.op, ops.Unpack):
        return _numbers(node.op, *node.inputs)
    assert isinstance(node.op, ops.DecodeWeights)
    form, product = node.op.form, partial(reduce, partial(build.math, "mul"))
    parts = [_values(*pair, node.shape[-1]) for pair in zip(form.parts, node.inputs, strict=True)]
    real, zeros, scales, offsets = form.roles(parts)
    if zeros is not None:
        real = build.math("sub", real, zeros)
    elif not isinstance(form.zero, Part) and form.zero:
        real = build.math("sub", real, form.zero)
    real = build.math("mul", real, product(scales)) if scales else real
    return build.math("add", real, product(offsets)) if offsets else real


def _numbers(op: ops.Unpack, stored: Node) -> Node:
    planes = []
    for places, shifts, masks, low in op.picks:
        bits = ops.Gather(stored.rank - 1)(stored, build.constant(places))
        bits = build.math("shift_right", bits, build.constant(shifts)) if shifts.any() else bits
        bits = build.cast(build.math("and", bits, build.constant(masks)), op.word)
        planes.append(build.math("shift_left", bits, low) if low else bits)
    numbers = reduce(partial(build.math, "or"), planes)
    numbers = build.math("add", numbers, op.origin) if op.origin else numbers
    return numbers if op.dtype == op.word else ops.Bitcast(op.dtype)(numbers)


def _values(part: Part, held: Node, terms: Dim) -> Node:
    """As float32, which broadcasts against the weights."""
    if part.group > 1:
        held = build.take_slice(
            ops.Repeat(held.rank - 1, part.group)(held), held.rank - 1, 0, terms
        )
    if isinstance(part.number, Integers) or held.dtype != U8:
        return build.cast(held, F32)
    count = 2**part.number.bits
    table = build.constant(part.number.values(np.arange(count, dtype=U8)))
    return ops.Gather(0)(table, build.cast(build.math("and", held, count - 1), I64))
