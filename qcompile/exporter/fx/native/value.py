"""A native quantized tensor (quint8, qint8, qint32) in the graph: codes beside their parameters."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.indexing import moves_between
from qcompile.ir import build, ops, parameters
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import F32, F64, I32, I64, DType, is_float, limits
from qcompile.signature import Scheme
from qcompile.torch_private import without_dispatch_modes


@dataclass(frozen=True)
class Native:
    """Scales are float64 and zero points int64, as torch keeps them, or else both float32."""

    codes: Node
    scale: Node
    zero: Node
    axis: int | None = None  # None for per-tensor parameters

    @property
    def scheme(self) -> Scheme:
        if self.axis is None:
            return "per_tensor"
        return "per_channel_float" if is_float(self.zero.dtype) else "per_channel"

    def with_codes(self, codes: Node) -> Native:
        return replace(self, codes=codes)

    def dequantized(self) -> Node:
        if self.scheme == "per_tensor":
            return ops.Dequantize(F32, I64)(self.codes, build.cast(self.scale, F32), self.zero)
        exact = self.scheme == "per_channel" and self.codes.dtype != I32
        return ops.Dequantize(F32, I64 if exact else F32)(self.codes, self.scale, self.zero)

    def encode(self, real: Node, *, fused: bool = True) -> Node:
        """The codes of real values under these parameters.

        Torch's bulk 8-bit kernels fuse the multiply and the add; those for single values do not.
        """
        dtype = self.codes.dtype
        fused = fused and self.axis is None and dtype != I32
        rounding = ops.Rounding.FUSED if fused else ops.Rounding.ADD_FIRST
        if self.scheme != "per_channel_float" and not _adds_zero_point_first(bulk=fused):
            rounding = ops.Rounding.MULTIPLY
        op = ops.Quantize(dtype, *limits(dtype), rounding, nan_is_high=fused)
        return build.elementwise(op, build.cast(real, F32), build.cast(self.scale, F32), self.zero)

    def recode(self, other: Native) -> Node:
        """The other tensor's values as codes under these parameters."""
        if other.codes.dtype != self.codes.dtype:
            return self.encode(other.dequantized())
        if other.scale is self.scale and other.zero is self.zero:
            return other.codes
        rescaled = self.encode(other.dequantized())
        if self.codes.dtype != I32:
            return rescaled
        # 32-bit codes do not survive float32, so equal parameters must leave them alone.
        scales = (build.cast(x.scale, F64) for x in (self, other))
        same = build.math("and", build.math("eq", *scales), build.math("eq", self.zero, other.zero))
        return build.where(same, other.codes, rescaled)

    def moved(self, move: Callable[[Node], Node]) -> Native:
        """Applies moves to the codes, and carries the parameters through each of them."""
        result = self
        for step in reversed(list(moves_between(self.codes, move(self.codes)))):
            scale, zero = (parameters.after(step, p) for p in (result.scale, result.zero))
            axis = None if result.axis is None else _axis_after(step, result.axis, scale)
            result = Native(step, scale, zero, axis)
        return result

    def vectors(self) -> tuple[Node, Node]:
        """The parameters as torch stores them: scalars, or one entry for each channel."""
        if self.axis is None:
            return build.reshape(self.scale, ()), build.reshape(self.zero, ())
        if set(parameters.varying_axes(self.scale)) - {self.axis}:
            raise UnsupportedError(
                "the parameters of this per-channel tensor now vary along several axes, which a "
                "native tensor cannot express; dequantize it, or requantize it, first"
            )
        channels = (self.codes.shape[self.axis],)
        return (
            build.broadcast(build.flatten(self.scale), channels),
            build.broadcast(build.flatten(self.zero), channels),
        )


Value = Node | Native


@cache
def _adds_zero_point_first(*, bulk: bool) -> bool:
    """Asks the installed torch: 2.13.0 rounds after adding the zero point, and 2.14.1 before."""
    with without_dispatch_modes(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tie, one = (
            torch.tensor([0.5], dtype=torch.float32, device="cpu"),
            torch.tensor([1], device="cpu"),
        )
        if bulk:
            codes = torch.quantize_per_tensor(tie, 1.0, 1, torch.quint8)
        else:
            codes = torch.quantize_per_channel(tie, one.double(), one, 0, torch.quint8)
        return bool(codes.int_repr() == 2)


def native_from(codes: Node, scale: Node, zero: Node, axis: int | None) -> Native:
    """From parameters as torch's constructors take them."""
    floats: tuple[DType, DType] = (
        (F32, F32) if axis is not None and is_float(zero.dtype) else (F64, I64)
    )
    scale, zero = build.cast(scale, floats[0]), build.cast(zero, floats[1])
    if axis is None:
        return Native(codes, build.reshape(scale, ()), build.reshape(zero, ()))
    axis %= codes.rank
    scale, zero = (
        build.fitted(build.along(p, axis, codes.rank), codes.shape) for p in (scale, zero)
    )
    return Native(codes, scale, zero, axis)


def codes_of(value: Value) -> Node:
    return value.codes if isinstance(value, Native) else value


def moved(value: Value, move: Callable[[Node], Node]) -> Value:
    return value.moved(move) if isinstance(value, Native) else move(value)


def _axis_after(move: Node, axis: int, scale: Node) -> int | None:
    """The scale's shape shows the channel axis, unless there is only one channel."""
    op, data = move.op, move.inputs[0]
    if varying := parameters.varying_axes(scale):
        return varying[0]
    if not move.rank:
        return None
    if isinstance(op, ops.Permute):
        return op.order.index(axis)
    if isinstance(op, ops.Gather) and axis >= op.axis:
        return max(axis + move.rank - data.rank, min(op.axis, move.rank - 1))
    if isinstance(op, ops.Reshape):
        outer = product(data.shape[:axis])
        places = [at for at in range(move.rank) if product(move.shape[:at]) == outer]
        return min(places, key=lambda at: (move.shape[at] != 1, abs(at - axis)), default=0)
    return axis
