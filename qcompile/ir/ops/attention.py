"""Attention as one op: a product, a softmax and a second product."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Accuracy, Condition, Fusion, Op, at_most
from qcompile.ir.ops.quantization import Rescale
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import F32, F64, Array, TensorType, expect

MOST_KEYS = 2**31 - 1


@dataclass(frozen=True)
class Attention(Op):
    """Operands: queries, keys, values, `first`, `stop`, and the other operands of `scoring`.

    Queries are [batch, group, head, row, term], and the heads of a group share keys and values of
    [batch, group, key, term]. The rest broadcast against the scores, [batch, group, head, row,
    key]. A row's keys outside [first, stop) have no weight, so they need not be read. The result
    is [batch, row, group, head, term], the order in which models go on to read it.
    """

    fusion = Fusion.ALONE
    lowering = "attention"

    scoring: Rescale  # scales, caps, biases and masks the products
    safe: bool  # whether a row that is all masked gives zeros, and not NaN
    clears_nan: bool  # whether any row whose softmax is NaN gives zeros

    def accuracy(self, *operands: TensorType) -> Accuracy:
        return Accuracy.PRODUCT

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values = operands[:3]
        batch, groups, heads, rows, terms = queries.shape
        fits = keys.shape == (batch, groups, values.shape[2], terms)
        expect(fits and queries.dtype == F32, f"{queries} cannot attend to {keys}")
        return TensorType(F32, (batch, rows, groups, heads, values.shape[3]))

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        return (at_most(operands[1].shape[2], MOST_KEYS),)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        queries, keys, values, _, _, *others = operands
        products = (queries.astype(F64) @ keys[:, :, None].swapaxes(3, 4)).astype(F32)
        scores = self.scoring.evaluate(sizes, products, *others).astype(F64)
        top = scores.max(4, keepdims=True, initial=-np.inf)
        powers = np.exp(scores - np.where(top == -np.inf, 0, top))
        sums = powers.sum(4, keepdims=True)
        sums = np.where(sums == 0, 1, sums) if self.safe or not keys.shape[2] else sums
        mixed = np.where(self.clears_nan & ~(sums > 0), 0, powers @ values[:, :, None] / sums)
        return mixed.astype(F32).transpose(0, 3, 1, 2, 4)
