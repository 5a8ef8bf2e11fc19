"""Equal layers have equal kernels, so each kind is written once and then given other operands."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.lowering.codegen.operations import magnitude_class
from qcompile.lowering.planning.kernel import LoweredKernel


@dataclass(frozen=True)
class _Written:
    kernel: LoweredKernel
    nodes: list[Node]
    inlined: Collection[Node]  # the constants whose values are in its code


class Repeats:
    def __init__(self) -> None:
        self._written: dict[Hashable, list[_Written]] = {}

    def reuse(self, kernel: LoweredKernel) -> bool:
        """Fills in the kernel, if one like it was written."""
        key, nodes = _structure(kernel)
        for earlier in self._written.get(key, ()):
            own = dict(zip(earlier.nodes, nodes, strict=True))
            if all(own[x].op == x.op for x in earlier.inlined if x in own):
                kernel.schedules += earlier.kernel.schedules
                for launch in earlier.kernel.launches:
                    arguments = (
                        own.get(x, x) if isinstance(x, Node) else x for x in launch.arguments
                    )
                    kernel.launches.append(replace(launch, arguments=tuple(arguments)))
                return True
        return False

    def remember(self, kernel: LoweredKernel, inlined: Collection[Node]) -> None:
        if not any(node.op.may_fail for node in kernel.fused):  # each check has its own number
            key, nodes = _structure(kernel)
            self._written.setdefault(key, []).append(_Written(kernel, nodes, inlined))


def _structure(kernel: LoweredKernel) -> tuple[Hashable, list[Node]]:
    fused = set(kernel.fused)
    touched = (x for node in kernel.fused for x in (*node.inputs, node))
    numbers = {node: at for at, node in enumerate(dict.fromkeys([*touched, *kernel.results]))}

    def described(node: Node) -> Hashable:
        if node in fused:
            return node.op, *map(numbers.get, node.inputs)
        value = build.value_of(node)
        return node.type, None if value is None else magnitude_class(value)

    return tuple(map(described, numbers)), list(numbers)
