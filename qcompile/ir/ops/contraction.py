"""Sums of products. Integer operands give exact 32-bit sums; zero points are not their concern."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Accuracy, Condition, Fusion, NotConstantError, Op, at_most
from qcompile.ir.polynomial import Dim, Substitution, product
from qcompile.ir.types import F32, F64, I8, I16, I32, I64, U8, Array, DType, TensorType, expect

# Each factor is a difference of two 8-bit codes, so this many products cannot overflow.
# The passes split longer sums.
MOST_INTEGER_TERMS = (2**31 - 1) // 255**2


@dataclass(frozen=True)
class Contraction(Op):
    """Operands: data and weights. The result's last axis runs over the weights' last axis."""

    fusion = Fusion.PRODUCT

    def accuracy(self, *operands: TensorType) -> Accuracy:
        return Accuracy.PRODUCT

    def terms(self, weights: TensorType) -> Dim:
        raise NotImplementedError

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        if operands[0].dtype != F32:
            terms = self.terms(operands[1])
            text = (
                f"at most {MOST_INTEGER_TERMS:,} terms in an integer sum of products, not {terms}"
            )
            yield Condition(MOST_INTEGER_TERMS - terms, text)


def _result_dtype(data: TensorType, weights: TensorType) -> DType:
    is_float = data.dtype == weights.dtype == F32
    fits = is_float or (data.dtype in (U8, I8, I16) and weights.dtype in (I8, I16))
    expect(fits, f"cannot multiply {data} by {weights}")
    return F32 if is_float else I32


def _narrowed(sums: Array, data: DType) -> Array:
    """A sum that is too long for 32 bits wraps, as ONNX's does."""
    return sums.astype(F32) if data == F32 else sums.astype(I64).astype(I32)


@dataclass(frozen=True)
class MatMul(Contraction):
    """[M, K] by [K, N], or [B, M, K] by [B, K, N]."""

    def terms(self, weights: TensorType) -> Dim:
        return weights.shape[-2]

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        fits = a.rank == b.rank in (2, 3) and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        expect(fits, f"cannot multiply {a} by {b}")
        return TensorType(_result_dtype(a, b), (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        a, b = operands  # a double holds any 32-bit sum exactly
        return _narrowed(a.astype(F64) @ b.astype(F64), a.dtype)


def window_count(size: Dim, kernel: int, stride: int, dilation: int) -> Dim:
    return floor_divide(size - dilation * (kernel - 1) - 1, stride) + 1


@dataclass(frozen=True)
class Convolution(Contraction):
    """[N, H, W, C] by [KH, KW, C / groups, O]. The data is already padded."""

    strides: tuple[int, int]
    dilations: tuple[int, int]
    groups: int

    def terms(self, weights: TensorType) -> Dim:
        return product(weights.shape[:3])

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        if not all(isinstance(dim, int) for dim in w.shape):
            raise NotConstantError(f"convolution weights need constant sizes, not {w}", *w.shape)
        kernel = [dim for dim in w.shape if isinstance(dim, int) and dim > 0]
        expect(len(kernel) == x.rank == 4, f"cannot convolve {x} with {w}")
        expect(x.shape[3] == kernel[2] * self.groups, f"cannot convolve {x} with {w}")
        image = map(window_count, x.shape[1:3], kernel, self.strides, self.dilations)
        return TensorType(_result_dtype(x, w), (x.shape[0], *image, w.shape[3]))

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        yield from super().conditions(*operands)
        yield from (at_most(1, dim) for dim in self.infer(*operands).shape[1:3])

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        x, w = operands
        shape = tuple(
            map(sizes.integer, self.infer(*(TensorType(a.dtype, a.shape) for a in operands)).shape)
        )
        pixels, channels = int(np.prod(shape[:3])), w.shape[2]
        sums = np.zeros((self.groups, pixels, shape[3] // self.groups))
        for row, column in np.ndindex(w.shape[:2]):
            tap = x[
                :,
                row * self.dilations[0] :: self.strides[0],
                column * self.dilations[1] :: self.strides[1],
            ]
            tap = tap[:, : shape[1], : shape[2]].reshape(pixels, self.groups, channels)
            factors = w[row, column].reshape(channels, self.groups, -1)
            sums += tap.swapaxes(0, 1).astype(F64) @ factors.swapaxes(0, 1).astype(F64)
        return _narrowed(sums.swapaxes(0, 1).reshape(shape), x.dtype)
