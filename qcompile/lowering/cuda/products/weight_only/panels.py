"""Packs a weight-only layer's weights in the order in which a warp's lanes take them.

A panel is 16 columns, and a step is 64 terms of a panel: its codes, and then the parameters of each
of its groups. Lane 4g + m has columns 2g and 2g + 1, and terms 8m to 8m + 7 of each half step. A
tensor core does not mind the order of the terms, and in this one a lane reads 16 bytes of data.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qcompile.ir.types import BF16, F16, F32, F64, I8, I32, U8, U16, Array, DType, is_integer
from qcompile.lowering.cuda.code import WARP
from qcompile.lowering.cuda.fragments import WORD
from qcompile.lowering.weights.narrow import NarrowWeights
from qcompile.lowering.weights.packing import code_bits

PANEL, STEP = 16, 64
HALF_STEP, LANE_TERMS = STEP // 2, 8
# The floats whose lowest bits count in ones.
COUNTING = {BF16: 128, F16: 1024}
_ZERO_RANGES = {4: (-64, 128), 8: (0, 255)}  # in which `code - zero` is exact in 16 bits

Field = Literal["scale", "zero", "bias"]


@dataclass(frozen=True)
class Format:
    """A weight is `(code - zero) * scale + bias`. Only the difference is formed in 16 bits."""

    operands: DType  # of the tensor cores
    number: DType  # U8 for codes, or the weights' own 16-bit float
    bits: int
    group: int
    zero: int  # unless it is a field
    fields: tuple[tuple[Field, DType], ...]
    levels: tuple[float, ...] = ()  # what the codes pick, if they do not count

    def __str__(self) -> str:
        kind = f"{self.bits}-bit" if self.number == U8 else self.number.name
        return f"{kind} weights" + " from a table" * bool(self.levels)

    @property
    def code_bytes(self) -> int:
        return PANEL * STEP * self.bits // 8

    @property
    def group_bytes(self) -> int:
        return sum(PANEL * dtype.itemsize for _, dtype in self.fields)

    @property
    def step_bytes(self) -> int:
        return self.code_bytes + STEP // self.group * self.group_bytes

    @property
    def is_signed(self) -> bool:
        """A bfloat16 counts only to 128, so a byte is taken as seven bits and a sign."""
        return self.bits == 8 and self.operands == BF16

    def subtrahend(self, zero: Array | int) -> Array:
        """What a kernel takes off a code once it has made a float of it."""
        base = -128 if self.is_signed else COUNTING[self.operands]
        return np.asarray(zero + base).astype(F32).astype(self.operands)


class Panels(NamedTuple):
    form: Format
    words: Array  # [panel, step, word]
    column_scales: Array | None  # that are left to the epilogue


def can_pack(weights: NarrowWeights) -> bool:
    if math.gcd(weights.period, STEP) < LANE_TERMS:
        return False
    # An infinite weight would meet the zeros of padding.
    values = weights.codes if weights.levels is None else weights.levels
    return is_integer(values.dtype) or bool(np.isfinite(values).all())


def is_exact(values: Array, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(dtype).astype(F32) == values).all())


def suits_float16(weights: NarrowWeights) -> bool:
    levels = weights.levels
    return weights.codes.dtype != BF16 and (levels is None or is_exact(levels, F16))


def pack(weights: NarrowWeights, operands: DType) -> Panels:
    codes, group = weights.codes, math.gcd(weights.period, STEP)
    scales, zeros, biases = (
        x.every(group, *codes.shape) for x in (weights.scale, weights.zero, weights.bias)
    )
    fields: dict[Field, Array] = {}
    levels = () if weights.levels is None else tuple(weights.levels.tolist())
    if levels:
        number, bits, zero = U8, 4, 0
    elif is_integer(codes.dtype):
        number, bits = U8, 4 if code_bits(codes) <= 4 else 8
        shift = int(codes.min()) if bits == 4 else -128 * (codes.dtype == I8)
        zeros = zeros.astype(F64) - shift
        whole = zeros.round().clip(*_ZERO_RANGES[bits])
        if (whole != zeros).any():  # then one will do, and the bias takes the rest
            whole = np.full_like(zeros, np.median(np.nan_to_num(whole)).round())
        biases = (biases + (whole - zeros) * scales).astype(F32)
        codes, zero = codes.view(U8) - np.uint8(shift % 256), int(whole[0, 0])
        fields |= {"zero": whole} if (whole != zero).any() else {}
    else:
        number, bits, zero = codes.dtype if codes.itemsize == 2 else operands, 16, 0
        codes = codes.astype(number, copy=False).view(U16)
    is_by_columns = not biases.any() and bool((scales == scales[0]).all())
    fields |= {} if is_by_columns else {"scale": _narrowest(scales)}
    fields |= {"bias": _narrowest(biases)} if biases.any() else {}
    kinds = tuple((name, operands if name == "zero" else x.dtype) for name, x in fields.items())
    form = Format(operands, number, bits, group, zero, kinds, levels)
    if "zero" in fields:
        fields["zero"] = form.subtrahend(fields["zero"])
    panels, steps = -(-codes.shape[1] // PANEL), -(-codes.shape[0] // STEP)
    words = np.empty((panels, steps, form.step_bytes // WORD), I32)
    together = max((1 << 14) // (steps * STEP), 1)  # so that the arrays between stay in cache
    for first in range(0, panels, together):
        columns = codes.T[first * PANEL : (first + together) * PANEL]
        words[first : first + together, :, : form.code_bytes // WORD] = _lanes(form, columns)
    if fields:
        parts = [_by_groups(x, steps * STEP // group, panels) for x in fields.values()]
        words[..., form.code_bytes // WORD :] = np.concatenate(parts, 2).reshape(panels, steps, -1)
    return Panels(form, words, scales[0] if is_by_columns and (scales[0] != 1).any() else None)


def _narrowest(values: Array) -> Array:
    return next((values.astype(x) for x in (BF16, F16) if is_exact(values, x)), values)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    result = np.zeros((rows, columns), matrix.dtype)
    result[: len(matrix), : matrix.shape[1]] = matrix
    return result


def _by_groups(values: Array, groups: int, panels: int) -> Array:
    """From [group, column] to [panel, group, word]."""
    return (
        _padded(values, groups, panels * PANEL).view(I32).reshape(groups, panels, -1).swapaxes(0, 1)
    )


def _lanes(form: Format, columns: Array) -> Array:
    """From [column, term] to [panel, step, word]. A word's halves hold even and odd terms."""
    panels, steps = -(-len(columns) // PANEL), -(-columns.shape[1] // STEP)
    codes = _padded(columns, panels * PANEL, steps * STEP) ^ (0x80 * form.is_signed)
    pairs = codes.reshape(-1, 16 // form.bits, 2)
    halves = pairs[:, 0].astype(U16)
    for at in range(1, pairs.shape[1]):
        halves |= pairs[:, at].astype(U16) << at * form.bits
    # [panel, group of lanes, column, step, half step, member, word]
    words = halves.view(I32).reshape(panels, 8, 2, steps, 2, 4, form.bits // 4)
    by_lanes = words.transpose(0, 3, 1, 5, 4, 2, 6).reshape(panels, steps, WARP, -1, 4)
    return by_lanes.swapaxes(2, 3).reshape(panels, steps, -1)
