"""What a model's Python could change, judged from its bytecode."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import cached_property
from types import CodeType

_REFLECTION = {"setattr", "delattr", "vars", "globals", "exec", "eval", "__dict__", "__setattr__"}
_CONTAINER_WRITES = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "rotate"),
    *("move_to_end", "heappush", "heappop", "insort", "shuffle", "fill", "__setitem__"),
    "register_buffer",
}


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def words_in(code: CodeType) -> set[str]:
    """Its global and attribute names, and the strings that `getattr` might take."""
    return {
        word
        for each in with_nested(code)
        for word in (*each.co_names, *each.co_consts)
        if isinstance(word, str)
    }


class ModelCode:
    def __init__(self) -> None:
        self.words: set[str] = set()
        self._codes: list[CodeType] = []

    def add(self, code: CodeType) -> set[str]:
        self._codes.append(code)
        self.words |= (words := words_in(code))
        return words

    @cached_property
    def _instructions(self) -> list[dis.Instruction]:
        nested = (each for code in self._codes for each in with_nested(code))
        return [x for each in nested for x in dis.get_instructions(each)]

    @cached_property
    def _assigned(self) -> set[str]:
        writes = (x for x in self._instructions if x.opname.startswith(("STORE_", "DELETE_")))
        return {x.argval for x in writes if x.opname.endswith(("ATTR", "GLOBAL", "DEREF"))}

    @property
    def may_write_anywhere(self) -> bool:
        return not self.words.isdisjoint(_REFLECTION)

    def may_assign(self, name: str) -> bool:
        return name in self._assigned

    @cached_property
    def may_write_to_containers(self) -> bool:
        return not self.words.isdisjoint(_CONTAINER_WRITES) or any(
            x.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
            or (x.opname == "BINARY_OP" and x.argrepr.endswith("="))
            for x in self._instructions
        )
