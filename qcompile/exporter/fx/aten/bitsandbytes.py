"""bitsandbytes' products of 4-bit weights, as its layers call them under `torch.compile`."""

from __future__ import annotations

from collections.abc import Sequence

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.registry import Call, static, translates
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.layers.tables import LEVELS, blockwise, looked_up, nibbles
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import U8

_NESTED_BLOCK, _CPU_COLUMNS = 256, 32


def _sums(call: Call, x: Node, levels: Node, codes: Node, scales: Node, size: int) -> Node:
    if codes.dtype != U8 or x.shape[-1] != codes.shape[1]:
        raise UnsupportedError("the weights must be stored as bytes, with a row for each output")
    weights = build.math(
        "mul", looked_up(levels, codes), blockwise(single(scales), size, codes.shape)
    )
    rows = single(x) if x.rank > 1 else build.along(single(x), 1, 2)
    return build.reshape(matmul_of(rows, build.permute(weights, (1, 0))), call.shape)


@translates("bitsandbytes::gemm_4bit.default")
def product(
    call: Call,
    x: Node,
    packed: Node,
    shape: Sequence[Dim],
    scales: Node,
    size: int,
    kind: str,
    bias: Node | None = None,
    inner: Node | None = None,
    inner_levels: Node | None = None,
    offset: Node | None = None,
) -> Node:
    if inner and inner_levels and offset:
        outer = blockwise(scales, _NESTED_BLOCK, inner.shape)
        scales = build.math("add", build.math("mul", looked_up(inner_levels, inner), outer), offset)
    sums = _sums(call, x, build.constant(LEVELS[kind]), nibbles(packed, tuple(shape)), scales, size)
    return build.cast(build.math("add", sums, single(bias)) if bias else sums, call.dtype)


@translates("bitsandbytes::gemv_4bit.default")
def rearranged_product(
    call: Call, x: Node, packed: Node, shape: Sequence[Dim], scales: Node, levels: Node, size: int
) -> Node:
    """A layer calls it on CPUs with bfloat16, once it has rearranged its weights for them."""
    if scales.rank != 2:
        raise UnsupportedError("only the layout for CPUs is supported")
    outputs, terms = (static(x, "a weight's size") for x in shape)
    runs = outputs // _CPU_COLUMNS, terms // 2
    halves = nibbles(packed, (*runs, _CPU_COLUMNS // 2, 2, 2), high_first=False)
    codes = build.reshape(build.permute(halves, (0, 4, 2, 1, 3)), (outputs, terms))
    sums = _sums(call, x, single(levels), codes, build.permute(scales, (1, 0)), size)
    return build.cast(sums, call.dtype)
