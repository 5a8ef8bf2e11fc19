"""Comparisons, extremes and spreads of native quantized tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten import elementwise, reductions
from qcompile.exporter.fx.native.value import Native
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.fx.tensors import TORCH_DTYPES
from qcompile.ir.graph import Node

translates("std.correction", plain=False, native="through float")(reductions.var)


@translates("eq ne lt le gt ge", plain=False, native=True)
def compare(call: Call, a: Any, b: Any) -> Node:
    return elementwise.compare(
        call, *(x.dequantized() if isinstance(x, Native) else x for x in (a, b))
    )


def _giving_codes(call: Call, x: Native) -> Call:
    """The call as torch's shape rules would see it on the codes."""
    if x.axis is not None:
        raise UnsupportedError("not supported on per-channel tensors")

    def like_codes(example: torch.Tensor) -> torch.Tensor:
        with example.fake_mode:  # type: ignore[attr-defined]
            return example.to(TORCH_DTYPES[x.codes.dtype])

    if isinstance(call.result, torch.Tensor):
        return replace(call, result=like_codes(call.result))
    return replace(call, result=[like_codes(call.result[0]), call.result[1]])


@translates("max.default min.default amax.default amin.default", plain=False, native=True)
def extreme(call: Call, x: Native, dim: reductions.Axes = None, *_: Any) -> Native:
    return x.with_codes(reductions.amax(_giving_codes(call, x), x.codes, dim))


@translates("max.dim min.dim", plain=False, native=True)
def extreme_and_position(call: Call, x: Native, dim: int, *_: Any) -> list[Native | Node]:
    best, position = reductions.argmax(_giving_codes(call, x), x.codes, dim)
    return [x.with_codes(best), position]
