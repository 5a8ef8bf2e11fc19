"""Leaves out the rows that nothing reads.

A classifier reads its first token, and a decoder its last. So the last layer needs only that row.
Where sequences share a step, it needs a row of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, coming_from, topological
from qcompile.ir.polynomial import Dim, Shape, Substitution, product
from qcompile.ir.types import replaced

_FEW = 2  # rows are picked early only if, at the typical sizes, at most one in this many is read


@dataclass(frozen=True)
class _Pick:
    """An axis holds `runs` runs of `length` elements, and `count` elements of each are read."""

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
            one = build.take_slice(split, self.axis + 1, self.position, 1)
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
    typical = Substitution(graph.hints)
    picks = _picks(graph, {x for x in graph.nodes if _reads_few(x, typical)})
    spared: set[Node] = set()
    for node in graph.nodes:
        is_product = node in picks and isinstance(node.op, ops.Contraction)
        if is_product or any(x in spared and x in picks for x in node.inputs):
            spared.add(node)
    # Without a product to spare, the kernels already compute only what is read.
    return _narrowed(graph, _picks(graph, spared)) if spared else graph


def new_rows(steps: Sequence[Node], axis: int, positions: Node) -> Node | None:
    """What the last step holds for the new tokens, if it comes from histories row by row."""
    x, remembering = steps[-1], set[Node]()
    for node in steps:
        if isinstance(node.op, ops.History) or not remembering.isdisjoint(node.inputs):
            remembering.add(node)

    @cache
    def rows(node: Node, pick: _Pick | None) -> Node | None:
        if node not in remembering:
            return pick.taken(node) if pick else node
        if isinstance(node.op, ops.History):
            return node.inputs[0] if pick and (pick.axis, pick.runs) == (2, 1) else None
        if not pick or not (picks := _operand_picks(node, pick)):
            return None
        operands = [x for x in map(rows, node.inputs, picks) if x is not None]
        return _for_rows(node, pick, operands) if len(operands) == len(picks) else None

    return rows(x, _Pick(axis, 1, x.shape[axis], positions, positions.type.size))


def _for_rows(node: Node, pick: _Pick, operands: Iterable[Node]) -> Node:
    op = node.op
    if isinstance(op, ops.Reshape | ops.Broadcast):
        op = replace(op, shape=replaced(node.shape, pick.axis, pick.runs * pick.count))
    with coming_from(node.origin):
        return op(*operands)


def _reads_few(node: Node, typical: Substitution) -> bool:
    if (pick := _row_read_by(node)) is None:
        return False
    return pick.count == 1 or _FEW * typical.integer(pick.count) <= typical.integer(pick.length)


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
    if isinstance(op, ops.Slice) and op.count == 1:
        position = op.start
    elif isinstance(op, ops.Gather) and len(node.inputs) == 2:
        position = node.inputs[1]
    else:
        return None
    length = node.inputs[0].shape[op.axis]
    count = position.type.size if isinstance(position, Node) else 1
    return None if length == 1 else _Pick(op.axis, 1, length, position, count)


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
            shape = () if pick.count == 1 else (pick.count,)
            pick = replace(pick, position=build.reshape(done[pick.position], shape))
        return pick.taken(done[operand])

    indices = {x: [pick.position] for x, pick in picks.items() if isinstance(pick.position, Node)}
    for node in topological(graph.roots, earlier=indices):
        with coming_from(node.origin):
            if pick := picks.get(node):
                operands = map(read, node.inputs, _operand_picks(node, pick) or ())
                done[node] = _for_rows(node, pick, operands)
            elif node.inputs and node.inputs[0] in picks:
                done[node] = build.reshape(done[node.inputs[0]], node.shape)
            else:
                done[node] = node.with_inputs(*(done[x] for x in node.inputs))
    return graph.map_roots(done.__getitem__)
