"""Lays the constants that kernels read out in one block, each value once.

The block starts with a table of its large constants, through which the code finds them. So
`runtime/weights.py` can point an entry at an equal constant of another program.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from qcompile.host.memory import return_freed_memory
from qcompile.ir import ops
from qcompile.ir.graph import Node, Op
from qcompile.ir.types import I64, U8, Array
from qcompile.lowering.planning.arena import aligned
from qcompile.runtime.memory import aligned_bytes

_SAMPLED_BYTES = 256
_LARGE_BYTES, _MOVED_BYTES, _RETURNED_BYTES = 1 << 14, 1 << 17, 1 << 24


@dataclass(frozen=True)
class Weights:
    offsets: dict[Node, int]
    slots: dict[Node, int]  # for a large constant, the word of the table that has its offset
    block: Array


def plan_weights(constants: Iterable[Node], sources: Container[Op]) -> Weights:
    """A large constant that is none of the `sources` moves into the block, so it is held once."""
    values: list[Array] = []
    movable: dict[int, ops.Constant] = {}
    numbers: dict[Node, int] = {}
    by_sample: dict[object, list[int]] = {}
    for node in dict.fromkeys(constants):
        assert isinstance(node.op, ops.Constant)
        data = np.ascontiguousarray(node.op.value).reshape(-1).view(U8)
        sample = data[:: data.size // _SAMPLED_BYTES + 1].tobytes()
        alike = by_sample.setdefault((node.type, sample), [])
        numbers[node] = next((at for at in alike if np.array_equal(data, values[at])), len(values))
        if numbers[node] == len(values):
            alike.append(len(values))
            values.append(data)
            if data.size >= _MOVED_BYTES and node.op not in sources:
                movable[numbers[node]] = node.op
    large = [at for at, data in enumerate(values) if data.size >= _LARGE_BYTES]
    small = [at for at, data in enumerate(values) if data.size < _LARGE_BYTES]
    offsets, size = {}, aligned((1 + 2 * len(large)) * I64.itemsize) if values else 0
    for at in (*small, *large):
        offsets[at], size = size, aligned(size + values[at].size)
    block = aligned_bytes(size)
    block[: min(offsets.values(), default=0)] = 0
    freed = 0
    for at, offset in offsets.items():
        end = offset + values[at].size
        block[offset:end], block[end : aligned(end)] = values[at], 0
        if at in movable:
            values[at] = block[offset:end]
            movable[at].move_to(values[at])
            if (freed := freed + end - offset) >= _RETURNED_BYTES:
                return_freed_memory()
                freed = 0
    if values:
        table = [len(large), *(word for at in large for word in (offsets[at], values[at].size))]
        block.view(I64)[: len(table)] = table
    slots = {at: 1 + 2 * entry for entry, at in enumerate(large)}
    return Weights(
        {node: offsets[at] for node, at in numbers.items()},
        {node: slots[at] for node, at in numbers.items() if at in slots},
        block,
    )
