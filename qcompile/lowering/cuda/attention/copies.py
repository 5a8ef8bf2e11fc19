"""Brings queries, keys or values into shared memory, as the limbs that tensor cores take."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from qcompile.ir.arithmetic import Loop
from qcompile.ir.types import F32
from qcompile.lowering.codegen.functions import convert
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cuda.attention.operands import Operands, wide
from qcompile.lowering.cuda.code import BLOCK_THREADS
from qcompile.lowering.cuda.fragments import CHUNK, limbs_of, rolled_loop
from qcompile.lowering.cuda.moves.neighbours import as_words
from qcompile.lowering.cuda.shared_memory import Copy, Lines, Shared
from qcompile.lowering.loops.nests import stride
from qcompile.lowering.loops.scalar import Load, Scalar

_RUN = CHUNK // 2  # the terms of a chunk
_MOST_UNROLLED = 4
# Sets the coordinates of a line.
Place = Callable[[Value], AbstractContextManager[None]]


class Staged:
    """Each limb's lines follow those of the one before."""

    def __init__(
        self, x: Operands, scalar: Scalar, loop: Loop, start: int, shape: tuple[int, int, int]
    ) -> None:
        assert x.plan.tiling is not None and isinstance(loop.extent, int)
        self._x, self._scalar, self._loop, self._extent = x, scalar, loop, loop.extent
        self._shared, (self.limbs, self._count, width) = Shared(x.code), shape
        self._lines = Lines(start, self.limbs * self._count, 2 * width)
        self.end, self._padded = self._lines.end, -(-loop.extent // width) * width
        self._is_exact = scalar.dtype == x.plan.tiling.dtype
        is_run = isinstance(scalar, Load) and stride(scalar.offset, loop) == 1
        self._is_copied = self._is_exact and is_run and loop.extent % _RUN == 0

    def fill(self, place: Place, count: Value, left: Value | int = 0) -> None:
        """Lines from `count` on become zeros, whatever memory holds there. Wait before reading."""
        x, each = self._x, self._lines.width // CHUNK
        turns, rest = divmod(self._count * each, BLOCK_THREADS)

        def one(number: Value, is_ragged: bool) -> None:
            line = number / each
            chunk, exists = number - line * each, line < count
            with (
                x.code.when(line < self._count) if is_ragged else nullcontext(),
                x.emitter.guarded(),
                place(exists.select(line, 0)),
            ):
                write = self._copy if self._is_copied else self._convert
                write(line, chunk * CHUNK, chunk * _RUN + left, exists)

        if self._is_copied and turns <= _MOST_UNROLLED:
            for turn in range(turns + bool(rest)):
                one(x.lanes.thread + turn * BLOCK_THREADS, turn == turns)
        else:
            with rolled_loop(x.code, turns + bool(rest)) as number:
                one(x.lanes.thread + number * BLOCK_THREADS, bool(rest))
        self._shared.commit()

    def _copy(self, line: Value, byte: Value, term: Value, exists: Value) -> None:
        x, load = self._x, self._scalar
        assert isinstance(load, Load)
        if self._padded > self._extent:
            exists, term = exists & (term < self._extent), term.at_most(self._extent - _RUN)
        with x.emitter.at(self._loop, wide(term)):
            address = x.function.argument(load.buffer) + x.emitter.index(load.offset * 2)
        self._shared.copy([Copy(self._lines.at(line, byte), address, exists)], CHUNK, address)

    def _convert(self, line: Value, byte: Value, term: Value, exists: Value) -> None:
        elements = self._x.run(self._scalar, self._loop, term, _RUN, self._padded)
        values = [exists.select(value, 0) for value in elements()]
        if self._is_exact:
            self._shared.store(self._lines.at(line, byte), as_words(values))
            return
        reals = [convert(value, self._scalar.dtype, F32) for value in values]
        pairs = [limbs_of(reals[at], reals[at + 1], self.limbs) for at in range(0, _RUN, 2)]
        for limb, words in enumerate(zip(*pairs, strict=True)):
            self._shared.store(self._lines.at(line, byte, limb * self._count), words)

    def matrices(
        self,
        own: tuple[Value, Value],
        limb: int,
        down: int,
        across: int,
        *,
        transposed: bool = False,
    ) -> list[Value]:
        """Of 16 x 16 elements, counted in such squares. `own` is a lane's line and byte in each."""
        offset = self._lines.at(*own, limb * self._count + 16 * down, 2 * CHUNK * across)
        return self._shared.matrices(offset, transposed=transposed)
