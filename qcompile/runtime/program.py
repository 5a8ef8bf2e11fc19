"""Native code with its weights."""

from __future__ import annotations

from dataclasses import dataclass

from qcompile.runtime.frame import Failure, Layout
from qcompile.runtime.memory import Array
from qcompile.targets import Target


@dataclass(frozen=True)
class Program:
    target: Target
    library: bytes
    weights: Array
    layout: Layout
    failures: tuple[Failure, ...]
    # The large constants, if they lie outside `weights`, where other programs may use them too.
    shared: tuple[Array, ...] = ()

    def __post_init__(self) -> None:
        for block in self.weights, *self.shared:
            block.flags.writeable = False

    @property
    def weight_bytes(self) -> int:
        return sum(x.size for x in (self.weights, *self.shared))
