"""A matmul's weights as a route sees them: their format, and the value of each part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.formats import Floats, Integers, Number, Part, Table, WeightFormat
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, U8, Array, is_integer, limits


@dataclass(frozen=True)
class NarrowWeights:
    """Each part has a row for each of the product's columns."""

    form: WeightFormat
    parts: Sequence[Array]
    nodes: Sequence[Node] = ()  # that give the parts
    # If set, the first part is the bytes that this reads the codes from. A byte for each code of
    # a large matrix would take more memory than all the rest of a build.
    unpack: ops.Unpack | None = None

    @classmethod
    def stated(cls, weights: Node) -> NarrowWeights | None:
        """None unless they are constants in a stated format, which packing would keep exactly."""
        if weights.op != ops.Permute((1, 0)):
            return None
        op, nodes = weights.inputs[0].op, weights.inputs[0].inputs
        if not isinstance(op, ops.DecodeWeights) or weights.type.size == 0:
            return None
        parts, unpack = list[Array](), _unpacking(nodes[0], op.form.codes)
        for part, node in zip(op.form.parts, nodes, strict=True):
            is_left_packed = unpack is not None and not parts
            known = known_value(node.inputs[0] if is_left_packed else node)
            if known is None or not (is_left_packed or _is_ordinary(part.number, known)):
                return None
            parts.append(known)
        return cls(op.form, parts, nodes, unpack)

    @classmethod
    def plain(cls, matrix: Array) -> NarrowWeights:
        """Of constant bytes or floats, as [term, column]."""
        number = Integers.spanning(matrix) if is_integer(matrix.dtype) else Floats(matrix.dtype)
        return cls(WeightFormat(number), [matrix.T], [build.constant(matrix.T)])

    @property
    def columns(self) -> int:
        return self.parts[0].shape[0]

    @property
    def terms(self) -> int:
        return self.unpack.count if self.unpack else self.parts[0].shape[1]

    def rows(self, part: int, first: int, stop: int) -> Array:
        held = self.parts[part][first:stop]
        return self.unpack.numbers(held) if self.unpack and not part else held

    def code_limits(self) -> tuple[int, int]:
        """Bounds on integer codes."""
        if self.unpack and isinstance(number := self.form.codes, Integers):
            return number.low, number.high
        return int(self.parts[0].min()), int(self.parts[0].max())

    @property
    def zeros(self) -> Array:
        zero = self.form.zero
        return zero.number.values(self.parts[1]) if isinstance(zero, Part) else np.array(zero, F32)

    def size_limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        """Bounds on the sizes of the scales, and of the offsets, that are not zero."""

        def bounds(factors: Sequence[tuple[Part, Array]]) -> tuple[float, float]:
            sizes = [np.abs(part.number.values(held)) for part, held in factors]
            pairs = ([x.min(initial=np.inf, where=x > 0), x.max()] for x in sizes)
            with np.errstate(all="ignore"):
                least, most = reduce(np.multiply, pairs, np.ones(2))
            return float(least), float(most)

        _, _, scales, offsets = self.form.roles(list(zip(self.form.parts, self.parts, strict=True)))
        return bounds(scales), bounds(offsets)


def _unpacking(codes: Node, number: Number) -> ops.Unpack | None:
    """The op that gives the codes, if it can give none that the format lacks."""
    op = codes.op
    if not isinstance(op, ops.Unpack) or isinstance(number, Floats) or op.bits != number.bits:
        return None
    if isinstance(number, Table):
        return op
    lowest = limits(op.dtype)[0] if op.bits == 8 else op.origin
    return op if lowest == number.low else None


def _is_ordinary(number: Number, held: Array) -> bool:
    """Kernels widen an 8-bit float by shifts, which know no NaN."""
    if isinstance(number, Integers):
        return number.low <= int(held.min()) and int(held.max()) <= number.high
    if isinstance(number, Floats) and number.bits == 8:
        return bool(np.isfinite(number.values(np.arange(256, dtype=U8)))[held].all())
    return True
