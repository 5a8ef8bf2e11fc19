"""ONNX Runtime's weights and tables of a few bits, quantized in blocks."""

from __future__ import annotations

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.precision import single
from qcompile.exporter.onnx import values
from qcompile.exporter.onnx.operators.products import matrix_product, transposed, with_bias
from qcompile.exporter.onnx.operators.quantization import dequantized, spread
from qcompile.exporter.onnx.registry import MICROSOFT, Call, axis_of, translates
from qcompile.exporter.onnx.values import Value, node_of
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import U8, is_float


def _unpacked(packed: Node, bits: int, count: Dim) -> Node:
    """The first `count` codes along the last axis. Each byte has its first in the low bits."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not supported")
    shifts, mask = np.arange(0, 8, bits, dtype=U8), (1 << bits) - 1
    if (known := build.value_of(packed)) is not None:
        codes = build.constant(known[..., None] >> shifts & mask)
    else:
        spaced = build.reshape(packed, (*packed.shape, 1))
        codes = build.math("and", build.math("shift_right", spaced, build.constant(shifts)), mask)
    codes = build.reshape(codes, (*packed.shape[:-1], packed.shape[-1] * len(shifts)))
    return build.take_slice(codes, packed.rank - 1, 0, count)


def _rows(x: Node, count: int) -> Node:
    shape = (count, ceil_divide(x.type.size, count))
    known = build.value_of(x)
    return build.reshape(x, shape) if known is None else build.constant(known.reshape(count, -1))


@translates("MatMulNBits", MICROSOFT, ignores="accuracy_level")
def matmul(
    call: Call,
    a: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:
    """`accuracy_level` permits quantizing `a`, which is never done."""
    if groups is not None or weight_prepacked:
        raise UnsupportedError("reordered groups and prepacked weights are not supported")
    codes, blocks = _unpacked(_rows(packed, N), bits, K), ceil_divide(K, block_size)
    if zeros is None:
        zeros = build.scalar(1 << bits - 1, U8)
    else:
        zeros = _rows(zeros, N)
        zeros = single(zeros) if is_float(zeros.dtype) else _unpacked(zeros, bits, blocks)
    scale, zero = (spread(p, codes, 1, block_size) for p in (_rows(scales, N), zeros))
    weights = transposed(dequantized(codes, scale, zero))
    return build.cast(with_bias(matrix_product(single(a), weights), bias), a.dtype)


@translates("GatherBlockQuantized", MICROSOFT, narrow=True)
def gather(
    call: Call,
    table: Value,
    indices: Node,
    scales: Node,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    if table.dtype == U8:
        packed = node_of(table)
        table = _unpacked(packed, bits, packed.shape[-1] * (8 // bits))
        zeros = (
            _unpacked(node_of(zeros), bits, scales.shape[-1])
            if zeros
            else build.scalar(1 << bits - 1, U8)
        )
    codes = node_of(table)

    def fitted(parameter: Node) -> Node:
        return spread(parameter, codes, quantize_axis, block_size) if block_size else parameter

    real = dequantized(table, fitted(scales), zeros and values.moved(zeros, fitted), scales.dtype)
    axis = axis_of(gather_axis, real.rank)
    return ops.Gather(axis)(real, build.checked(indices, real.shape[axis], wrap=True))
