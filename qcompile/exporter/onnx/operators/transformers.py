"""The fused layers that ONNX Runtime's transformer optimizer writes, and their quantized forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers import statistics
from qcompile.exporter.layers.precision import single, widened
from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.onnx.operators.products import transposed, with_bias
from qcompile.exporter.onnx.operators.quantized_operators import real_of
from qcompile.exporter.onnx.registry import MICROSOFT, Call, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I32


@translates("SkipLayerNormalization", MICROSOFT)
def skip_layer_norm(
    call: Call,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    sums = with_bias(build.math("add", single(x), single(skip)), bias)
    normal, *saved = statistics.standardised(sums, [sums.rank - 1], epsilon)
    return [
        build.cast(statistics.affine(normal, scale, shift), x.dtype),
        *saved,
        build.cast(sums, x.dtype),
    ]


@translates("EmbedLayerNormalization", MICROSOFT, ignores="mask_index_type")
def embed(
    call: Call,
    tokens: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    def rows(table: Node, index: Node) -> Node:
        return widened(build.gather(table, 0, [build.checked(index, table.shape[0], wrap=False)]))

    places = positions or build.iota(tokens.shape[1], 1, 2)
    sums = build.math("add", rows(word_table, tokens), rows(position_table, places))
    if segments is not None and segment_table is not None:
        sums = build.math("add", sums, rows(segment_table, segments))
    result = statistics.affine(statistics.standardised(sums, [2], epsilon)[0], scale, shift)
    seen = (
        build.full(tokens.shape, 0, I32)
        if mask is None
        else build.cast(build.math("eq", mask, 1), I32)
    )
    lengths = build.flatten(build.reduce("add", seen, [1]))
    return [build.cast(result, scale.dtype), lengths, build.cast(sums, scale.dtype)]


@translates("QEmbedLayerNormalization", MICROSOFT)
def quantized_embed(
    call: Call, tokens: Node, segments: Node | None, *rest: Any, **attributes: Any
) -> list[Node]:
    tables, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]
    reals: list[Any] = [
        table and real_of(table, *p) for table, *p in zip(tables, scales, zeros, strict=True)
    ]
    reals.append(mask)
    return embed(call, tokens, segments, *reals, **attributes)


@translates("Attention", MICROSOFT)
def attention(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *others: Node | None,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
) -> Node:
    batch, length, _ = x.shape
    if others or (mask is not None and mask.shape not in ((batch,), (batch, length))):
        raise UnsupportedError(
            "only a mask of lengths or of keys is supported, and no cache or attention bias"
        )
    projected = with_bias(matmul_of(single(x), single(weight)), bias)
    widths = qkv_hidden_sizes or [static(weight.shape[1], "the hidden size") // 3] * 3

    def heads(at: int) -> Node:
        part = build.take_slice(projected, 2, sum(widths[:at]), widths[at])
        return build.permute(
            build.reshape(part, (batch, length, num_heads, widths[at] // num_heads)), (0, 2, 1, 3)
        )

    scores = build.math(
        "mul", matmul_of(heads(0), transposed(heads(1))), scale or (widths[0] // num_heads) ** -0.5
    )
    keys = build.iota(length, 3, 4)
    if mask is not None:
        if mask.rank == 1:
            seen = build.math("lt", build.cast(keys, mask.dtype), build.along(mask, 0, 4))
        else:
            seen = build.math("lt", 0, build.reshape(mask, (batch, 1, 1, length)))
        penalty = build.where(seen, build.scalar(0, F32), build.scalar(mask_filter_value, F32))
        scores = build.math("add", scores, penalty)
    if unidirectional:
        scores = build.where(
            build.math("le", keys, build.iota(length, 2, 4)), scores, build.scalar(-3e38, F32)
        )
    mixed = matmul_of(statistics.softmax_of(scores, 3, safe=False)[0], heads(2))
    return build.cast(
        build.reshape(build.permute(mixed, (0, 2, 1, 3)), (batch, length, widths[2])), x.dtype
    )


@translates("QAttention", MICROSOFT)
def quantized_attention(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node,
    x_scale: Node,
    w_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *past: Node,
    **attributes: Any,
) -> Node:
    reals = real_of(x, x_scale, x_zero), real_of(weight, w_scale, w_zero)
    return build.cast(attention(call, *reals, bias, mask, *past, **attributes), bias.dtype)
