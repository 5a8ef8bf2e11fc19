"""The padding around a product's result. The product writes inside it, so nothing is copied."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Shape, total
from qcompile.ir.types import replaced


@dataclass(frozen=True)
class Margins(ops.Concat):
    """Every part but one repeats a single value."""

    inside: int  # the position of that part

    @property
    def name(self) -> str:
        return "pad"


def with_margins(node: Node) -> Node:
    """The last axis is left out, since a product's columns must stay whole rows."""
    if type(node.op) is not ops.Concat or node.op.axis == node.rank - 1:
        return node
    inside = [at for at, part in enumerate(node.inputs) if not _is_filling(part)]
    return Margins(node.op.axis, *inside)(*node.inputs) if len(inside) == 1 else node


def _is_filling(part: Node) -> bool:
    return isinstance(part.op, ops.Broadcast) and part.inputs[0].type.size == 1


def within_margins(op: ops.Elementwise, x: Node) -> Node:
    """`op(x)`, but padded last, so that the op can join the epilogue before it."""
    if not isinstance(x.op, Margins):
        return op(x)
    parts = (
        within_margins(op, part) if at == x.op.inside else part.op(op(part.inputs[0]))
        for at, part in enumerate(x.inputs)
    )
    return x.op(*parts)


def parts_of(padded: Node) -> Iterator[tuple[Node, Shape]]:
    """Each margin and where it starts. What they surround comes last."""
    corner: Shape = (0,) * padded.rank
    while isinstance(op := padded.op, Margins):
        lengths = [part.shape[op.axis] for part in padded.inputs]
        parts = [
            (part, replaced(corner, op.axis, corner[op.axis] + total(lengths[:at])))
            for at, part in enumerate(padded.inputs)
        ]
        padded, corner = parts.pop(op.inside)
        yield from parts
    yield padded, corner
