"""Native code with its weights, called on addresses and sizes."""

from __future__ import annotations

import ctypes
import os
import tempfile
import weakref
from _ctypes import dlclose
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from qcompile.errors import ArtifactError, InputError
from qcompile.report import printable
from qcompile.runtime import frame, threads
from qcompile.runtime.frame import Failure, Layout
from qcompile.runtime.memory import Array, Scratch, ScratchPool
from qcompile.targets import Target

_loads = count(1)


@dataclass(frozen=True)
class Program:
    target: Target
    library: bytes
    weights: Array
    layout: Layout
    failures: tuple[Failure, ...]


@dataclass(frozen=True)
class Sizes:
    """A filled size table. With several stages, it is complete only up to the current one."""

    table: array[int]
    arena_bytes: int
    output_shapes: list[tuple[int, ...]]
    size_outputs: list[int]


class Runner:
    """Keeps no state of a call, so any number of threads may call it at once."""

    defers_index_errors = False

    def __init__(self, program: Program, timers: array[int] | None = None) -> None:
        """`timers` add up nanoseconds: one for each kernel of the report, and a spare one."""
        self._timers = timers
        if missing := program.target.missing_here():
            raise ArtifactError(
                f"the model was compiled for {program.target.name}, but this CPU lacks "
                f"{', '.join(missing)}"
            )
        self._program, self._layout = program, program.layout
        self._weights: int = program.weights.ctypes.data
        self._scratch = ScratchPool()
        self._library = library = _load(program.library)
        if not self._keeps_library():
            weakref.finalize(self, dlclose, library._handle).atexit = False
        self._derive, self._run = library.qcompile_sizes, library.qcompile_run
        self._derive.argtypes = self._run.argtypes = [ctypes.c_int64, ctypes.c_int64]

    def _keeps_library(self) -> bool:
        return threads.adopt(self._library)

    def _pool(self) -> Sequence[int]:
        return threads.pool()

    def check_indices(self) -> None:
        """A CPU reports a bad index at once, so none is ever pending."""

    def sizes(self, given: Sequence[int]) -> Sizes:
        table = array("q", bytes(8 * self._layout.size_words))
        table[frame.GIVEN_SIZES : self._layout.symbols_slot] = array("q", given)
        return self._derived(table, 0)

    def _derived(self, table: array[int], stage: int) -> Sizes:
        layout = self._layout
        self._derive(table.buffer_info()[0], stage)
        if table[frame.STATUS]:
            failure = self._program.failures[table[frame.STATUS] - 1]
            known = layout.symbols[: len(layout.symbols) - layout.stages + 1 + stage]
            values = ", ".join(
                f"{name} = {table[slot]}" for slot, name in enumerate(known, layout.symbols_slot)
            )
            found = "" if failure.slot is None else f", not {table[failure.slot]}"
            raise InputError(printable(f"{failure.text}{found} (here {values})"))
        results = iter(table[layout.results_slot : layout.arena_bytes_slot])
        shapes = [
            tuple(next(results) if d is None else d for d in shape)
            for shape in layout.output_shapes
        ]
        return Sizes(table, table[layout.arena_bytes_slot], shapes, list(results))

    def execute(
        self,
        sizes: Sizes,
        buffers: Sequence[Any],
        make_outputs: Callable[[Sizes], list[Any]],
        library: Any,
    ) -> Sizes:
        """`make_outputs` is called once their shapes are known; `library` made the tensors."""
        inputs = list(map(library.address, buffers))
        table, stages = array("q", sizes.table), self._layout.stages
        arenas: list[Scratch] = []
        for stage in range(stages):
            sizes = self._derived(table, stage) if stage else sizes
            arenas.append(self._scratch.take(sizes.arena_bytes))
            is_last = stage == stages - 1
            outputs = (
                list(map(library.address, make_outputs(sizes)))
                if is_last
                else [0] * len(sizes.output_shapes)
            )
            addresses = inputs + outputs + [arena.address for arena in arenas]
            call = self._frame(table.buffer_info()[0], addresses)
            self._run(call.buffer_info()[0], stage)
            if call[frame.STATUS]:
                raise self._index_error(call)
        while arenas:
            self._scratch.give_back(arenas.pop())
        return sizes

    def prepared(self, sizes: Sizes) -> Callable[[Iterable[int]], None]:
        """For a program of one stage: a function of its inputs' and outputs' addresses.

        It does as little as it can, since a large kernel leaves Python's own data out of cache.
        """
        blank = self._frame(
            sizes.table.buffer_info()[0], [0] * (self._layout.arenas_slot - frame.INPUTS)
        )
        run, pool, scratch = self._run, threads.pool, self._scratch
        pool_words = slice(frame.PARALLEL, frame.THREADS + 1)

        def call(addresses: Iterable[int]) -> None:
            words = blank[:]
            words[pool_words] = pool()
            for slot, address in enumerate(addresses, frame.INPUTS):
                words[slot] = address
            if sizes.arena_bytes:
                words[-1] = (arena := scratch.take(sizes.arena_bytes)).address
            run(words.buffer_info()[0], 0)
            if sizes.arena_bytes:
                scratch.give_back(arena)
            if words[frame.STATUS]:
                raise self._index_error(words)

        return call

    def _frame(self, table: int, addresses: list[int]) -> array[int]:
        timers = self._timers.buffer_info()[0] if self._timers else 0
        head = [0, 0, 0, *self._pool(), self._weights, table, timers]
        words = array("q", head + addresses)
        return words + array(
            "q", [0] * (self._layout.arenas_slot + self._layout.stages - len(words))
        )

    def _index_error(self, call: array[int]) -> IndexError:
        failure = self._program.failures[call[frame.STATUS] - 1]
        index, size = call[frame.BAD_INDEX], call[frame.BAD_AXIS_SIZE]
        detail = f": index {index} is out of range for an axis of size {size}"
        return IndexError(printable(failure.text + (detail if failure.kind == "index" else "")))


def _load(code: bytes) -> ctypes.CDLL:
    """From memory if possible, since a machine may have no folder that allows execution."""
    with suppress(OSError), open(os.memfd_create("qcompile"), "wb", buffering=0) as memory:
        memory.write(code)
        # The loader takes a path that it has seen for the same library, so each is spelled anew.
        spelling = f"{next(_loads):b}".replace("0", "//").replace("1", "/.")
        return ctypes.CDLL(f"/proc/self/fd{spelling}/{memory.fileno()}")
    try:
        with tempfile.TemporaryDirectory(prefix="qcompile-") as folder:
            path = Path(folder) / "model.so"
            path.write_bytes(code)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise ArtifactError(
            f"cannot load compiled code: {error}. It needs a C library as new as the one that it "
            "was linked with, and either /proc or a TMPDIR that allows execution."
        ) from None
