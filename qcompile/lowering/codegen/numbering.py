"""Numbers a program's native functions. Launches with equal code share one."""

from __future__ import annotations

from collections.abc import Callable

import tvm_ffi

from qcompile.lowering.planning.kernel import Launch


class Numbering:
    def __init__(self, on_new: Callable[[Launch], None]) -> None:
        self.functions: list[Launch] = []  # the first launch of each
        self._on_new = on_new
        self._by_hash: dict[int | bytes, list[int]] = {}
        self._by_identity: dict[int, tuple[int, Launch]] = {}  # kept, so that no id is reused

    def __call__(self, launch: Launch) -> int:
        if id(launch.function) not in self._by_identity:
            self._by_identity[id(launch.function)] = self._by_code(launch), launch
        return self._by_identity[id(launch.function)][0]

    def _by_code(self, launch: Launch) -> int:
        is_built = isinstance(code := launch.function, bytes)
        alike = self._by_hash.setdefault(code if is_built else tvm_ffi.structural_hash(code), [])
        for number in alike:
            if is_built or tvm_ffi.structural_equal(self.functions[number].function, code):
                return number
        alike.append(len(self.functions))
        self.functions.append(launch)
        self._on_new(launch)
        return alike[-1]
