"""PyTorch's branches and loops, which hold traced graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.native.value import Native, codes_of
from qcompile.exporter.fx.sizes import TorchSizes
from qcompile.exporter.fx.translating.aliasing import Storage
from qcompile.exporter.layers.control.branches import conditional
from qcompile.exporter.layers.control.loops import ENDLESS, Turn, repeated, row_of
from qcompile.ir import build
from qcompile.ir.arithmetic import choose
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import I64

Module = torch.fx.GraphModule


@dataclass(frozen=True)
class Control:
    """Each method takes an op's arguments, and gives nodes for tensors and sizes for integers."""

    sizes: TorchSizes
    run: Callable[[Module, Sequence[Any]], list[Any]]

    def _results(self, module: Module, operands: Sequence[Any]) -> list[Any]:
        tensors = {x: x.read() for x in operands if isinstance(x, Storage)}
        values = [x.read() if isinstance(x, Storage) else x for x in self.run(module, operands)]
        if any(isinstance(x, Native) for x in (*tensors.values(), *values)):
            raise UnsupportedError("not supported on quantized tensors")
        if any(x.read() is not before for x, before in tensors.items()):
            raise UnsupportedError("a branch or a loop's body cannot write to its operands")
        return values

    def _tensors(self, module: Module, operands: Sequence[Any]) -> list[Node]:
        values = self._results(module, operands)
        if not all(isinstance(x, Node) for x in values):
            raise UnsupportedError("a branch or a scan's body must return only plain tensors")
        return values

    def _truth(self, truth: bool | torch.SymBool) -> Dim:
        return int(truth) if isinstance(truth, bool) else choose(self.sizes.dim(truth), 1, 0)

    def cond(self, choice: Any, then: Module, otherwise: Module, operands: Sequence[Any]) -> Any:
        branches = [partial(self._tensors, module, operands) for module in (then, otherwise)]
        if isinstance(choice, Storage):
            return conditional(self.sizes, codes_of(choice.read()), branches)
        holds = self._truth(choice)
        return conditional(self.sizes, build.scalar(holds, I64), branches, lambda _: holds)

    def scan(
        self, body: Module, first: Sequence[Any], scanned: Sequence[Any], fixed: Sequence[Any] = ()
    ) -> list[Node]:
        whole = list(map(_plain, scanned))
        for each in whole[1:]:
            self.sizes.require_equal(whole[0].shape[0], each.shape[0])

        def turn(step: Dim, states: list[Node]) -> Turn:
            own = map(Storage, (*states, *(row_of(x, step) for x in whole)))
            values = self._tensors(body, [*own, *fixed])
            return Turn(values[: len(first)], values[len(first) :])

        last, stacks = repeated(self.sizes, whole[0].shape[0], list(map(_plain, first)), turn)
        return [*last, *stacks]

    def map_impl(self, body: Module, scanned: Sequence[Any], fixed: Sequence[Any]) -> list[Node]:
        return self.scan(body, (), scanned, fixed)

    def while_loop(
        self, test: Module, body: Module, carried: Sequence[Any], fixed: Sequence[Any]
    ) -> list[Any]:
        """A carried integer becomes a size that follows from the number of the step."""
        counters = {
            at: (self.sizes.dim(x), self._gain(body, at, len(carried)))
            for at, x in enumerate(carried)
            if not isinstance(x, Storage)
        }

        def at_step(module: Module, step: Dim, tensors: Sequence[Node]) -> list[Any]:
            examples, rest = _examples(module), map(Storage, tensors)
            for at, (start, gain) in counters.items():
                self.sizes.bind(examples[at], start + gain * step)
            own = [examples[at] if at in counters else next(rest) for at in range(len(carried))]
            return self._results(module, [*own, *fixed])

        def goes_on(step: Dim, tensors: Sequence[Node]) -> Node:
            (truth,) = at_step(test, step, tensors)
            return truth if isinstance(truth, Node) else build.scalar(self._truth(truth), I64)

        def turn(step: Dim, states: list[Node]) -> Turn:
            after = [x for x in at_step(body, step, states[1:]) if isinstance(x, Node)]
            return Turn([build.scalar(step + 1, I64), *after], (), goes_on(step + 1, after))

        first = [_plain(x) for x in carried if isinstance(x, Storage)]
        states = [build.scalar(0, I64), *first]
        (taken, *last), _ = repeated(self.sizes, ENDLESS, states, turn, goes_on(0, first))
        results: list[Any] = last
        for at, (start, gain) in counters.items():
            results.insert(at, start + gain * self.sizes.measure(taken))
        return results

    def _gain(self, body: Module, at: int, count: int) -> Dim:
        before, after = _examples(body)[:count], body.graph.output_node().args[0][at]  # type: ignore[index]
        gain = (after.meta["val"] if isinstance(after, torch.fx.Node) else after) - before[at]
        changing = {x.node.expr for x in before if isinstance(x, torch.SymInt)}
        if isinstance(gain, torch.SymInt) and changing & gain.node.expr.free_symbols:
            raise UnsupportedError(
                "a carried Python integer must change by the same amount at each step; "
                "carry a tensor instead"
            )
        return self.sizes.dim(gain)


def _examples(module: Module) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def _plain(operand: Storage) -> Node:
    if isinstance(value := operand.read(), Native):
        raise UnsupportedError("not supported on quantized tensors")
    return value


OPS: dict[str, Callable[..., Sequence[Any]]] = {
    each.__name__: each
    for each in (Control.cond, Control.scan, Control.map_impl, Control.while_loop)
}
