"""ONNX Runtime's weights and tables of a few bits, quantized in blocks."""

from __future__ import annotations

from typing import Literal

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.tables import LEVELS, blockwise, looked_up, nibbles
from qcompile.exporter.onnx import values
from qcompile.exporter.onnx.operators.products import matrix_product, transposed, with_bias
from qcompile.exporter.onnx.operators.quantization import dequantized, spread
from qcompile.exporter.onnx.registry import MICROSOFT, Call, Flag, axis_of, translates
from qcompile.exporter.onnx.values import Value, node_of
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.evaluate import precomputed
from qcompile.ir.formats import Floats, Integers, Part, Table, WeightFormat
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import F32, I64, U8, expect, is_float

EIGHT_BIT_LEVEL = 4  # the `accuracy_level` that asks for 8-bit activations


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


@translates("MatMulNBits", MICROSOFT)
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
    weight_prepacked: Literal[0] = 0,
) -> Node:
    expect(min(K, N, block_size) > 0, "K, N and the block size must be positive")
    if packed.type.size == 0:  # stands for a projection that is left out
        return build.cast(with_bias(build.full((*a.shape[:-1], N), 0, F32), bias), a.dtype)
    codes, blocks = _unpacked(_rows(packed, N), bits, K), ceil_divide(K, block_size)
    if zeros is None:
        zeros = build.scalar(1 << bits - 1, U8)
    else:
        zeros = _rows(zeros, N)
        stored = blocks if is_float(zeros.dtype) else ceil_divide(blocks * bits, 8)
        zeros = build.reshape(zeros, (N, stored))
        zeros = zeros if is_float(zeros.dtype) else _unpacked(zeros, bits, blocks)
    data, parameters = single(a), (_rows(scales, N), zeros)
    groups = groups and precomputed(build.take_slice(groups, 0, 0, K))  # it may fill whole blocks
    if groups is not None and (order := _order_of_groups(groups, block_size)):
        data, codes = (ops.Gather(x.rank - 1)(x, order) for x in (data, codes))
        groups = None
    elif groups is None and accuracy_level == EIGHT_BIT_LEVEL and not is_float(zeros.dtype):
        rows = build.reshape(data, (product(data.shape[:-1]), K))
        data = build.reshape(ops.RoundInBlocks(block_size)(rows), data.shape)
    if groups is None:
        weights = _decoded(codes, bits, block_size, *parameters)
    else:
        chosen = build.checked(groups, blocks, wrap=False)
        scale, zero = (ops.Gather(1)(p, chosen) if p.rank else p for p in parameters)
        weights = dequantized(codes, scale, zero)
    return build.cast(with_bias(matrix_product(data, transposed(weights)), bias), a.dtype)


def _decoded(codes: Node, bits: int, size: int, scales: Node, zeros: Node) -> Node:
    """A scalar zero point is the middle code."""
    zero = Part(Floats(zeros.dtype) if is_float(zeros.dtype) else Integers(bits), size)
    scale = Part(Floats(scales.dtype), size)
    form = WeightFormat(Integers(bits), zero if zeros.rank else 1 << bits - 1, (scale,))
    return ops.DecodeWeights(form)(codes, *[zeros][: zeros.rank], scales)


def _order_of_groups(groups: Node, size: int) -> Node | None:
    """An order of the terms in which the groups are plain runs, if there is one."""
    if (known := build.value_of(groups)) is None:
        return None
    order = np.argsort(known, kind="stable")
    is_even = np.array_equal(known[order], np.arange(len(known)) // size)
    return build.constant(order) if is_even else None


@translates("MatMulBnb4", MICROSOFT, ignores="training_mode")
def table_matmul(
    call: Call,
    a: Node,
    packed: Node,
    scales: Node,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Flag,
    training_mode: int = 0,
    transB: Literal[1] = 1,  # ONNX Runtime's kernel and its schema disagree on the other
) -> Node:
    codes, levels = nibbles(packed, (N, K)), LEVELS["nf4" if quant_type else "fp4"]
    if K % block_size:  # then blocks run on from one row into the next
        real = looked_up(build.constant(levels), codes)
        weights = build.math("mul", real, blockwise(single(scales), block_size, (N, K)))
    else:
        scale = Part(Floats(scales.dtype), block_size)
        form = WeightFormat(Table(tuple(levels.tolist())), scales=(scale,))
        scales = build.take_slice(build.flatten(scales), 0, 0, N * K // block_size)
        weights = ops.DecodeWeights(form)(codes, build.reshape(scales, (N, K // block_size)))
    return build.cast(matrix_product(single(a), transposed(weights)), a.dtype)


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
    size, indices = real.shape[axis], build.cast(indices, I64)
    inside = build.math("min", build.math("max", indices, -size), size - 1)
    rows = ops.Gather(axis)(real, build.checked(inside, size, wrap=True))
    # Unlike `Gather`, it gives zeros for an index that is out of range.
    is_inside = build.math("eq", inside, indices)
    is_inside = build.reshape(is_inside, (*indices.shape, *(1,) * (real.rank - axis - 1)))
    return build.where(is_inside, rows, build.scalar(0, rows.dtype))
