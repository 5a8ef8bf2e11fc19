"""Lays the constants that kernels read out in one block, each value once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.types import U8, Array
from qcompile.lowering.planning.arena import aligned
from qcompile.runtime.memory import aligned_bytes

_SAMPLED_BYTES = 256


@dataclass(frozen=True)
class Weights:
    offsets: dict[Node, int]
    block: Array


def plan_weights(constants: Iterable[Node]) -> Weights:
    offsets: dict[Node, int] = {}
    placed: dict[object, list[tuple[Array, int]]] = {}
    size = 0
    for node in dict.fromkeys(constants):
        assert isinstance(node.op, ops.Constant)
        data = np.ascontiguousarray(node.op.value).reshape(-1).view(U8)
        sample = data[:: data.size // _SAMPLED_BYTES + 1].tobytes()
        alike = placed.setdefault((node.type, sample), [])
        offset = next((at for other, at in alike if np.array_equal(data, other)), None)
        if offset is None:
            offset, size = size, aligned(size + data.size)
            alike.append((data, offset))
        offsets[node] = offset
    block = aligned_bytes(size)
    block[:] = 0
    for data, offset in (each for alike in placed.values() for each in alike):
        block[offset : offset + data.size] = data
    return Weights(offsets, block)
