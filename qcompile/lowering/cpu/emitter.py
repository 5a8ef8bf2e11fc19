"""Emits a CPU kernel: `function(arguments, first, stop, pieces, thread)`, in explicit vectors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, reduce

import numpy as np

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide, floor_divide, maximum, minimum
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import I32, I64, TensorType, is_float
from qcompile.lowering.codegen import functions
from qcompile.lowering.codegen.channel_lines import AlongLines, along, line_in
from qcompile.lowering.codegen.emitter import Emitter, is_vectorizable
from qcompile.lowering.codegen.intrinsics import Intrinsics
from qcompile.lowering.codegen.kernel_function import KernelFunction
from qcompile.lowering.codegen.llvm import LlvmCode
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import BlockedSums
from qcompile.lowering.codegen.values import Index, Value, folded, unsigned_divided
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.loops.scalar import Apply, Reduction, Scalar
from qcompile.lowering.planning.arena import aligned
from qcompile.lowering.planning.kernel import CallFrame, CheckNumber, Launch, Routine, ThreadScratch
from qcompile.runtime import frame

# The same on every target and for symbolic sizes, so that a float sum always has one order.
REDUCTION_LANES = 32
_CHAINS = 4  # registers that hide the latency of a maximum
UNROLLED_STEPS = 25
_MOST_STACK_BYTES = 4096


class CpuFunction(KernelFunction):
    code: LlvmCode

    def __init__(self, intrinsics: Intrinsics) -> None:
        super().__init__(LlvmCode(), intrinsics)
        self._table = self.code.words_at(self.code.integer_parameter())
        # The pieces that this call does, from the first up to the stop.
        self.claim = self.code.integer_parameter(), self.code.integer_parameter()
        self.pieces = self.code.integer_parameter()
        self._thread = self.code.integer_parameter()
        self._scratch_bytes = self._stack_bytes = 0
        self.steps: Dim = 1  # of the longest loop that the pieces share
        self._routines: dict[str, Routine] = {}

    def scratch(self, size: int) -> Memory:
        """Memory of this thread's own. A caller's stack may be small, so most is in the arena."""
        if self._stack_bytes + size <= _MOST_STACK_BYTES:
            self._stack_bytes += size
            return self.code.stack(size)
        first, stride = (
            self.argument(ThreadScratch("address")),
            self.argument(ThreadScratch("stride")),
        )
        offset, self._scratch_bytes = self._scratch_bytes, aligned(self._scratch_bytes + size)
        return self.code.memory_at(first + self._thread * stride + offset)

    def scratch_tensor(self, tensor: TensorType) -> Node:
        """The same, for scalars to load from."""
        assert isinstance(tensor.nbytes, int)
        node = ops.Input(-1, tensor)()
        with self.code.writing_to(self.code.top):
            self._memories[node] = self.scratch(tensor.nbytes)
        return node

    @contextmanager
    def piece_by_piece(self) -> Iterator[None]:
        first, stop = whole = self.claim
        with self.code.loop(stop - first, first) as piece:
            self.claim = piece, piece + 1
            yield
        self.claim = whole

    def call(self, routine: Routine, *arguments: Index) -> None:
        self._routines[routine.name] = routine
        self.code.extern(routine.name, *map(self.code.value, arguments))

    def report_bad_index(self, check: Node, index: Value, size: Index) -> None:
        call, number = self.argument(CallFrame()), self.argument(CheckNumber(check))
        with self.code.when(self.code.claim(call + frame.STATUS * I64.itemsize, number)):
            words = self.code.words_at(call)
            words.store(frame.BAD_INDEX, index)
            words.store(frame.BAD_AXIS_SIZE, size)

    def _next_argument(self) -> Value:
        return self._table.load(len(self._arguments))

    def launch(self, pieces: Dim, work: Dim) -> Launch:
        function, arguments = self.code.function(), tuple(self._arguments)
        routines, pieces = tuple(self._routines.values()), minimum(pieces, self.steps)
        return Launch(function, arguments, pieces, work, self._scratch_bytes, routines)


class CpuEmitter(Emitter):
    function: CpuFunction
    code: LlvmCode

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(CpuFunction(isa.intrinsics))
        self.isa = isa

    @contextmanager
    def shared_out(self, loops: Sequence[Loop]) -> Iterator[None]:
        if not loops:
            with self.code.when(self.function.claim[0].equals(0)), self.guarded():
                yield
            return
        with (
            self.shared_runs(loops) as (begin, end),
            self.code.loop(end - begin, begin) as step,
            self.at(loops[-1], step),
        ):
            yield

    @contextmanager
    def shared_runs(self, loops: Sequence[Loop]) -> Iterator[tuple[Value, Value]]:
        """As `shared_out`, but gives where each run of the last loop begins and ends."""
        code, function = self.code, self.function
        count = product([loop.extent for loop in loops])
        steps, function.steps = self.index(count), maximum(function.steps, count)
        begin, end = (unsigned_divided(x * steps, function.pieces) for x in function.claim)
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
            yield begin, end

    def _emit(self, scalar: Scalar) -> Value:
        if not isinstance(scalar, Apply) or not isinstance(op := scalar.op, AlongLines):
            return super()._emit(scalar)
        codes, lines, formula = scalar.children
        if self._vector_loop(lines) or not self._vector_loop(codes):
            return self.value(formula)
        given, packed, intrinsics = self.value(codes), self.value(lines), self.isa.intrinsics
        line, result = line_in(packed), Variable(self.code, given.bits_as(scalar.dtype))

        def by_formula() -> None:
            with self.guarded():
                result.set(self.value(formula))

        self.code.either(
            (line.multiplier > 0).call("llvm.expect", True),
            lambda: result.set(along(intrinsics, op, line, given, scalar.dtype)),
            by_formula,
        )
        return result.get()

    def _reduction(self, reduction: Reduction) -> Value:
        vector = self._vector_loop(reduction)
        start = self.code.constant(identity(reduction.function, reduction.dtype), reduction.dtype)
        result = Variable(self.code, start.spread(vector[2] if vector else 1))
        last = reduction.loops[-1]
        in_lanes = vector is None and is_vectorizable(reduction.body, last)
        is_one_step = in_lanes and isinstance(last.extent, int) and last.extent >= REDUCTION_LANES
        steps = [*(loop.extent for loop in reduction.loops[:-1]), 1 if is_one_step else last.extent]
        if in_lanes and not is_one_step:
            steps[-1] = minimum(last.extent, REDUCTION_LANES)
        sums = self._sums_of(reduction, result, product(steps))
        self._reduce_over(reduction, steps, result, sums, in_lanes)
        sums.finish()
        return result.get()

    def _reduce_over(
        self,
        reduction: Reduction,
        steps: Sequence[Dim],
        result: Variable,
        sums: BlockedSums,
        in_lanes: bool,
    ) -> None:
        """Runs the last `len(steps)` loops. Each adds that many terms to the result."""
        if not steps:
            result.set(
                functions.REDUCERS[reduction.function](result.get(), self.value(reduction.body))
            )
            return
        loops = reduction.loops[-len(steps) :]
        loop, count = loops[0], self.index(loops[0].extent)

        def one_by_one() -> None:
            whole = product([each.extent for each in loops])
            is_unrolled = isinstance(whole, int) and whole <= UNROLLED_STEPS
            inner = product(list(steps[1:]))
            for at in range(count) if is_unrolled and isinstance(count, int) else [None]:
                with (
                    sums.loop(count, inner=inner) if at is None else nullcontext(at) as step,
                    self.at(loop, step),
                ):
                    self._reduce_over(reduction, steps[1:], result, sums, in_lanes)

        by_vectors = partial(self._by_vectors, reduction, result)
        if len(steps) > 1 or not in_lanes:
            one_by_one()
        elif (
            isinstance(count, int) and count <= UNROLLED_STEPS and isinstance(reduction.body, Apply)
        ):
            self._short_row(reduction, result, count)
        elif isinstance(count, int):
            by_vectors() if count >= REDUCTION_LANES else one_by_one()
        else:
            self.code.either(count >= REDUCTION_LANES, by_vectors, one_by_one)

    def _short_row(self, reduction: Reduction, result: Variable, count: int) -> None:
        """The terms are worked out in vectors, and then joined one by one, which keeps the bits."""
        combine, first = functions.REDUCERS[reduction.function], 0
        for lanes in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
            with self.at(reduction.loops[-1], first, lanes):
                terms = self.value(reduction.body).spread(lanes).parts(1)
                result.set(reduce(combine, terms, result.get()))
            first += lanes

    def _by_vectors(self, reduction: Reduction, result: Variable) -> None:
        """The innermost loop, of at least one vector."""
        code, lanes, loop = self.code, REDUCTION_LANES, reduction.loops[-1]
        combine, count = functions.REDUCERS[reduction.function], self.index(loop.extent)
        start = code.constant(identity(reduction.function, reduction.dtype), reduction.dtype)
        if reduction.function != "add" and is_float(reduction.dtype):
            result.set(combine(result.get(), self._extreme(reduction, start)))
            return
        running = Variable(code, start.spread(lanes))
        blocked = self._sums_of(reduction, running, floor_divide(loop.extent, lanes))
        whole = count // lanes if isinstance(count, int) else count / lanes
        with blocked.loop(whole, step=lanes) as first, self.at(loop, first, lanes):
            running.set(combine(running.get(), self.value(reduction.body)))
        blocked.finish()
        sums = running.get()
        if not isinstance(count, int) or count % lanes:
            with self.at(loop, count - lanes, lanes):
                seen = (whole * lanes + lanes) - count
                unseen = code.vector(np.arange(lanes, dtype=I32)) >= code.value(seen).to(I32)
                sums = combine(sums, unseen.select(self.value(reduction.body), start))
        result.set(combine(result.get(), folded(combine, sums)))

    def _extreme(self, reduction: Reduction, start: Value) -> Value:
        """NaN is kept apart, in a sum of squares, so that each step waits for one instruction."""
        code, lanes, loop = self.code, REDUCTION_LANES, reduction.loops[-1]
        if isinstance(loop.extent, int) and loop.extent >= 8 * lanes:
            lanes = max(lanes, _CHAINS * self.isa.floats.n)
        limit = Value.at_least if reduction.function == "max" else Value.at_most
        best, squares = (Variable(code, x.spread(lanes)) for x in (start, start.like(1.0)))
        count = self.index_value(loop.extent)
        with (
            code.loop(
                code.opaque(self.index(ceil_divide(loop.extent, lanes))), step=lanes
            ) as first,
            self.at(loop, first.at_most(count - lanes), lanes),
        ):
            x = self.value(reduction.body).spread(lanes)
            best.set(limit(best.get(), x))
            squares.set(x.call("llvm.fmuladd", x, squares.get()))
        nans = (~squares.get().equals(squares.get())).to(I32).call("llvm.vector.reduce.or", lanes=1)
        return (nans > 0).select(start.like(math.nan), folded(limit, best.get()))
