"""Finds the moves that would make a reduction read its terms one at a time.

Copying such a move first costs far less than the vectors gain.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from qcompile.ir import ops
from qcompile.ir.graph import Fusion, Graph, Node
from qcompile.ir.parameters import varying_axes
from qcompile.ir.polynomial import Substitution


class _Read(NamedTuple):
    """How a reduction reads a node."""

    node: Node
    along_rows: bool  # it reduces the last axis
    is_regrouped: bool  # by a reshape or by windows, so no other order of its loops would help


def breaking_vectors(graph: Graph, stored: Container[Node], typical: Substitution) -> set[Node]:
    """The concatenations that cut a reduction's rows, and the transposes that scatter its reads."""
    pending = [
        _Read(node.inputs[0], _last_axis(node.inputs[0]) in node.op.axes, False)
        for node in graph.nodes
        if isinstance(node.op, ops.Reduce)
    ]
    found, seen = set[Node](), set(pending)
    while pending:
        read = pending.pop()
        node, op, last = read.node, read.node.op, _last_axis(read.node)
        if node in stored or op.fusion is not Fusion.INLINE or last < 0:
            continue
        if isinstance(op, ops.Permute) and op.order[last] != _last_axis(node.inputs[0]):
            found.update([node] * read.is_regrouped)
        elif isinstance(op, ops.Concat) and op.axis == last:
            found.update([node] * read.along_rows)
        else:
            further = set(_operands(read, typical)) - seen
            pending += further
            seen |= further
    return found


def _last_axis(node: Node) -> int:
    """Of those that are longer than one."""
    return max(varying_axes(node), default=-1)


def _operands(read: _Read, typical: Substitution) -> Iterator[_Read]:
    """Those that are read whole. Copying any other could cost more than the reduction."""
    node, op = read.node, read.node.op
    if isinstance(op, ops.Elementwise):
        yield from (read._replace(node=x) for x in node.inputs if x.shape == node.shape)
    elif isinstance(op, ops.Concat):
        yield from (read._replace(node=x) for x in node.inputs)
    elif isinstance(op, ops.Permute | ops.Pad):
        yield read._replace(node=node.inputs[0])
    elif isinstance(op, ops.Reshape):
        (x,) = node.inputs
        regroups = read.along_rows and x.shape[_last_axis(x)] != node.shape[_last_axis(node)]
        yield _Read(x, read.along_rows, read.is_regrouped or regroups)
    elif isinstance(op, ops.Gather):
        taken, whole = (typical.integer(x.type.size) for x in (node, node.inputs[0]))
        if taken > whole:
            yield _Read(node.inputs[0], False, True)
