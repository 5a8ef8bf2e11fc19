"""Ops between integer codes and real numbers.

Scales and zero points are operands that broadcast against the codes, so one op serves
per-tensor, per-channel, constant and run-time parameters alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from typing import TypeVar

import numpy as np

from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.formats import WeightFormat
from qcompile.ir.graph import Accuracy, Op
from qcompile.ir.ops.elementwise import Elementwise, convert, fused_multiply_add
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import (
    F32,
    F64,
    Array,
    DType,
    TensorType,
    expect,
    is_float,
    is_integer,
    limits,
)

Value = TypeVar("Value")


class Rounding(Enum):
    """The frameworks' formulas. `inv` is 1 / scale in the scale's dtype; ties go to even."""

    MULTIPLY = "round(x * inv) + zero"
    DIVIDE = "round(x / scale) + zero"
    ADD_FIRST = "round(x * inv + zero)"
    FUSED = "round(fma(x, inv, zero))"


@dataclass(frozen=True)
class Quantize(Elementwise):
    """Operands: real, scale, zero point. The arithmetic is in the dtype of `real`."""

    dtype: DType
    low: int
    high: int
    rounding: Rounding
    nan_is_high: bool = False

    @property
    def nan_code(self) -> int:
        """What PyTorch's x86 kernels make of NaN."""
        if self.nan_is_high:
            return self.high
        if self.rounding is Rounding.DIVIDE or self.dtype.itemsize == 4:
            return self.low
        return 0

    def result_dtype(self, *dtypes: DType) -> DType:
        real, scale, _ = dtypes
        expect(real in (F32, F64) and scale in (F32, F64), f"quantize cannot take {dtypes}")
        least, most = limits(self.dtype)
        expect(
            least <= self.low <= self.high <= most,
            f"the range [{self.low}, {self.high}] does not fit {self.dtype.name}",
        )
        return self.dtype

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        real, scale, zero = operands
        inverse = np.asarray(np.ones((), scale.dtype) / scale).astype(real.dtype)
        zero = zero.astype(real.dtype)
        if self.rounding is Rounding.MULTIPLY:
            steps = np.rint(real * inverse) + zero
        elif self.rounding is Rounding.DIVIDE:
            steps = np.rint(real / scale.astype(real.dtype)) + zero
        elif self.rounding is Rounding.ADD_FIRST:
            steps = np.rint(real * inverse + zero)
        else:
            steps = np.rint(fused_multiply_add(real, inverse, zero))
        clamped = np.clip(np.asarray(steps, F64), self.low, self.high)
        return np.where(np.isnan(clamped), self.nan_code, clamped).astype(self.dtype)


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """Operands: codes, scale, zero point.

    `codes - zero` is taken in the dtype `difference` and multiplied in the dtype of the scale.
    """

    dtype: DType
    difference: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        codes, scale, _ = dtypes
        expect(is_integer(codes) and scale in (F32, F64), f"dequantize cannot take {dtypes}")
        expect(is_float(self.dtype), f"dequantize cannot give {self.dtype.name}")
        return self.dtype

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        codes, scale, zero = operands
        steps = np.asarray(convert(codes, self.difference) - convert(zero, self.difference))
        return convert(np.asarray(convert(steps, scale.dtype) * scale), self.dtype)


@dataclass(frozen=True)
class DecodeWeights(Op):
    """Operands: the parts of the format. Its groups run along the last axis."""

    form: WeightFormat

    def infer(self, *operands: TensorType) -> TensorType:
        parts = self.form.parts
        expect(len(operands) == len(parts), f"{self.form} has {len(parts)} parts")
        expect(operands[0].rank, "weights need an axis")
        *rows, terms = operands[0].shape
        for part, x in zip(parts, operands, strict=True):
            shape = (*rows, ceil_divide(terms, part.group) if part.group else 1)
            fits = x.shape == shape and x.dtype in part.number.holders
            expect(fits, f"{x} cannot hold {part} for the codes {operands[0]}")
        return TensorType(F32, operands[0].shape)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        terms = operands[0].shape[-1]
        parts = [
            part.number.values(x).repeat(part.group or 1, -1)[..., :terms]
            for part, x in zip(self.form.parts, operands, strict=True)
        ]
        real, zeros, scales, offsets = self.form.roles(parts)
        real = real - (np.array(self.form.zero, F32) if zeros is None else zeros)
        real = real * reduce(np.multiply, scales) if scales else real
        return real + reduce(np.multiply, offsets) if offsets else real


@dataclass(frozen=True)
class Lookup(Elementwise):
    """A table from 8-bit codes to 8-bit codes, indexed by the operand's bit pattern."""

    table: bytes
    dtype: DType

    def result_dtype(self, *dtypes: DType) -> DType:
        expect(dtypes[0].itemsize == 1 and len(self.table) == 256, "lookup needs 8-bit codes")
        return self.dtype

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.asarray(np.frombuffer(self.table, self.dtype)[operands[0].view(np.uint8)])


@dataclass(frozen=True)
class Rescale(Elementwise):
    """Codes to codes by elementwise steps that no tensor holds the values between.

    The first operand is the codes. Each step names its operands by their position in the list
    of this op's operands followed by the results of the earlier steps.
    """

    steps: tuple[tuple[Elementwise, tuple[int, ...]], ...]

    def run(self, operands: Sequence[Value], apply: Callable[[Op, list[Value]], Value]) -> Value:
        values = list(operands)
        for op, positions in self.steps:
            values.append(apply(op, [values[position] for position in positions]))
        return values[-1]

    def accuracy(self, *operands: TensorType) -> Accuracy:
        return max(op.accuracy() for op, _ in self.steps)

    def result_dtype(self, *dtypes: DType) -> DType:
        known = list(dtypes)
        for op, positions in self.steps:
            known.append(op.result_dtype(*(known[position] for position in positions)))
        return known[-1]

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return self.run(operands, lambda op, values: op.evaluate(sizes, *values))


@dataclass(frozen=True)
class RoundInBlocks(Op):
    """Rounds each block of a matrix's rows to 255 even levels, out to its largest magnitude."""

    size: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(x.rank == 2 and x.dtype == F32, f"cannot round {x} in blocks")
        return x

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        (x,), most = operands, np.float32(127)
        filled = np.pad(x, ((0, 0), (0, -x.shape[1] % self.size)))
        blocks = filled.reshape(len(x), filled.shape[1] // self.size, self.size)
        reach = np.abs(blocks).max(2, keepdims=True)
        codes = np.rint(blocks * np.where(reach == 0, 0, most / reach)).clip(-most, most)
        return (codes * (reach / most)).reshape(filled.shape)[:, : x.shape[1]]
