"""The dtype in which arithmetic is done."""

from __future__ import annotations

from qcompile.errors import UnsupportedError
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, BOOL, F16, F32, F64, U8, DType, is_float


def working_dtype(dtype: DType) -> DType:
    return {F16: F32, BF16: F32, BOOL: U8}.get(dtype, dtype)


def operand_as(value: Node | build.Number, dtype: DType) -> Node:
    """Converted to `dtype`, then widened to the dtype that arithmetic on that is done in."""
    node = build.cast(value, dtype) if isinstance(value, Node) else build.scalar(value, dtype)
    return build.cast(node, working_dtype(dtype))


def widened(x: Node) -> Node:
    return operand_as(x, x.dtype)


def single(x: Node) -> Node:
    if not is_float(x.dtype) or x.dtype == F64:
        raise UnsupportedError(f"products of {x.dtype.name} tensors are not supported")
    return build.cast(x, F32)
