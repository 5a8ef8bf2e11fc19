"""Emits a CUDA kernel: spreads loops over the grid, and reductions over a warp or a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide, interval
from qcompile.ir.ops.reduction import identity
from qcompile.ir.polynomial import product
from qcompile.ir.types import I64, U8
from qcompile.lowering.codegen import functions
from qcompile.lowering.codegen.emitter import Emitter
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.summation import BlockedSums
from qcompile.lowering.codegen.values import U32, Index, Value, unsigned_divided
from qcompile.lowering.cuda.code import BLOCK_THREADS, WARP, DeviceFunction, DeviceMemory
from qcompile.lowering.cuda.fragments import quotient
from qcompile.lowering.loops.scalar import Apply, Checked, Reduction, Scalar, walk

_MOST_TABLES = 8


class DeviceEmitter(Emitter):
    function: DeviceFunction

    def __init__(self) -> None:
        super().__init__(DeviceFunction())
        # Loops whose coordinate differs within a team; None where threads do not work in teams.
        self.divergent: set[Loop] | None = None
        self.team = WARP  # or a whole block
        self._tables: dict[bytes, int] = {}
        self._slots: int | None = None

    def _reserve(self, size: int) -> int:
        self.function.shared_bytes += size
        return self.function.shared_bytes - size

    def share_tables(self, value: Scalar) -> None:
        """Copies its tables of codes to shared memory. The whole block must come here."""
        function, applied = self.function, (x.op for x in walk(value) if isinstance(x, Apply))
        tables = dict.fromkeys(op.table for op in applied if isinstance(op, ops.Lookup))
        for table in list(tables)[:_MOST_TABLES]:
            assert len(table) == BLOCK_THREADS
            self._tables[table] = start = self._reserve(len(table))
            entry = function.memory(function.constant(table)).load(function.thread, U8)
            DeviceMemory(function.code).store(function.thread + start, entry)
        if tables:
            function.code.barrier()

    def _emit(self, scalar: Scalar) -> Value:
        op = scalar.op if isinstance(scalar, Apply) else None
        if not isinstance(op, ops.Lookup) or op.table not in self._tables:
            return super()._emit(scalar)
        place = self.value(scalar.children[0]).to(U8).to(I64) + self._tables[op.table]
        return DeviceMemory(self.function.code).load(place, U8).to(op.dtype)

    def _checked(self, checked: Checked) -> Value:
        """A GPU multiplies 64 bits in three instructions, and 32 in one."""
        index = super()._checked(checked)
        return index.to(U32).to(I64) if interval(checked.dims[0])[1] < 2**32 else index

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
            reduction, result, ceil_divide(product(extents), self.team if is_shared else 1)
        )
        with ExitStack() as stack:
            if is_shared:
                stack.enter_context(self.across_team(reduction.loops, sums))
            for depth, loop in enumerate(() if is_shared else reduction.loops, 1):
                steps = sums.loop(self.index(loop.extent), inner=product(extents[depth:]))
                stack.enter_context(self.at(loop, stack.enter_context(steps)))
            result.set(combine(result.get(), self.value(reduction.body)))
        sums.finish()
        if not is_shared:
            return result.get()
        return self.scanned(combine, result.get(), identity(reduction.function, reduction.dtype))[1]

    def scanned(
        self, combine: Callable[[Value, Value], Value], own: Value, neutral: float
    ) -> tuple[Value, Value]:
        """The values of the team's earlier threads combined, and those of all its threads."""
        code, thread = self.function.code, self.function.thread
        before, total = own.like(neutral), own
        for mask in (1, 2, 4, 8, 16):
            other, is_first = code.exchange(total, mask), (thread & mask).equals(0)
            before = is_first.select(before, combine(other, before))
            # Both threads take the two in one order, so that all end with the same bits.
            total = combine(is_first.select(total, other), is_first.select(other, total))
        if self.team == WARP:
            return before, total
        if self._slots is None:
            self._slots = self._reserve(8 * BLOCK_THREADS // WARP)
        shared, warp = DeviceMemory(code), unsigned_divided(thread, WARP)
        code.barrier()  # the slots may still be read from their last use
        with code.when((thread & WARP - 1).equals(0)):
            shared.store(warp * 8 + self._slots, total)
        code.barrier()
        earlier, total = own.like(neutral), shared.load(self._slots, own.dtype)
        for number in range(1, BLOCK_THREADS // WARP):
            earlier = warp.equals(number).select(total, earlier)
            total = combine(total, shared.load(self._slots + 8 * number, own.dtype))
        return combine(earlier, before), total

    @contextmanager
    def stepping(self, first: Value, stop: Index, step: Index) -> Iterator[Value]:
        """`first`, `first + step`, ... below `stop`, without a division to count them."""
        at, going = Variable(self.code, first), Variable(self.code, first < stop)
        with self.code.while_(going):
            yield at.get()
            at.set(at.get() + step)
            going.set(at.get() < stop)

    @contextmanager
    def across_team(self, loops: Sequence[Loop], sums: BlockedSums | None = None) -> Iterator[None]:
        assert self.divergent is not None
        self.divergent.update(loops)
        # What the lanes share is hoisted to here, where the whole team still runs together.
        steps = self.index_value(product([loop.extent for loop in loops]))
        with (
            self.function.code.when(steps > 0),
            self.guarded(),
            self._spread(
                loops, self.function.thread & self.team - 1, self.team, nullcontext(), sums
            ),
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
        count = product([loop.extent for loop in loops])
        steps, is_narrow = self.index(count), interval(count)[1] < 2**32
        turns = (
            self.function.code.strided(steps, first, step, sums)
            if isinstance(step, int)
            else self.stepping(first, steps, step)
        )
        with turns as flat, guard, ExitStack() as stack:
            coordinates = []
            flat = flat.to(U32) if is_narrow else flat
            for loop in reversed(loops[1:]):
                extent = self.index_value(loop.extent).to(flat.dtype)
                rest = flat / extent if is_narrow else quotient(flat, self.index(loop.extent))
                coordinates.append(flat - rest * extent)
                flat = rest
            for loop, coordinate in zip(loops, [flat, *reversed(coordinates)], strict=False):
                stack.enter_context(self.at(loop, coordinate.to(I64)))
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
