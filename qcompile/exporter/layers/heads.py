"""The heads of attention, and their rotary embedding."""

from __future__ import annotations

from qcompile.ir import build
from qcompile.ir.arithmetic import floor_divide, is_nonnegative
from qcompile.ir.graph import Node
from qcompile.ir.types import expect


def split_heads(x: Node, count: int) -> Node:
    """From [batch, row, hidden] to [batch, head, row, term]."""
    expect(x.rank == 3 and count > 0, f"cannot split {x.type} into {count} heads")
    shape = (*x.shape[:2], count, floor_divide(x.shape[2], count))
    return build.permute(build.reshape(x, shape), (0, 2, 1, 3))


def joined_heads(x: Node) -> Node:
    batch, count, rows, width = x.shape
    return build.reshape(build.permute(x, (0, 2, 1, 3)), (batch, rows, count * width))


def turned(heads: Node, cos: Node, sin: Node, *, interleaved: bool = False) -> Node:
    """Turns pairs of the leading terms: neighbours, or else one from each half of them."""
    half = cos.shape[3]
    expect(
        not is_nonnegative(2 * half - heads.shape[3] - 1),
        f"a head of {heads.shape[3]} terms has no {half} pairs to turn",
    )
    if interleaved:
        a, b = (build.take_slice(heads, 3, start, half, 2) for start in (0, 1))
    else:
        a, b = (build.take_slice(heads, 3, start, half) for start in (0, half))
    pair = [
        build.math("sub", build.math("mul", a, cos), build.math("mul", b, sin)),
        build.math("add", build.math("mul", b, cos), build.math("mul", a, sin)),
    ]
    if interleaved:
        woven = build.concat([build.reshape(x, (*x.shape, 1)) for x in pair], 4)
        pair = [build.reshape(woven, (*heads.shape[:3], 2 * half))]
    return build.concat([*pair, build.take_slice(heads, 3, 2 * half, heads.shape[3] - 2 * half)], 3)
