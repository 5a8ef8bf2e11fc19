"""Ops without operands."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qcompile.ir.graph import Op
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.ir.types import I64, Array, TensorType

_COMPARED_BY_VALUE_BYTES = 1 << 16


@dataclass(frozen=True)
class Input(Op):
    is_input = True

    position: int
    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Small constants, such as quantization parameters, compare by their exact bits."""

    value: Array

    @property
    def is_compared_by_value(self) -> bool:
        return self.value.nbytes <= _COMPARED_BY_VALUE_BYTES

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        small = self.is_compared_by_value
        return self.value.dtype, self.value.shape, self.value.tobytes() if small else id(self.value)

    def move_to(self, copy: Array) -> None:
        """Takes these equal bytes for its value, and lets the old ones go."""
        if len(self._identity) > 1:  # it holds the old array's id, which another could get
            vars(self)["_identity"] = (object(),)
        vars(self)["value"] = copy.view(self.value.dtype).reshape(self.value.shape)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return self.value


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., length - 1."""

    length: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, (self.length,))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.arange(sizes.integer(self.length), dtype=I64)


@dataclass(frozen=True)
class Size(Op):
    """A symbolic size as a scalar tensor."""

    value: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, ())

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.array(sizes.integer(self.value), I64)
