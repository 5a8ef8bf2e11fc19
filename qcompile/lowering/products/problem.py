"""One contraction, as a route sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.ir.types import F32, I8, I16, I32, U8, DType
from qcompile.lowering.planning.margins import within_margins
from qcompile.lowering.weights.layout import Layout
from qcompile.lowering.weights.narrow import NarrowWeights
from qcompile.lowering.weights.packing import pack, unpacked
from qcompile.lowering.weights.tables import Packed

_Answer = TypeVar("_Answer")


@dataclass
class Shared:
    """What the problems of one graph have in common."""

    typical: Substitution
    stored: set[Node]
    conversions: dict[Hashable, Any] = field(default_factory=dict)
    packed: list[Packed] = field(default_factory=list)


class Problem:
    def __init__(self, node: Node, shared: Shared) -> None:
        self.node, self.shared = node, shared
        self.data, self.weights = node.inputs
        self.known = build.value_of(self.weights)
        self._answers: dict[Hashable, Any] = {}

    @property
    def is_float(self) -> bool:
        return self.data.dtype == F32

    @property
    def has_constant_bytes(self) -> bool:
        """Whether it multiplies 8-bit codes by constant int8 weights."""
        return self.known is not None and self.weights.dtype == I8 and self.data.dtype != I16

    @property
    def has_unpacked_floats(self) -> bool:
        """Whether it is a float matmul whose weights are computed, or given, at each call."""
        return self.is_float and isinstance(self.node.op, ops.MatMul) and self.known is None

    @property
    def narrow(self) -> NarrowWeights | None:
        """The weights of a float matmul, if they are constants in a stated format."""
        return self.once("narrow", lambda: NarrowWeights.stated(self.weights))

    def packed(self, weights: NarrowWeights, layout: Layout) -> Node:
        words = pack(weights, layout)
        for part, node in enumerate(weights.nodes):
            self.shared.packed.append((node, partial(unpacked, words, layout, part, node.type)))
        return build.constant(words)

    def typical(self, size: Dim) -> int:
        return self.shared.typical.integer(size)

    def store(self, *nodes: Node) -> None:
        """For operands that a kernel reads many times."""
        self.shared.stored.update(nodes)

    def once(self, key: Hashable, find: Callable[[], _Answer]) -> _Answer:
        """Lets a route keep its work from `accepts` to `cost` and `pack`."""
        if key not in self._answers:
            self._answers[key] = find()
        return self._answers[key]

    def data_as(self, dtype: DType) -> Node:
        """Widened, or with the sign bit flipped. Products of the same data share the result."""
        if self.data.dtype == dtype:
            return self.data
        flip = ops.Lookup(bytes(code ^ 0x80 for code in range(256)), dtype)
        op = ops.Cast(I16) if dtype == I16 else flip
        return self.shared.conversions.setdefault((op, self.data), within_margins(op, self.data))

    def unflipped(self, sums: Node, dtype: DType) -> Node:
        """The true sums, from those of `data_as(dtype)`. Flipping moved every code by 128."""
        if dtype in (self.data.dtype, I16):
            return sums
        assert self.known is not None
        summed = tuple(range(3)) if isinstance(self.node.op, ops.Convolution) else -2
        shift = 128 if self.data.dtype == U8 else -128
        totals = self.known.sum(summed, I32, keepdims=True)
        return build.math("add", sums, build.constant(totals * shift))
