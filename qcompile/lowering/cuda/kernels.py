"""Lowers each stored node to the CUDA launches that compute it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, total
from qcompile.lowering.cuda.code import BLOCK_THREADS, DeviceRoutine
from qcompile.lowering.cuda.schedules import DeviceEmitter, schedule
from qcompile.lowering.cuda.tiles import MOST_BLOCKS, TileSchedule
from qcompile.lowering.emit import Emitter
from qcompile.lowering.expand import Expander
from qcompile.lowering.kernels import KernelBuilder, Lowered
from qcompile.lowering.nests import Nest, linearize
from qcompile.lowering.routine import CallFrame
from qcompile.runtime import frame


def _blocks(threads: Dim) -> Dim:
    return minimum(maximum(ceil_divide(threads, BLOCK_THREADS), 1), MOST_BLOCKS)


class DeviceKernelBuilder(KernelBuilder):
    def _emitter(self) -> DeviceEmitter:
        return DeviceEmitter(DeviceRoutine(self._target))

    def _product(self, expander: Expander, node: Node) -> TileSchedule:
        return TileSchedule(DeviceRoutine(self._target), expander, node, self._typical)

    @contextmanager
    def _shared_out(self, emitter: Emitter, loops: Sequence[Loop]) -> Iterator[None]:
        assert isinstance(emitter, DeviceEmitter)
        with emitter.across_grid(loops):
            yield

    def _pieces(self, elements: Dim) -> Dim:
        return _blocks(elements)

    def _run(
        self, kernel: Lowered, expander: Expander, whole: Nest, *, accumulate: bool = False
    ) -> None:
        emitter, threads = self._emitter(), list[Dim]()
        routine, code = emitter.routine, emitter.code
        guard: AbstractContextManager[None] = nullcontext()
        if isinstance(
            kernel.result.op, ops.Write
        ):  # the host has not yet seen whether a check failed
            guard = code.when(
                code.words_at(routine.argument(CallFrame())).load(frame.STATUS).equals(0)
            )
        with guard:
            for nest in linearize(whole, expander.loop):
                with code.when(emitter.index_value(nest.size) > 0), emitter.guarded():
                    name, count = schedule(emitter, nest, kernel.result, expander.loop, accumulate)
                kernel.schedules.append(name)
                threads.append(count)
        kernel.launches.append(routine.launch(_blocks(total(threads)), whole.size))
