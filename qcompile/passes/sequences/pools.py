"""The inputs of a shared step that last from call to call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Symbol
from qcompile.ir.types import DType, TensorType


class Pools:
    """They have the same number of blocks, along their first axis."""

    def __init__(self, blocks: Symbol) -> None:
        self.blocks = blocks
        self.inputs: dict[str, Node] = {}  # which get their positions when the step is whole
        self.written: list[Node] = []  # in the same order
        self._counts = Counter[str]()

    def new_name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}_{self._counts[kind] - 1}"

    def new(self, name: str, dtype: DType, block: Sequence[Dim]) -> Node:
        self.inputs[name] = unplaced(dtype, self.blocks.value, *block)
        return self.inputs[name]

    def write(self, pool: Node, values: Node, places: Sequence[Node]) -> Node:
        self.written.append(ops.Write(accumulate=False)(pool, values, *places))
        return self.written[-1]


def unplaced(dtype: DType, *shape: Dim) -> Node:
    """An input that has no position yet."""
    return ops.Input(-1, TensorType(dtype, shape))()
