"""Ops that pick elements by their order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Condition, Fusion, Op, at_most
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.ir.types import F32, F64, I64, Array, TensorType, TupleType, expect, is_integer

LONGEST_ROW = 2**32 - 1  # so that a position fits beside its element, in one 64-bit word


@dataclass(frozen=True)
class TopK(Op):
    """The best `count` elements along the last axis, best first, and their positions.

    NaN is above every number, the two zeros are equal, and of equal elements the earlier wins.
    """

    fusion = Fusion.ALONE
    lowering = "top-k"

    count: Dim
    largest: bool

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(x.rank and (is_integer(x.dtype) or x.dtype in (F32, F64)), f"cannot rank {x}")
        shape = (*x.shape[:-1], self.count)
        return TupleType.of(TensorType(x.dtype, shape), TensorType(I64, shape))

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        length = operands[0].shape[-1]
        return at_most(0, self.count), at_most(self.count, length), at_most(length, LONGEST_ROW)

    def evaluate(self, sizes: Substitution, *operands: Array) -> tuple[Array, Array]:
        (x,) = operands
        order = np.argsort(x[..., ::-1] if self.largest else x, kind="stable")
        order = x.shape[-1] - 1 - order[..., ::-1] if self.largest else order
        positions = order[..., : sizes.integer(self.count)].astype(I64)
        return np.take_along_axis(x, positions, -1), positions
