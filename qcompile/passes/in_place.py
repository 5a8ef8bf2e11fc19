"""A tensor of which the model changes only parts is written where it lies, and never copied."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, Op
from qcompile.ir.polynomial import total
from qcompile.ir.views import is_same_view

_Move = tuple[Op, tuple[Node, ...]]  # a move, and its indices


@dataclass(frozen=True)
class _Change:
    """`old`, with new values in the part that the steps lead to."""

    old: Node
    steps: tuple[_Move, ...]
    values: Node
    accumulate: bool = False


def _followed(x: Node, steps: tuple[_Move, ...]) -> Node:
    for op, indices in steps:
        x = op(x, *indices)
    return x


def _rearranged(node: Node) -> tuple[Node, tuple[_Move, ...]]:
    """What lies behind any reshapes and permutes, and those."""
    steps: tuple[_Move, ...] = ()
    while isinstance(node.op, ops.Reshape | ops.Permute):
        steps, node = ((node.op, ()), *steps), node.inputs[0]
    return node, steps


def _change(node: Node) -> _Change | None:
    op = node.op
    if type(op) is ops.Scatter:
        old, values, *indices = node.inputs
        return _Change(old, ((ops.Gather(op.axis), tuple(indices)),), values, op.accumulate)
    if not isinstance(op, ops.Concat) or len(node.inputs) > 3:
        return None
    lengths = [part.shape[op.axis] for part in node.inputs]
    slices = [ops.Slice(op.axis, total(lengths[:at]), 1, n) for at, n in enumerate(lengths)]
    for old in (part.inputs[0] for part in node.inputs if isinstance(part.op, ops.Slice)):
        if old.type == node.type:
            pairs = zip(slices, node.inputs, strict=True)
            new = [(cut, part) for cut, part in pairs if not is_same_view(cut(old), part)]
            if len(new) == 1:
                return _Change(old, ((new[0][0], ()),), new[0][1])
    return None


def _narrowest(change: _Change) -> _Change:
    """A write through a view arrives as a change of that view, which is then written whole."""
    while not change.accumulate:
        part, steps = _followed(change.old, change.steps), change.steps
        values, moves = change.values, list[_Move]()
        while isinstance(values.op, ops.Reshape | ops.Permute):
            op, (values,) = values.op, values.inputs
            moves.append(
                (op.inverse if isinstance(op, ops.Permute) else ops.Reshape(values.shape), ())
            )
        inner = _change(values)
        if inner is None or not is_same_view(inner.old, _followed(part, tuple(moves))):
            break
        change = replace(inner, old=change.old, steps=(*steps, *moves, *inner.steps))
    return change


def _written(node: Node) -> Node:
    found = _change(node)
    assert found is not None
    change = _narrowest(found)
    memory, moves = _rearranged(change.old)
    coordinates = (
        _followed(
            build.broadcast(build.iota(size, axis, memory.rank), memory.shape),
            (*moves, *change.steps),
        )
        for axis, size in enumerate(memory.shape)
    )
    return _followed(ops.Write(change.accumulate)(memory, change.values, *coordinates), moves)


def _versions(last: Node, given: Node) -> list[Node]:
    """The values that a tensor takes, if each is a change of the one before."""
    found, node = [], _rearranged(last)[0]
    while node is not given:
        if not given.rank or (change := _change(node)) is None:
            return []
        found.append(node)
        node = _rearranged(change.old)[0]
    return found


def write_in_place(graph: Graph) -> Graph:
    chains = {
        output: _versions(graph.outputs[output], graph.inputs[at]) for output, at in graph.updates
    }
    versions = {node for chain in chains.values() for node in chain}
    if not versions or not versions.isdisjoint(graph.needed_by_checks()):
        return graph
    changed = graph.map_nodes(lambda old, node: _written(node) if old in versions else node)
    outputs = list(changed.outputs)
    for output in filter(chains.get, chains):
        last = _rearranged(outputs[output])[0]
        if not is_same_view(last, outputs[output]):  # the tensor is rearranged as well
            return graph
        outputs[output] = last
    return replace(changed, outputs=tuple(outputs))
