"""Shared memory: its layouts, and the pipeline of copies that fills it ahead of the products."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from qcompile.ir.types import I32
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Index, Value
from qcompile.lowering.cuda.code import DeviceCode
from qcompile.lowering.cuda.fragments import CHUNK, narrow, rolled_loop

# Every GPU since sm_80 has room for two blocks with the first, and for one with the second.
SHARED_BYTES, MOST_SHARED_BYTES = 48 << 10, 96 << 10
_BANK_BYTES, _MOST_STAGES = 128, 4


@dataclass(frozen=True)
class Lines:
    """Rows of whole 16-byte chunks. One chunk of eight neighbouring rows covers all the banks.

    Where the width is a power of two, each row has its chunks in another order. Other rows are
    padded to an odd number of chunks.
    """

    start: int
    count: int
    width: int

    @property
    def pitch(self) -> int:
        return self.width | CHUNK if self.width & self.width - 1 else self.width

    @property
    def end(self) -> int:
        return self.start + self.count * self.pitch

    def at(self, line: Value, byte: Value, down: int = 0, along: int = 0) -> Value:
        """Where they can, the constant steps become part of the instruction."""
        line, byte = line + down % 8, byte + along % _BANK_BYTES
        if not self.width & self.width - 1:
            span = min(self.width, _BANK_BYTES)
            byte ^= (line * span >> 3) & span - CHUNK
        steps = (down - down % 8) * self.pitch + along - along % _BANK_BYTES
        return line * self.pitch + byte + (self.start + steps)


class Copy(NamedTuple):
    offset: Value
    address: Value
    is_read: Value  # if not, zeros are written


class Shared:
    def __init__(self, code: DeviceCode) -> None:
        self._code = code

    def _loaded(self, name: str, offset: Value, count: int) -> list[Value]:
        words = self._code.registers(count)
        self._code.run(name, words, offset)
        return [words.load(at) for at in range(count)]

    def load(self, offset: Value, count: int) -> list[Value]:
        return self._loaded(f"load_shared_words<{count}>", offset, count)

    def matrices(self, offset: Value, *, transposed: bool = False) -> list[Value]:
        """Four of 8 x 16 bytes. Each lane names a row, and receives a word of each matrix."""
        return self._loaded(f"load_matrices<4, {int(transposed)}>", offset, 4)

    def store(self, offset: Value, values: Sequence[Value]) -> None:
        words = self._code.registers(len(values))
        for at, value in enumerate(values):
            words.store(at, value.bits_as(I32))
        self._code.run(f"share_words<{len(values)}>", words, offset)

    def copy(self, copies: Sequence[Copy], size: int, base: Value | None = None) -> None:
        """Each lies a multiple of its size from `base`, which is given unless it is aligned."""

        def run(name: str) -> None:
            for copy in copies:
                self._code.run(f"{name}<{size}>", *copy)

        if base is None:
            run("copy_async")
        else:
            is_aligned = (base & size - 1).equals(0)
            self._code.either(is_aligned, lambda: run("copy_async"), lambda: run("copy_bytes"))

    def commit(self) -> None:
        self._code.run("commit_copies")

    def wait(self, pending: int = 0) -> None:
        """For every thread's groups of copies, but for the latest few."""
        self._code.run(f"wait_for_copies<{pending}>")
        self._code.barrier()


class Stage(NamedTuple):
    turn: Value
    offset: Value


def stage_count(stage_bytes: int, room: int = SHARED_BYTES) -> int:
    return min(room // stage_bytes, _MOST_STAGES)


@contextmanager
def pipeline(
    code: DeviceCode,
    turns: Index,
    stages: int,
    stage_bytes: int,
    fetch: Callable[[Value, Value], None],
) -> Iterator[Stage]:
    """Gives each turn, and the offset of the stage that `fetch(turn, offset)` filled for it.

    One barrier a turn both shows the newest stage to all threads and frees the oldest.
    """
    shared, ahead, count = Shared(code), stages - 1, narrow(code, turns)

    def start(turn: Value, offset: Value) -> None:
        with code.when(turn < count):
            fetch(turn, offset)
        shared.commit()  # even an empty group, so that the waits can count them

    with rolled_loop(code, ahead) as turn:
        start(turn, turn * stage_bytes)
    reading = Variable(code, narrow(code, 0))
    with rolled_loop(code, count) as turn:
        offset, last = reading.get(), ahead * stage_bytes
        shared.wait(ahead - 1)
        start(turn + ahead, offset.equals(0).select(last, offset - stage_bytes))
        yield Stage(turn, offset)
        reading.set(offset.equals(last).select(0, offset + stage_bytes))
    code.barrier()
