"""Leaves out the rows that nothing reads.

A classifier reads its first token, and a decoder its last few. So the last layer needs only those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, replace

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, coming_from, topological
from qcompile.ir.polynomial import Dim, Shape, product, symbols_of
from qcompile.ir.types import replaced


@dataclass(frozen=True)
class _Pick:
    """An axis holds `runs` runs of `length` elements, and `count` neighbours of each are read."""

    axis: int
    runs: Dim
    length: Dim
    position: Dim | Node
    count: Dim = 1

    def taken(self, x: Node) -> Node:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        split = build.reshape(x, (*before, self.runs, self.length, *after))
        if isinstance(self.position, Node):
            one = build.gather(split, self.axis + 1, [self.position])
        else:
            one = build.take_slice(split, self.axis + 1, self.position, self.count)
        return build.reshape(one, (*before, self.runs * self.count, *after))

    def reshaped(self, shape: Shape, other: Shape) -> _Pick | None:
        """The same elements, in another shape."""
        outer, inner = (*shape[: self.axis], self.runs), product(shape[self.axis + 1 :])
        for axis, size in enumerate(other):
            for runs in (1, *(product(outer[at:]) for at in range(len(outer)))):
                if size == runs * self.length and product(other[axis + 1 :]) == inner:
                    return replace(self, axis=axis, runs=runs)
        return None


_Picks = list[_Pick | None]  # for each operand; None where all of it is read


def skip_unread_rows(graph: Graph) -> Graph:
    picks = _picks(graph, graph.users)
    spared: set[Node] = set()
    for node in graph.nodes:
        is_product = node in picks and isinstance(node.op, ops.Contraction)
        if is_product or any(x in spared and x in picks for x in node.inputs):
            spared.add(node)
    # Without a product to spare, the kernels already compute only what is read.
    return _narrowed(graph, _picks(graph, spared)) if spared else graph


def _picks(graph: Graph, readers: Container[Node]) -> dict[Node, _Pick]:
    """The nodes that can be computed for just the rows that all their users read."""
    wanted: dict[Node, set[_Pick | None]] = defaultdict(set, {x: {None} for x in graph.roots})
    picks = {}
    for node in reversed(graph.nodes):
        pick = next(iter(wanted[node])) if len(wanted[node]) == 1 else None
        operands = _operand_picks(node, pick) if pick else None
        if pick and operands:
            picks[node] = pick
        else:
            first = _row_read_by(node) if node in readers else None
            operands = [None if at else first for at in range(len(node.inputs))]
        for operand, read in zip(node.inputs, operands, strict=True):
            wanted[operand].add(read)
    return picks


def _row_read_by(node: Node) -> _Pick | None:
    op = node.op
    position: Dim | Node
    count: Dim = 1
    if isinstance(op, ops.Slice) and (op.count == 1 or (op.step == 1 and _is_free(op.count))):
        position, count = op.start, op.count
    elif isinstance(op, ops.Gather) and [x.type.size for x in node.inputs[1:]] == [1]:
        position = node.inputs[1]
    else:
        return None
    length = node.inputs[0].shape[op.axis]
    return None if length in (1, count) else _Pick(op.axis, 1, length, position, count)


def _is_free(count: Dim) -> bool:
    """Whether it is a size of its own, and so no mere crop of the axis."""
    return any(count == symbol.value for symbol in symbols_of(count))


def _operand_picks(node: Node, pick: _Pick) -> _Picks | None:
    """What the node must read for that row. None if it mixes rows, or checks them all."""
    op, axis = node.op, pick.axis
    if isinstance(op, ops.Elementwise | ops.Broadcast) and not op.may_fail:
        return [pick if x.rank and x.shape[axis] != 1 else None for x in node.inputs]
    if isinstance(op, ops.Reshape):
        earlier = pick.reshaped(node.shape, node.inputs[0].shape)
        return [earlier] if earlier else None
    if isinstance(op, ops.Permute):
        return [replace(pick, axis=op.order[axis])]
    if isinstance(op, ops.MatMul) and axis == node.rank - 2:
        return [pick, None]
    if isinstance(op, ops.Convolution) and axis == op.strides[0] == node.inputs[1].shape[0] == 1:
        return [pick, None]  # as a transposed 1-d convolution has, for its output padding
    keeps_rows = (
        isinstance(op, ops.Reduce)  # an axis that it reduces has only one row
        or (isinstance(op, ops.AxisMove | ops.Concat) and axis != op.axis)
        or (isinstance(op, ops.RoundInBlocks) and axis == 0)
    )
    return [pick for _ in node.inputs] if keeps_rows else None


def _narrowed(graph: Graph, picks: dict[Node, _Pick]) -> Graph:
    done: dict[Node, Node] = {}

    def read(operand: Node, pick: _Pick | None) -> Node:
        if pick is None or operand in picks:
            return done[operand]
        if isinstance(pick.position, Node):
            pick = replace(pick, position=build.reshape(done[pick.position], ()))
        return pick.taken(done[operand])

    indices = {x: [pick.position] for x, pick in picks.items() if isinstance(pick.position, Node)}
    for node in topological(graph.roots, earlier=indices):
        with coming_from(node.origin):
            if pick := picks.get(node):
                operands = map(read, node.inputs, _operand_picks(node, pick) or ())
                op = node.op
                if isinstance(op, ops.Reshape | ops.Broadcast):
                    op = replace(op, shape=replaced(node.shape, pick.axis, pick.runs * pick.count))
                done[node] = op(*operands)
            elif node.inputs and node.inputs[0] in picks:
                done[node] = build.reshape(done[node.inputs[0]], node.shape)
            else:
                done[node] = node.with_inputs(*(done[x] for x in node.inputs))
    return graph.map_roots(done.__getitem__)
