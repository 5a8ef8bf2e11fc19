"""Selection by order."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten.indexing import like
from qcompile.exporter.fx.native.value import Native, Value, codes_of
from qcompile.exporter.fx.registry import Call, axis_of, translates
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.exporter.layers import selection
from qcompile.exporter.layers.indexing import along_axis
from qcompile.exporter.layers.precision import operand_as
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import is_float


@translates("topk.default", native=True, ignores="sorted")
def topk(
    call: Call, x: Value, count: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    """The results are sorted in any case."""
    call.eager_faults.append("eager's topk gives equal elements in no defined order")
    count = count if codes_of(x).rank else 1
    return _along(x, dim, partial(selection.top_k, count=count, largest=largest))


def _along(
    x: Value, dim: int, select: Callable[[Node, int], list[Node]], keepdim: bool = True
) -> list[Value]:
    """Applies a selection that gives values and positions."""
    if isinstance(x, Native) and x.axis is not None:
        raise UnsupportedError("not supported on per-channel tensors")
    codes = codes_of(x)
    axis = axis_of(dim, codes.rank)
    found = select(codes if codes.rank else build.flatten(codes), axis)
    if not keepdim or not codes.rank:
        found = [
            build.reshape(each, codes.shape[:axis] + codes.shape[axis + 1 :]) for each in found
        ]
    values, positions = found
    return [like(x, values), positions]


@translates("sort.default", native=True)
def sort(call: Call, x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return _along(x, dim, partial(selection.ordered, descending=descending))


@translates("sort.stable", native=True, ignores="stable")
def stable_sort(
    call: Call, x: Value, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> list[Value]:
    return sort(call, x, dim, descending)


@translates("kthvalue.default")
def kth_least(call: Call, x: Node, k: Dim, dim: int = -1, keepdim: bool = False) -> list[Value]:
    def select(rows: Node, axis: int) -> list[Node]:
        found = selection.top_k(rows, axis, k, largest=False)
        return [build.take_slice(each, axis, k - 1, 1) for each in found]

    call.eager_faults.append("eager's kthvalue gives any of several equal elements")
    return _along(x, dim, select, keepdim)


def _require_elements(call: Call, x: Node, dim: int) -> None:
    if x.rank:
        length = x.shape[axis_of(dim, x.rank)]
        call.sizes.require(length - 1, f"{length} >= 1")


@translates("median.dim nanmedian.dim")
def median_along(call: Call, x: Node, dim: int, keepdim: bool = False) -> list[Value]:
    _require_elements(call, x, dim)
    return _along(x, dim, partial(selection.median, skips_nan=call.name == "nanmedian"), keepdim)


@translates("median.default nanmedian.default")
def median(call: Call, x: Node) -> Value:
    if x.type.size == 0 and is_float(x.dtype):
        return build.scalar(math.nan, x.dtype)
    return median_along(call, build.flatten(x), 0)[0]


@translates("mode.default")
def mode(call: Call, x: Node, dim: int = -1, keepdim: bool = False) -> list[Value]:
    _require_elements(call, x, dim)
    call.eager_faults.append("eager's mode gives any position of the commonest value")
    return _along(x, dim, selection.mode, keepdim)


@translates("searchsorted.Tensor searchsorted.Scalar", ignores="out_int32")
def search(
    call: Call,
    rows: Node,
    values: Node | build.Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Node | None = None,
) -> Node:
    dtype = dtype_of(torch.result_type(*call.examples[:2]))  # as for arithmetic
    if sorter is not None:
        rows = along_axis(rows, rows.rank - 1, sorter, wrap=False)
    places = selection.bisected(
        operand_as(rows, dtype), operand_as(values, dtype), right=right or side == "right"
    )
    return build.cast(places, call.dtype)


@translates("bucketize.Tensor bucketize.Scalar", ignores="out_int32")
def bucketize(
    call: Call, values: Node | build.Number, edges: Node, *, right: bool = False, **_: Any
) -> Node:
    return search(call, edges, values, right=right)
