"""Packs the constant codes of a weight-only layer, with their scales."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir import ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, U8, Array, is_float

OCTET = 8  # a word holds this many 4-bit codes
LARGEST_GROUP = 256
MOST_TERMS = 1 << 16  # past this, the sums of the pieces of a row could drift


@dataclass(frozen=True)
class Format:
    """Each panel is a run of groups: scales, any zero points, and then the codes."""

    bits: int
    group: int
    zero: float | None  # None where zero points differ, and so are stored

    def __str__(self) -> str:
        return f"{self.bits}-bit weights"

    @property
    def header_words(self) -> int:
        """For each column."""
        return 2 if self.zero is None else 1

    @property
    def group_words(self) -> int:
        return self.header_words + self.group * self.bits // 32


def _parts(weights: Node) -> list[Array] | None:
    """The codes, scales and zero points of a dequantized constant matrix."""
    while isinstance(weights.op, ops.Cast) and is_float(weights.inputs[0].dtype):
        weights = weights.inputs[0]  # a rounding to 16 bits, which the sums do better without
    if not isinstance(weights.op, ops.Cast | ops.Dequantize) or weights.rank != 2:
        return None
    codes = weights.inputs[0]
    if codes.dtype not in (U8, I8) or codes.shape != weights.shape:
        return None
    parts = [x for x in map(known_value, weights.inputs) if x is not None]
    if len(parts) < len(weights.inputs):
        return None
    if isinstance(weights.op, ops.Cast):
        return [*parts, np.ones(()), np.zeros(())]
    may_wrap = weights.op.difference.itemsize < 4 and parts[2].any()
    return None if may_wrap else parts


def _group_size(terms: int, parameters: list[Array]) -> int:
    """Parameters may change only from one group to the next."""
    changes = [np.flatnonzero((x[1:] != x[:-1]).any(1)) + 1 for x in parameters]
    period = int(np.gcd.reduce(np.concatenate(changes)))
    sizes = [n for n in range(LARGEST_GROUP, 0, -OCTET) if period % n == 0]
    # Each group costs about as much as eight more terms.
    return min(sizes, key=lambda n: -(-terms // n) * (n + OCTET), default=0)


def pack(weights: Node, columns: int) -> tuple[Format, Array] | None:
    """As [panel, group, word, column]. None unless the weights are 8-bit constants in groups."""
    if (parts := _parts(weights)) is None or len(parts[0]) > MOST_TERMS:
        return None
    codes, (terms, count) = parts[0], parts[0].shape
    scales, zeros = map(np.atleast_2d, parts[1:])
    if not (group := _group_size(terms, [scales, zeros])):
        return None
    least, groups, panels = int(codes.min()), -(-terms // group), -(-count // columns)
    bits = 4 if int(codes.max()) - least < 16 else 8
    shift = least if bits == 4 else 128 if codes.dtype == U8 else 0
    scales, zeros = (np.broadcast_to(x, codes.shape)[::group].astype(F32) for x in (scales, zeros))
    zeros = zeros - np.float32(shift)
    form = Format(bits, group, float(zeros[0, 0]) if (zeros == zeros[0, 0]).all() else None)

    def tiled(x: Array, rows: int) -> Array:
        x = np.pad(x, ((0, groups * rows - len(x)), (0, panels * columns - count)))
        return np.ascontiguousarray(x.reshape(groups, rows, panels, columns).transpose(2, 0, 1, 3))

    body = tiled(codes.view(U8) - np.uint8(shift % 256), group)
    if bits == 4:
        pairs = (body[:, :, ::2] | body[:, :, 1::2] << 4).reshape(panels, groups, -1, 4, columns)
        body = np.ascontiguousarray(pairs.swapaxes(3, 4))
    words = body.reshape(panels, groups, -1).view(np.int32).reshape(panels, groups, -1, columns)
    header = [tiled(x, 1).view(np.int32) for x in (scales, zeros)[: form.header_words]]
    return form, np.concatenate([*header, words], axis=2)
