"""The ops of language models: parameters for each token or group, and packed weights."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from qcompile import torch_private
from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.registry import Call, static, translates
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.layers.precision import single, working_dtype
from qcompile.exporter.layers.tables import blockwise, nibbles
from qcompile.ir import build, ops
from qcompile.ir.formats import Floats, Integers, Part, WeightFormat
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I32, Array, DType, is_float
from qcompile.torch_private import without_dispatch_modes


def _promoted(*examples: torch.Tensor | None) -> DType:
    dtypes = [x.dtype for x in examples if x is not None]
    return dtype_of(dtypes[0] if len(dtypes) == 1 else torch.promote_types(*dtypes))


def _dequantized(call: Call, codes: Node, scales: Node, zeros: Node | None) -> Node:
    """As `(codes - zeros) * scales` promotes and rounds."""
    difference = I32 if zeros is None else _promoted(call.examples[0], call.examples[2])
    dtype = scales.dtype
    if not is_float(dtype) or (
        is_float(difference) and difference != dtype and dtype.itemsize <= difference.itemsize
    ):
        raise UnsupportedError("the scales must be floats, at least as wide as the zero points")
    operands = codes, build.cast(scales, working_dtype(dtype)), zeros or build.scalar(0, I32)
    op = ops.Dequantize(dtype, working_dtype(difference))
    return build.cast(build.elementwise(op, *operands), call.dtype)


@translates(
    "quantized_decomposed::dequantize_per_token", ignores="quant_min quant_max dtype output_dtype"
)
def dequantize_per_token(call: Call, x: Node, scales: Node, zeros: Node, *_: Any) -> Node:
    return _dequantized(call, x, scales, zeros)


@translates(
    "quantized_decomposed::dequantize_per_channel_group",
    ignores="quant_min quant_max dtype output_dtype",
)
def dequantize_per_group(
    call: Call,
    x: Node,
    scales: Node,
    zeros: Node | None,
    low: int,
    high: int,
    dtype: Any,
    size: int = 128,
    *_: Any,
) -> Node:
    size = min(size, static(x.shape[-1], "the length of a row"))
    return _dequantized(
        call, x, blockwise(scales, size, x.shape), zeros and blockwise(zeros, size, x.shape)
    )


@translates("_weight_int8pack_mm.default")
def int8_product(call: Call, x: Node, codes: Node, scales: Node) -> Node:
    factors, zero = build.along(single(scales), 1, 2), build.scalar(0, I8)
    weights = ops.Dequantize(F32, F32)(build.permute(codes, (1, 0)), factors, zero)
    return build.cast(ops.MatMul()(single(x), weights), call.dtype)


@translates("_weight_int4pack_mm_for_cpu.default")
def int4_product(call: Call, x: Node, packed: Node, size: int, parameters: Node) -> Node:
    columns, terms = static(packed.shape[0], "a weight's size"), static(x.shape[1], "a row's size")
    starts, steps = (build.constant(row[:, None]) for row in _int4_layout(columns, terms))
    places = build.math("add", build.math("mul", build.iota(terms, 1, 2), steps), starts)
    flat = nibbles(packed, (terms * columns,), high_first=False)
    by_columns = build.permute(parameters, (2, 1, 0))
    scales, offsets = (
        build.reshape(build.take_slice(by_columns, 0, at, 1), by_columns.shape[1:]) for at in (0, 1)
    )
    part = Part(Floats(parameters.dtype), size)
    form = WeightFormat(Integers(4), 8, (part,), (part,))
    weights = ops.DecodeWeights(form)(ops.Gather(0)(flat, places), scales, offsets)
    return build.cast(ops.MatMul()(single(x), build.permute(weights, (1, 0))), call.dtype)


def _int4_layout(columns: int, terms: int) -> tuple[Array, Array]:
    """For each column, which nibble has its first term, and how far apart its terms are.

    PyTorch packs blocks of columns in a way that depends on the processor, so it is asked: it packs
    two terms of each column, which spell their own number one digit at a time.
    """
    numbers, held = np.arange(2 * columns, dtype=I32).reshape(columns, 2), 0
    pack = torch_private.pack_int4_for_cpu
    with without_dispatch_modes():
        for shift in range(0, (2 * columns).bit_length(), 4):
            packed = pack(torch.from_numpy(numbers >> shift & 15), 1).numpy().ravel()
            held += np.stack([packed & 15, packed >> 4], 1).ravel().astype(int) << shift
    first, second = np.argsort(held).reshape(columns, 2).T
    before = np.arange(columns) // (second - first)[0] * (second - first)[0]
    return first + before * (terms - 2), second - first
