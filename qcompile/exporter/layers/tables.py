"""Weights whose codes pick from a table of levels."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Shape, product
from qcompile.ir.types import F32, I64

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# The normal quantiles of QLoRA (Dettmers and others, 2023).
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
LEVELS = {"fp4": np.concatenate([_FP4, -_FP4]).astype(F32), "nf4": np.array(_NF4, F32)}


def looked_up(levels: Node, codes: Node) -> Node:
    """The table has an entry for every code that there can be."""
    return ops.Gather(0)(levels, build.cast(codes, I64))


def nibbles(packed: Node, shape: Shape, *, high_first: bool = True) -> Node:
    column = build.reshape(packed, (packed.type.size, 1))
    pair = [build.math("shift_right", column, 4), build.math("and", column, 15)]
    return _leading(build.concat(pair if high_first else pair[::-1], 1), shape)


def blockwise(scales: Node, size: int, shape: Shape) -> Node:
    """Each scale serves a run of this many elements, in the order of memory."""
    return _leading(ops.Repeat(0, size)(build.flatten(scales)), shape)


def _leading(x: Node, shape: Shape) -> Node:
    return build.reshape(build.take_slice(build.flatten(x), 0, 0, product(shape)), shape)
