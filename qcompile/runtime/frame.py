"""The two tables of 64-bit words through which a program is called.

`qcompile_sizes(sizes, stage)` works on the size table, and `qcompile_run(call, stage)` on the
call table. Either reports a failure by writing its number, counted from 1, to `STATUS`.
Saved models depend on every slot here; `docs/artifacts.md` specifies them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

STATUS = 0
# The size table: then the given sizes, and the sections that `Layout` describes.
GIVEN_SIZES = 1
# The call table: then the addresses of the inputs, of the outputs and of each stage's arena.
BAD_INDEX, BAD_AXIS_SIZE, PARALLEL, THREAD_NUMBER, THREADS, WEIGHTS, SIZES = range(1, 8)
TIMERS, INPUTS = 8, 9
# CUDA has no pool. Its kernels report to three words of the device's memory, laid out like these.
STREAM, FLAG = PARALLEL, THREAD_NUMBER
WEIGHT_TABLE = THREADS  # the host's copy of the table that heads the weights


@dataclass(frozen=True)
class Failure:
    kind: Literal["size", "value", "input", "index", "empty"]
    text: str
    slot: int | None = None  # for the kind "input": the given size that is wrong


@dataclass(frozen=True)
class Layout:
    """How many words each section has."""

    given: int
    symbols: tuple[str, ...]
    results: int  # each symbolic dimension of each output, then each size that is an output
    stages: int
    scratch: int  # for the code's own use, such as the offsets of the tensors in the arenas
    inputs: int
    output_shapes: tuple[tuple[int | None, ...], ...]
    in_place: tuple[
        tuple[int, int], ...
    ]  # outputs that need no memory, with the input that each changes

    @property
    def symbols_slot(self) -> int:
        return GIVEN_SIZES + self.given

    @property
    def results_slot(self) -> int:
        return self.symbols_slot + len(self.symbols)

    @property
    def arena_bytes_slot(self) -> int:
        return self.results_slot + self.results

    @property
    def scratch_slot(self) -> int:
        return self.arena_bytes_slot + 1

    @property
    def size_words(self) -> int:
        return self.scratch_slot + self.scratch

    @property
    def outputs_slot(self) -> int:
        return INPUTS + self.inputs

    @property
    def arenas_slot(self) -> int:
        return self.outputs_slot + len(self.output_shapes)
