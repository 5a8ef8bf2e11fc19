"""Where the terms of each sum lie. A convolution is a product whose rows are windows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, split_index, strides_of
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Shape, product, total
from qcompile.ir.types import DType, TensorType
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import RoutedOp

Axis = tuple[Dim, Dim]  # an extent, and a stride in elements of the data


@dataclass(frozen=True)
class Geometry:
    """Each sum runs over `taps`, and over `run` contiguous elements at each."""

    data: DType
    depth: int  # the terms of one step; `run` is a multiple of it
    batch: Axis
    rows: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    run: Dim
    columns: Dim
    interleaved: bool  # whether the batches lie side by side in each row of the result

    @property
    def row_count(self) -> Dim:
        return product([extent for extent, _ in self.rows])

    @property
    def words(self) -> Dim:
        """The number of steps in one sum."""
        return product([extent for extent, _ in self.taps]) * ceil_divide(self.run, self.depth)

    def row_start(self, batch: Dim, row: Dim) -> Dim:
        """In bytes of the data."""
        extents, strides = zip(*self.rows, strict=True)
        offsets = (
            at * stride for at, stride in zip(split_index(row, extents), strides, strict=True)
        )
        return (batch * self.batch[1] + total(offsets)) * self.data.itemsize


@dataclass(frozen=True)
class Product(RoutedOp):
    """Operands: data, packed weights, and any tables that the route's kernel needs."""

    label: str
    result: TensorType
    geometry: Geometry
    variant: Any = None  # whatever else the route's `emit` needs to know

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *operands: TensorType) -> TensorType:
        return self.result


class Operands(NamedTuple):
    data: Node
    weights: Node  # [batch, terms, columns]
    geometry: Geometry


def padded(x: Node, axis: int, length: Dim) -> Node:
    return build.pad_with(x, axis, 0, length - x.shape[axis], build.scalar(0, x.dtype))


def laid_out(problem: Problem, dtype: DType, depth: int, *, aligned: bool = False) -> Operands:
    """The operands, padded to whole steps. With `aligned`, every pixel starts on a whole step."""
    node, data, weights = problem.node, problem.data_as(dtype), problem.weights
    if isinstance(node.op, ops.Convolution):
        return _windows(node.op, node.shape, data, weights, depth, aligned)
    count, terms = product(node.shape[:-2]), ceil_divide(data.shape[-1], depth) * depth
    rows, columns = node.shape[-2:]
    return Operands(
        padded(data, data.rank - 1, terms),
        build.reshape(padded(weights, weights.rank - 2, terms), (count, terms, columns)),
        Geometry(dtype, depth, (count, rows * terms), ((rows, terms),), (), terms, columns, False),
    )


def _windows(
    op: ops.Convolution, shape: Shape, data: Node, weights: Node, depth: int, aligned: bool
) -> Operands:
    height, width, channels, outputs = (int(dim) for dim in weights.shape if isinstance(dim, int))
    is_dense = op.groups == 1 and op.dilations[1] == 1  # then a kernel row is one run
    whole = -(-channels // depth) * depth
    wider = next(n for n in range(width, width + depth) if n * channels % depth == 0)
    if is_dense and not aligned and wider * channels < width * whole:
        data, weights = (
            padded(data, 2, data.shape[2] + wider - width),
            padded(weights, 1, wider),
        )
        width = wider
    elif whole != channels:
        grouped = build.reshape(data, (*data.shape[:3], op.groups, channels))
        data = build.reshape(padded(grouped, 4, whole), (*data.shape[:3], op.groups * whole))
        weights, channels = padded(weights, 2, whole), whole
    image, row, pixel, _ = strides_of(data.shape)
    rows = tuple(zip(shape[:3], (image, row * op.strides[0], pixel * op.strides[1]), strict=True))
    if (height, width, op.strides) == (1, 1, (1, 1)):
        rows = ((product(shape[:3]), pixel),)
    taps = (
        (height, row * op.dilations[0]),
        (1 if is_dense else width, pixel * op.dilations[1]),
    )
    columns, run = outputs // op.groups, channels * (width if is_dense else 1)
    weights = build.permute(
        build.reshape(weights, (height * width * channels, op.groups, columns)), (1, 0, 2)
    )
    batch = op.groups, channels
    return Operands(
        data, weights, Geometry(data.dtype, depth, batch, rows, taps, run, columns, True)
    )
