"""Views and in-place writes, turned into values that never change."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from qcompile.exporter.fx.native.value import Native, Value, codes_of
from qcompile.exporter.layers.indexing import written_through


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
