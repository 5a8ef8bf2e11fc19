"""Tensor types."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np

from qcompile.errors import Error
from qcompile.ir.polynomial import Dim, Shape, product

DType = np.dtype[Any]
Array = np.ndarray[Any, Any]

BOOL: DType = np.dtype(bool)
U8: DType = np.dtype(np.uint8)
I8: DType = np.dtype(np.int8)
U16: DType = np.dtype(np.uint16)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

DTYPES = {dtype.name: dtype for dtype in (BOOL, U8, I8, U16, I16, I32, I64, BF16, F16, F32, F64)}


class GraphError(Error):
    """A node breaks the type rule of its op."""


def is_float(dtype: DType) -> bool:
    return dtype in (BF16, F16, F32, F64)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def limits(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class TupleType(TensorType):
    """The type of a node with several results. It has no elements of its own."""

    members: tuple[TensorType, ...]

    @classmethod
    def of(cls, *members: TensorType) -> TupleType:
        return cls(np.dtype("V0"), (), members)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.members))})"


@cache
def name_of(dtype: DType) -> str:
    """NumPy works a name out anew each time."""
    return dtype.name


def expect(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """Operands are scalars or share one rank, so an axis means the same in each of them."""
    ranked = [shape for shape in shapes if shape]
    if all(shape == ranked[0] for shape in ranked[1:]):
        return tuple(ranked[0]) if ranked else ()
    if len({len(shape) for shape in ranked}) > 1:
        raise GraphError(f"operands differ in rank: {ranked}")
    result: list[Dim] = []
    for dims in zip(*ranked, strict=True):
        sizes = {dim for dim in dims if dim != 1}
        if len(sizes) > 1:
            raise GraphError(f"shapes do not broadcast: {ranked}")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def is_same_array(a: Array, b: Array) -> bool:
    """Bit for bit. It is quick where they differ early."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
    return all(np.array_equal(a[at : at + 256], b[at : at + 256]) for at in range(0, len(a), 256))
