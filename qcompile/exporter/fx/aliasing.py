"""Views and in-place writes, turned into values that never change."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.native import Native, Value, codes_of, moves_between
from qcompile.ir import build, ops
from qcompile.ir.graph import Node


class Storage:
    """A tensor that owns its memory."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def read(self) -> Value:
        return self._value

    def write(self, value: Value) -> None:
        self._value = value


class View(Storage):
    """A tensor that may share its parent's memory. Finding out is slow, so it waits for a write."""

    def __init__(
        self, value: Value, parent: Storage, replay: Callable[[], Value], shares: Callable[[], bool]
    ) -> None:
        super().__init__(value)
        self._parent, self._replay, self._ask = parent, replay, shares
        self._base = parent._value

    @cached_property
    def _shares(self) -> bool:
        return self._ask()

    def read(self) -> Value:
        lineage = [self]
        while isinstance(lineage[-1]._parent, View):
            lineage.append(lineage[-1]._parent)
        for view in reversed(lineage):
            if view._parent._value is not view._base:
                view._base = view._parent._value
                if view._shares:
                    view._value = view._replay()
        return self._value

    def write(self, value: Value) -> None:
        if not self._shares:
            super().write(value)
            return
        view, base = codes_of(self.read()), self._base
        codes = written_through(codes_of(base), view, codes_of(value))
        self._parent.write(base.with_codes(codes) if isinstance(base, Native) else codes)
        self._base = view  # whatever the parent now holds, the next read replays from it


def written_through(base: Node, view: Node, values: Node, *, accumulate: bool = False) -> Node:
    """`base` after assigning to the elements that the moves from it to `view` select."""
    values = build.broadcast(values, view.shape)
    for move in moves_between(base, view):
        op, (data, *indices) = move.op, move.inputs
        if isinstance(op, ops.Reshape):
            values = build.reshape(values, data.shape)
        elif isinstance(op, ops.Permute):
            values = op.inverse(values)
        elif isinstance(op, ops.Gather):
            values = ops.Scatter(op.axis, accumulate)(data, values, *indices)
        elif isinstance(op, ops.Slice) and op.step == 1:
            stop = op.start + op.count
            head = build.take_slice(data, op.axis, 0, op.start)
            tail = build.take_slice(data, op.axis, stop, data.shape[op.axis] - stop)
            values = build.reshape(build.concat([head, values, tail], op.axis), data.shape)
        elif isinstance(op, ops.Slice):
            positions = op(build.iota(data.shape[op.axis], op.axis, data.rank))
            values = ops.Scatter(op.axis)(data, values, build.flatten(positions))
        else:
            raise UnsupportedError("it writes to a view whose elements share memory")
    return values
