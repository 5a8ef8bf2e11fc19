"""A contraction, as the walk that its micro-kernel takes through the data."""

from __future__ import annotations

from dataclasses import dataclass

from qcompile.ir.arithmetic import ceil_divide, split_index
from qcompile.ir.graph import Op
from qcompile.ir.polynomial import Dim, product, total
from qcompile.ir.types import F32, TensorType
from qcompile.lowering.products.low_bit import Format
from qcompile.lowering.products.microkernels import Microkernel

Axis = tuple[Dim, Dim]  # an extent, and a stride in elements of the data
# A step's offset is kept beside its kernel row where the pitch of a row is symbolic.
ROW_SHIFT = 24


@dataclass(frozen=True)
class Product(Op):
    """Operands: data, packed weights, and any tables that the kernel's steps need.

    Each sum runs over `taps`, and over `run` contiguous elements at each.
    """

    label: str
    kernel: Microkernel
    result: TensorType
    batch: Axis
    rows: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    run: Dim
    columns: Dim
    interleaved: bool  # whether the batches lie side by side in each row of the result
    in_panels: bool  # whether the weights are [panel, word, column], or [word, column]
    format: Format | None = None  # for weights of a few bits and float data

    @property
    def name(self) -> str:
        return self.label

    @property
    def words(self) -> Dim:
        """The number of steps in one sum."""
        return product([extent for extent, _ in self.taps]) * ceil_divide(
            self.run, self.kernel.depth
        )

    @property
    def panels(self) -> Dim:
        return ceil_divide(self.columns, self.kernel.columns)

    def row_start(self, batch: Dim, row: Dim) -> Dim:
        """In bytes of the data."""
        extents, strides = zip(*self.rows, strict=True)
        offsets = (
            at * stride for at, stride in zip(split_index(row, extents), strides, strict=True)
        )
        return (batch * self.batch[1] + total(offsets)) * self.kernel.data.itemsize

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result


@dataclass(frozen=True)
class Streamed(Op):
    """[B, M, K] by [B, K, N]. The first is in memory."""

    @property
    def name(self) -> str:
        return "mat_mul"

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, (*operands[0].shape[:2], operands[1].shape[2]))
