"""Equal layers have equal kernels, so each kind is written once and then given other operands."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.lowering.codegen.operations import magnitude_class
from qcompile.lowering.kernels.kept import KeptKernels, Operand, Written
from qcompile.lowering.planning.kernel import Argument, CheckNumber, Launch, LoweredKernel


class Repeats:
    def __init__(self, kept: KeptKernels | None) -> None:
        self._kept = kept
        self._written: dict[Hashable, list[Written]] = {}
        self._new: set[Hashable] = set()

    def reuse(self, kernel: LoweredKernel) -> bool:
        """Fills in the kernel, if one like it was written, in this build or an earlier one."""
        key, nodes = _structure(kernel)
        if key not in self._written:
            self._written[key] = self._kept.load(key) if self._kept else []
        for earlier in self._written[key]:
            if all(nodes[at].op == op for at, op in earlier.inlined.items()):
                own = {operand: argument for argument, operand in _operands(nodes).items()}
                kernel.schedules += earlier.schedules
                kernel.launches += (_with_arguments(x, own) for x in earlier.launches)
                return True
        return False

    def remember(self, kernel: LoweredKernel, inlined: Collection[Node]) -> None:
        key, nodes = _structure(kernel)
        operands = _operands(nodes)
        launches = [_with_arguments(x, operands) for x in kernel.launches]
        others = (x for launch in launches for x in launch.arguments if isinstance(x, Node))
        if any(x.serial < kernel.node.serial for x in others):
            return  # it reads past its operands, so its structure does not describe it
        values = {at: x.op for at, x in enumerate(nodes) if x in inlined}
        self._written[key].append(Written(values, kernel.schedules, launches))
        self._new.add(key)

    def keep(self, built: Callable[[Launch], Launch | None]) -> None:
        """For later builds. `built` gives a launch with machine code for its functions."""
        if self._kept:
            self._kept.store({key: self._written[key] for key in self._new}, built)


def _operands(nodes: list[Node]) -> dict[Argument, Operand]:
    found: dict[Argument, Operand] = {x: Operand(at) for at, x in enumerate(nodes)}
    found.update((CheckNumber(x), Operand(at, True)) for at, x in enumerate(nodes) if x.op.may_fail)
    return found


def _with_arguments(launch: Launch, changes: Mapping[Any, Any]) -> Launch:
    return replace(launch, arguments=tuple(changes.get(x, x) for x in launch.arguments))


def _structure(kernel: LoweredKernel) -> tuple[Hashable, list[Node]]:
    fused, checks = set(kernel.fused), set(kernel.checks)
    touched = (x for node in kernel.fused for x in (*node.inputs, node))
    numbers = {node: at for at, node in enumerate(dict.fromkeys([*touched, *kernel.results]))}

    def described(node: Node) -> Hashable:
        if node in fused:
            return node.op, node.type, node in checks, *map(numbers.get, node.inputs)
        value = build.value_of(node)
        return node.type, None if value is None else magnitude_class(value)

    return tuple(map(described, numbers)), list(numbers)
