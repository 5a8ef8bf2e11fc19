"""Emits a CPU kernel: `function(arguments, piece, pieces)`, in explicit vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np

from qcompile.ir.arithmetic import Loop
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import I32
from qcompile.lowering.codegen import functions
from qcompile.lowering.codegen.emitter import Emitter, is_vectorizable
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.kernel_function import KernelFunction
from qcompile.lowering.codegen.llvm import LlvmCode
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value, unsigned_divided
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.loops.scalar import Reduction
from qcompile.lowering.planning.kernel import Launch

# The same on every target and for symbolic sizes, so that a float sum always has one order.
_REDUCTION_LANES = 32
_UNROLLED_STEPS = 25


class CpuFunction(KernelFunction):
    code: LlvmCode

    def __init__(self, intrinsics: Intrinsics) -> None:
        super().__init__(LlvmCode(), intrinsics)
        self._table = self.code.words_at(self.code.integer_parameter())
        self.piece = self.code.integer_parameter()
        self.pieces = self.code.integer_parameter()

    def _next_argument(self) -> Value:
        return self._table.load(len(self._arguments))

    def launch(self, pieces: Dim, work: Dim) -> Launch:
        return Launch(self.code.function(), tuple(self._arguments), pieces, work)


class CpuEmitter(Emitter):
    function: CpuFunction
    code: LlvmCode

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(CpuFunction(isa.intrinsics))

    @contextmanager
    def shared_out(self, loops: Sequence[Loop]) -> Iterator[None]:
        code, function = self.code, self.function
        if not loops:
            with code.when(function.piece.equals(0)), self.guarded():
                yield
            return
        steps = self.index(product([loop.extent for loop in loops]))
        begin, end = (
            unsigned_divided((function.piece + n) * steps, function.pieces) for n in (0, 1)
        )
        *outer, last = loops
        with ExitStack() as stack:
            if outer:  # one division for each run of the last loop, not for each step
                length = self.index(last.extent)
                first = unsigned_divided(begin, length)
                run = stack.enter_context(
                    code.loop(unsigned_divided(end + length - 1, length) - first, first)
                )
                begin, end = (
                    (begin - run * length).at_least(0),
                    (end - run * length).at_most(length),
                )
                coordinates: list[tuple[Loop, Value]] = []
                for loop in reversed(outer[1:]):
                    extent = self.index(loop.extent)
                    rest = unsigned_divided(run, extent)
                    coordinates.append((loop, run - rest * extent))
                    run = rest
                for loop, coordinate in [(outer[0], run), *reversed(coordinates)]:
                    stack.enter_context(self.at(loop, coordinate))
            stack.enter_context(self.at(last, stack.enter_context(code.loop(end - begin, begin))))
            yield

    def _reduction(self, reduction: Reduction) -> Value:
        vector = self._vector_loop(reduction)
        start = self.code.constant(identity(reduction.function, reduction.dtype), reduction.dtype)
        result = Variable(self.code, start.spread(vector[2] if vector else 1))
        self._reduce_over(reduction, reduction.loops, result, start, across_lanes=vector is None)
        return result.get()

    def _reduce_over(
        self,
        reduction: Reduction,
        loops: tuple[Loop, ...],
        result: Variable,
        start: Value,
        across_lanes: bool,
    ) -> None:
        combine = functions.REDUCERS[reduction.function]
        if not loops:
            result.set(combine(result.get(), self.value(reduction.body)))
            return
        loop, code = loops[0], self.code
        count = self.index(loop.extent)

        def one_by_one() -> None:
            steps = product([each.extent for each in loops])
            for at in (
                range(count)
                if isinstance(steps, int) and steps <= _UNROLLED_STEPS and isinstance(count, int)
                else [None]
            ):
                with (
                    code.loop(count) if at is None else nullcontext(at) as step,
                    self.at(loop, step),
                ):
                    self._reduce_over(reduction, loops[1:], result, start, across_lanes)

        def by_vectors() -> None:
            partial = Variable(code, start.spread(lanes))
            whole = count // lanes if isinstance(count, int) else count / lanes
            with code.loop(whole, step=lanes) as first, self.at(loop, first, lanes):
                partial.set(combine(partial.get(), self.value(reduction.body)))
            sums = partial.get()
            if not isinstance(count, int) or count % lanes:
                with self.at(loop, count - lanes, lanes):
                    seen = (whole * lanes + lanes) - count
                    unseen = code.vector(np.arange(lanes, dtype=I32)) >= code.value(seen).to(I32)
                    sums = combine(sums, unseen.select(self.value(reduction.body), start))
            while sums.lanes > 1:
                sums = combine(*sums.parts(sums.lanes // 2))
            result.set(combine(result.get(), sums))

        lanes = _REDUCTION_LANES
        if len(loops) > 1 or not across_lanes or not is_vectorizable(reduction.body, loop):
            one_by_one()
        elif isinstance(count, int):
            by_vectors() if count >= lanes else one_by_one()
        else:
            code.either(count >= lanes, by_vectors, one_by_one)
