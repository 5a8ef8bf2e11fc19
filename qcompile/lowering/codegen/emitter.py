"""Emits scalar expressions, one element or one vector at a time.

Each value is computed once, in the outermost loop in which it does not change.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from qcompile.ir.arithmetic import Loop, minimum
from qcompile.ir.polynomial import Atom, Dim, Named, Symbol, atoms_of
from qcompile.ir.types import I64
from qcompile.lowering.codegen.indices import emit_atom, emit_polynomial
from qcompile.lowering.codegen.kernel_function import KernelFunction
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.operations import emit_apply
from qcompile.lowering.codegen.summation import REDUCTION_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import U64, Index, Value, joined, register_dtype, shuffle
from qcompile.lowering.loops.nests import stride
from qcompile.lowering.loops.scalar import (
    Apply,
    Branch,
    Checked,
    Coordinate,
    Fetched,
    Literal,
    Load,
    Reduction,
    Rewrite,
    Scalar,
    Segment,
    walk,
)

# Strides at which one or a few whole loads, and a shuffle, fill a vector.
VECTOR_STRIDES = (0, 1, -1, 2, 3, 4)
_ROWS_AHEAD, _LINE_BYTES = 16, 64
_Result = TypeVar("_Result")


@dataclass
class _Scope:
    block: list[Any]
    loops: Mapping[Loop, tuple[Index, int]]  # the first coordinate, and the number of lanes
    guarded: bool = False  # what is inside may be invalid outside
    known: dict[Hashable, Any] = field(default_factory=dict)


def is_vectorizable(value: Scalar, loop: Loop, strides: tuple[int, ...] = VECTOR_STRIDES) -> bool:
    """Whether neighbouring steps of the loop read neighbouring elements, and branch alike."""
    for item in walk(value):
        if isinstance(item, Scalar) and loop in item.symbols:
            if isinstance(item, Load) and stride(item.offset, loop) not in strides:
                return False
            if isinstance(item, Branch) and stride(item.test, loop) != 0:
                return False
    return True


def natural_lanes(value: Scalar, vector_bytes: int) -> int:
    """A full register of the narrowest values."""
    return vector_bytes // min(
        x.dtype.itemsize for x in walk(value) if isinstance(x, Scalar) and (x is value or x.symbols)
    )


class Emitter(ABC):
    def __init__(self, function: KernelFunction) -> None:
        self.function, self.code = function, function.code
        self._scopes = [_Scope(self.code.top, {})]

    @abstractmethod
    def shared_out(self, loops: Sequence[Loop]) -> AbstractContextManager[None]:
        """Runs this piece's share of the loops, taken as one long loop."""

    @abstractmethod
    def _reduction(self, reduction: Reduction) -> Value: ...

    @contextmanager
    def at(self, loop: Loop, start: Index, lanes: int = 1) -> Iterator[None]:
        """Sets a coordinate; with lanes, to that many neighbouring values at once."""
        with self._scope(_Scope(self.code.block, {loop: (start, lanes)})):
            yield

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Nothing is hoisted out of this block."""
        with self._scope(_Scope(self.code.block, {}, guarded=True)):
            yield

    @contextmanager
    def _scope(self, scope: _Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    def once(
        self, key: Hashable, symbols: frozenset[Symbol], emit: Callable[[], _Result]
    ) -> _Result:
        """Emits, or finds, something that depends on these symbols alone."""
        home = None
        for depth in reversed(range(len(self._scopes))):
            scope = self._scopes[depth]
            if key in scope.known:
                found: _Result = scope.known[key]
                return found
            depends = not symbols.isdisjoint(scope.loops)
            if home is None and (depends or scope.guarded):
                home = depth
            if depends:
                break
        scopes, self._scopes = self._scopes, self._scopes[: (home or 0) + 1]
        with self.code.writing_to(self._scopes[-1].block):
            result = self._scopes[-1].known[key] = emit()
        self._scopes = scopes
        return result

    def _binding(self, loop: Loop) -> tuple[Index, int]:
        return next(scope.loops[loop] for scope in reversed(self._scopes) if loop in scope.loops)

    def _vector_loop(self, value: Scalar) -> tuple[Loop, Index, int] | None:
        for loop in value.symbols:
            if isinstance(loop, Loop) and (binding := self._binding(loop))[1] > 1:
                return loop, *binding
        return None

    def index(self, dim: Dim) -> Index:
        """At the first lane."""
        return emit_polynomial(dim, self._atom)

    def index_value(self, dim: Dim) -> Value:
        """As `index`, but a value even where it is constant."""
        return self.code.value(self.index(dim))

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Loop):
            return self._binding(atom)[0]
        if isinstance(atom, Symbol | Named):
            return self.function.argument(atom.value)
        if isinstance(atom, Fetched):
            return self.value(atom.scalar)
        return self.once(atom, atom.symbols, lambda: emit_atom(self.code, atom, self.index))

    def provide(self, scalar: Scalar, value: Value) -> None:
        """Within the innermost scope, the scalar has this value."""
        self._scopes[-1].known[scalar.key] = value

    def value(self, scalar: Scalar) -> Value:
        """A vector only if the scalar depends on a loop that has lanes."""
        if isinstance(scalar, Literal):
            bits = scalar.value.view(register_dtype(scalar.dtype))
            return self.code.constant(bits.item(), bits.dtype)
        return self.once(scalar.key, scalar.symbols, lambda: self._emit(scalar))

    def _emit(self, scalar: Scalar) -> Value:
        if isinstance(scalar, Apply):
            return emit_apply(self.function, self.value, scalar)
        if isinstance(scalar, Reduction):
            return self._reduction(scalar)
        if isinstance(scalar, Segment):
            has_bounds_by_lane = any(map(self._vector_loop, scalar.children[:2]))
            return self.lane_by_lane(scalar) if has_bounds_by_lane else self._segment(scalar)
        vector = self._vector_loop(scalar)
        step = stride(scalar.dims[0], vector[0]) if vector else 0
        lanes = vector[2] if vector else 1
        if isinstance(scalar, Load) and step in VECTOR_STRIDES:
            assert isinstance(step, int)
            return self._load(scalar, step, lanes)
        if isinstance(scalar, Branch) and step == 0:
            return self._branch(scalar, lanes)
        if isinstance(scalar, Coordinate) and step is not None:
            first = self.code.value(self.index(scalar.dims[0]))
            return (
                self.code.vector(np.arange(lanes, dtype=I64)) * self.index(step) + first
                if vector
                else first
            )
        if vector is None:
            assert isinstance(scalar, Checked)
            return self._checked(scalar)
        return self.lane_by_lane(scalar)

    def lane_by_lane(self, scalar: Scalar) -> Value:
        vector = self._vector_loop(scalar)
        assert vector is not None
        loop, start, lanes = vector
        elements = []
        for lane in range(lanes):
            with self.at(loop, start + lane):
                elements.append(self.value(scalar))
        return joined(elements)

    def _load(self, load: Load, step: int, lanes: int) -> Value:
        memory, size = self.function.memory(load.buffer), load.dtype.itemsize
        first = self.index(load.offset * size)
        if step in (0, 1):
            return memory.load(first, load.dtype, lanes)
        if step == -1:
            backwards = memory.load(first + (1 - lanes) * size, load.dtype, lanes)
            return shuffle([backwards], range(lanes - 1, -1, -1))
        # The last load ends on the last element that is wanted, so none is read past the end.
        starts = [*range(0, (step - 1) * lanes, lanes), (step - 1) * (lanes - 1)]
        vectors = [memory.load(first + start * size, load.dtype, lanes) for start in starts]
        wanted = range(0, step * lanes, step)
        return shuffle(vectors, [at if at < (step - 1) * lanes else at + step - 1 for at in wanted])

    def _branch(self, branch: Branch, lanes: int) -> Value:
        result = Variable(
            self.code, self.code.constant(0, register_dtype(branch.dtype)).spread(lanes)
        )

        def side(child: Scalar) -> None:
            with self.guarded():
                result.set(self.value(child))

        then, otherwise = branch.children
        self.code.either(
            self.code.value(self.index(branch.test)) >= 0,
            lambda: side(then),
            lambda: side(otherwise),
        )
        return result.get()

    def _checked(self, checked: Checked) -> Value:
        given = self.value(checked.children[0]).to(I64)
        size = self.code.value(self.index(checked.dims[0]))
        if not checked.reports:
            index = (given < 0).select(given + size, given) if checked.wrap else given
            return index.bits_as(U64).at_most((size - 1).bits_as(U64)).bits_as(I64)
        # Branches, not selects: they are predicted, so a plain index costs one fused compare.
        result = Variable(self.code, given)
        with self.code.when((given.bits_as(U64) >= size.bits_as(U64)).call("llvm.expect", False)):
            wrapped = given + size if checked.wrap else given
            result.set(wrapped)
            with self.code.when(wrapped.bits_as(U64) >= size.bits_as(U64)):
                self.function.report_bad_index(checked.check, given, size)
                result.set(self.code.constant(0))
        return result.get()

    def _segment(self, segment: Segment) -> Value:
        (start, stop, body), loop, vector = (
            segment.children,
            segment.loop,
            self._vector_loop(segment),
        )
        lanes = vector[2] if vector else 1
        result = Variable(self.code, self.code.constant(0, segment.dtype).spread(lanes))
        later = Rewrite({loop: minimum(loop.value + _ROWS_AHEAD, loop.extent - 1)})
        picked = [
            x
            for x in walk(body)
            if isinstance(x, Load)
            and any(isinstance(a, Fetched) and loop in a.symbols for a in atoms_of(x.offset))
        ]
        first, sums = (
            self.value(start),
            BlockedSums(self.code, [result], loop.extent, REDUCTION_BLOCK),
        )
        with (
            sums.loop(self.value(stop) - first, first) as row,
            self.at(loop, row),
            self.guarded(),
        ):
            for load in {x.buffer: x for x in picked}.values():
                ahead = self.index_value(later(load.offset) * load.dtype.itemsize)
                size = load.dtype.itemsize * (lanes if vector and vector[0] in load.symbols else 1)
                for line in range(0, size, _LINE_BYTES):
                    self.function.memory(load.buffer).prefetch(ahead + line)
            result.set(result.get() + self.value(body))
        sums.finish()
        return result.get()

    def _sums_of(self, reduction: Reduction, variable: Variable, steps: Dim) -> BlockedSums:
        adding = [variable] if reduction.function == "add" else []
        return BlockedSums(self.code, adding, steps, REDUCTION_BLOCK)
