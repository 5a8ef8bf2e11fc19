"""The loops that every CPU schedule needs around a nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce

from qcompile.ir.arithmetic import Loop, floor_divide, is_nonnegative, maximum
from qcompile.ir.polynomial import Dim, Substitution, atoms_of, product, terms_of
from qcompile.ir.types import F32
from qcompile.lowering.codegen.emitter import natural_lanes
from qcompile.lowering.codegen.iteration import serially
from qcompile.lowering.codegen.nest_writer import NestWriter
from qcompile.lowering.codegen.values import Index, Value
from qcompile.lowering.cpu.emitter import UNROLLED_STEPS, CpuEmitter
from qcompile.lowering.cpu.pieces import FORMULA_COST
from qcompile.lowering.loops.nests import SHORT_LOOP
from qcompile.lowering.loops.scalar import (
    Apply,
    Branch,
    Fetched,
    Load,
    Reduction,
    Scalar,
    Segment,
    long_formulas,
    walk,
)

# Loops over at most this many elements stay within one thread.
_GRAIN = 4096
_TYPICAL_SEGMENT = 16
_MOST_UNROLLED_OPS = 8
_SHORTEST_RUN = 32


@dataclass(frozen=True)
class CpuNestWriter(NestWriter):
    emitter: CpuEmitter
    typical: Substitution = field(kw_only=True)

    @property
    def lanes(self) -> int:
        width = self.emitter.function.intrinsics.vector_bytes
        if any(isinstance(item, Segment) for item in walk(self.nest.value)):
            return 2 * width  # eight registers of sums for each pass over the indices
        # Several registers hide the latency of a long formula, or of each step of a reduction.
        steps = max((reduction_steps(self.nest.value, x) for x in self.nest.loops[-1:]), default=1)
        registers = 4 if steps > UNROLLED_STEPS else 2 if steps > SHORT_LOOP or self.formulas else 0
        return max(natural_lanes(self.nest.value, width), registers * width // F32.itemsize)

    @property
    def formulas(self) -> int:
        return sum(long_formulas(self.nest.value, loop) for loop in self.nest.loops[-1:])

    @property
    def widest_bytes(self) -> int:
        """Of the elements that stream through the innermost loop."""
        value, inner = self.nest.value, set(self.nest.loops[-1:])
        loads = (x for x in walk(value) if isinstance(x, Load) and inner & x.symbols)
        return max(x.dtype.itemsize for x in (value, *loads))

    def unrolled(self, most: int, inner: Loop) -> int:
        """A long body hides its loop's cost by itself."""
        steps = sum(isinstance(x, Apply) and inner in x.symbols for x in walk(self.nest.value))
        return 1 if steps > _MOST_UNROLLED_OPS or reduces(self.nest.value, inner) else most

    def where_it_fits(
        self, margins: Sequence[Dim], fast: Callable[[], object], plain: Callable[[], object]
    ) -> None:
        """Runs `fast` where no margin is negative, deciding at run time if the sizes are
        symbolic.
        """
        tests = [self.index(margin) >= 0 for margin in margins if not is_nonnegative(margin)]
        if not tests:
            fast()
            return

        def guarded(write: Callable[[], object]) -> None:
            with self.emitter.guarded():
                write()

        sides = (partial(guarded, x) for x in (fast, plain))
        self.emitter.code.either(reduce(Value.__and__, tests), *sides)

    def block_start(self, blocks: Loop, size: int, loop: Loop) -> Value:
        """The last block overlaps the one before it, so every block is whole."""
        return self.index(blocks.value * size).at_most(self.emitter.index(loop.extent - size))

    @contextmanager
    def over(self, loops: Sequence[Loop], elements: Dim) -> Iterator[None]:
        """Runs the outer loops, each step of which covers this many elements."""
        shared = [loop for loop in loops if loop not in self.nest.ordered]
        while shared and isinstance(grain := elements * shared[-1].extent, int) and grain <= _GRAIN:
            elements = grain
            shared.pop()
        with (
            self.emitter.shared_out(shared),
            serially(self.emitter, [x for x in loops if x not in shared]),
        ):
            yield

    @contextmanager
    def runs(
        self, outer: Sequence[Loop], inner: Loop, weight: int = 1
    ) -> Iterator[tuple[Index, Index]]:
        """Gives the start and length of each run of the inner loop; a long one is cut to share
        it.
        """
        weight += self.formulas * FORMULA_COST // self.widest_bytes
        chunk = max(4 * _GRAIN // (weight * self.widest_bytes), self._shortest_chunk)
        others = product([loop.extent for loop in outer if loop not in self.nest.ordered])
        is_brief = isinstance(inner.extent, int) and inner.extent < 2 * chunk
        if (
            is_brief
            or reduces_rows(self.nest.value, inner)
            or (isinstance(others, int) and others >= 64)
        ):
            with self.over(outer, inner.extent * weight):
                yield 0, self.emitter.index(inner.extent)
            return
        chunks = self.new_loop(maximum(floor_divide(inner.extent, chunk), 1))
        # In the order of memory, a thread keeps the part that it had in the kernel before. But each
        # run of the last loop costs a division, so a loop of one step goes first.
        is_cut = self.typical.integer(chunks.extent) > 1
        with self.over([*outer, chunks] if is_cut else [chunks, *outer], 4 * _GRAIN):
            start = self.index(chunks.value * chunk)
            rest = self.emitter.index(inner.extent) - start
            yield start, (rest < 2 * chunk).select(rest, chunk)

    @property
    def _shortest_chunk(self) -> int:
        return max(self.lanes, _SHORTEST_RUN)

    def shortest_run(self, inner: Loop) -> int:
        """Of those that `runs` gives, as a nest is written only where it is not empty."""
        return min(math.gcd(*terms_of(inner.extent).values()), self._shortest_chunk)

    def indexed_loads(self) -> list[tuple[Load, Fetched]]:
        """The loads through exactly one index tensor, unless a branch may guard them."""
        items = list(walk(self.nest.value))
        if any(isinstance(item, Branch | Reduction | Segment) for item in items):
            return []
        found = (
            (x, [a for a in atoms_of(x.offset) if isinstance(a, Fetched)])
            for x in items
            if isinstance(x, Load)
        )
        return [(load, indices[0]) for load, indices in found if len(indices) == 1]


def reduces(value: Scalar, loop: Loop) -> bool:
    return reduction_steps(value, loop) > 1


def reduces_rows(value: Scalar, loop: Loop) -> bool:
    """Whether all steps of the loop share a reduction, which each part of it would repeat."""
    return any(isinstance(x, Reduction) and loop not in x.symbols for x in walk(value))


def reduction_steps(value: Scalar, loop: Loop) -> int:
    """About how many elements are read for each step of the loop."""
    sums = (x for x in walk(value) if isinstance(x, Reduction | Segment) and loop in x.symbols)
    sizes = (product(x.dims) if isinstance(x, Reduction) else _TYPICAL_SEGMENT for x in sums)
    return max((max(size, 2) if isinstance(size, int) else 64 for size in sizes), default=1)
