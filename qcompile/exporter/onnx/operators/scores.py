"""The steps that the attention ops share. Tensors are [batch, head, row, term]."""

from __future__ import annotations

import math

from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.onnx.dimensions import imply_equal
from qcompile.exporter.onnx.operators.products import transposed
from qcompile.exporter.onnx.registry import Call
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import F32, expect


def after_past(call: Call, past: Node | None, new: Node) -> Node:
    if past is None:
        return new
    expect(past.rank == 4, f"a past cannot have the type {past.type}")
    for axis in 1, 3:
        imply_equal(call.sizes, [past.shape[axis], new.shape[axis]])
    return build.concat([past, new], 2)


def _for_each(x: Node, heads: Dim) -> Node:
    """Neighbouring heads share one of these."""
    times = 1 if x.shape[1] == heads else floor_divide(heads, x.shape[1])
    shared = x if times == 1 else ops.Repeat(1, times)(x)
    return build.reshape(shared, (x.shape[0], heads, *x.shape[2:]))


def scores_of(queries: Node, keys: Node, scale: float | None) -> Node:
    products = matmul_of(queries, transposed(_for_each(keys, queries.shape[1])))
    depth = queries.shape[3]
    if scale is not None:
        return build.math("mul", products, scale)
    if isinstance(depth, int):
        return build.math("mul", products, depth**-0.5)
    return build.math("div", products, build.math("sqrt", build.scalar(depth, F32)))


def capped(scores: Node, cap: float) -> Node:
    if not cap > 0:
        return scores
    return build.math("mul", build.math("tanh", build.math("div", scores, cap)), cap)


def hidden(scores: Node, seen: Node) -> Node:
    return build.where(seen, scores, build.scalar(-math.inf, F32))


def mixed(shares: Node, values: Node) -> Node:
    return matmul_of(shares, _for_each(values, shares.shape[1]))
