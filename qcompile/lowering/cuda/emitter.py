"""Emits a CUDA kernel: spreads loops over the grid, and reductions over a warp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from qcompile.ir.arithmetic import Loop, ceil_divide
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import product
from qcompile.lowering.codegen import functions
from qcompile.lowering.codegen.emitter import Emitter
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.summation import BlockedSums
from qcompile.lowering.codegen.values import Index, Value, unsigned_divided
from qcompile.lowering.cuda.code import BLOCK_THREADS, WARP, DeviceFunction
from qcompile.lowering.loops.scalar import Reduction


class DeviceEmitter(Emitter):
    function: DeviceFunction

    def __init__(self) -> None:
        super().__init__(DeviceFunction())
        # Loops whose coordinate differs within a warp; None where threads do not work in warps.
        self.divergent: set[Loop] | None = None

    def shared_out(self, loops: Sequence[Loop]) -> AbstractContextManager[None]:
        return self.across_grid(loops)

    def _is_uniform(self) -> bool:
        return self.divergent is not None and all(
            self.divergent.isdisjoint(x.loops) for x in self._scopes
        )

    def _reduction(self, reduction: Reduction) -> Value:
        code, combine = self.function.code, functions.REDUCERS[reduction.function]
        result = Variable(
            code, code.constant(identity(reduction.function, reduction.dtype), reduction.dtype)
        )
        is_shared = self._is_uniform()
        extents = [loop.extent for loop in reduction.loops]
        sums = self._sums_of(
            reduction, result, ceil_divide(product(extents), WARP if is_shared else 1)
        )
        with ExitStack() as stack:
            if is_shared:
                stack.enter_context(self.across_warp(reduction.loops, sums))
            for depth, loop in enumerate(() if is_shared else reduction.loops, 1):
                steps = sums.loop(self.index(loop.extent), inner=product(extents[depth:]))
                stack.enter_context(self.at(loop, stack.enter_context(steps)))
            result.set(combine(result.get(), self.value(reduction.body)))
        sums.finish()
        total = result.get()
        for mask in (16, 8, 4, 2, 1) if is_shared else ():
            other = code.exchange(total, mask)
            # Both threads take the two in one order, so that all end with the same bits.
            is_first = (self.function.thread & mask).equals(0)
            total = combine(is_first.select(total, other), is_first.select(other, total))
        return total

    @contextmanager
    def across_warp(self, loops: Sequence[Loop], sums: BlockedSums | None = None) -> Iterator[None]:
        assert self.divergent is not None
        self.divergent.update(loops)
        # What the lanes share is hoisted to here, where the whole warp still runs together.
        steps = self.index_value(product([loop.extent for loop in loops]))
        with (
            self.function.code.when(steps > 0),
            self.guarded(),
            self._spread(loops, self.function.thread & WARP - 1, WARP, nullcontext(), sums),
        ):
            yield

    @contextmanager
    def _spread(
        self,
        loops: Sequence[Loop],
        first: Value,
        step: Index,
        guard: AbstractContextManager[None],
        sums: BlockedSums | None = None,
    ) -> Iterator[None]:
        """Runs every `step`th step of the loops, taken as one long loop."""
        steps = self.index(product([loop.extent for loop in loops]))
        with (
            self.function.code.strided(steps, first, step, sums) as flat,
            guard,
            ExitStack() as stack,
        ):
            coordinates = []
            for loop in reversed(loops[1:]):
                extent = self.index(loop.extent)
                rest = unsigned_divided(flat, extent)
                coordinates.append(flat - rest * extent)
                flat = rest
            for loop, coordinate in zip(loops, [flat, *reversed(coordinates)], strict=False):
                stack.enter_context(self.at(loop, coordinate))
            yield

    @contextmanager
    def across_grid(self, loops: Sequence[Loop], threads: int = 1) -> Iterator[None]:
        """Each step takes this many neighbouring threads."""
        function, per_block = self.function, BLOCK_THREADS // threads
        with self._spread(
            loops,
            function.piece * per_block + unsigned_divided(function.thread, threads),
            function.pieces * per_block,
            self.guarded(),
        ):
            yield
