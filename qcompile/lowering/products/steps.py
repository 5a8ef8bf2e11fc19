"""The inner loops of a product: from some rows of data and a block of weights to their sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import I32, I64
from qcompile.lowering.emit import Emitter
from qcompile.lowering.fusion import without_reshapes
from qcompile.lowering.products.microkernels import WORD, add_pairs, byte_pairs
from qcompile.lowering.products.product import ROW_SHIFT, Axis, Product
from qcompile.lowering.tir import Index, Memory, Value, Variable, unsigned_divided

Tile = list[list[Variable]]


@dataclass(frozen=True)
class Block:
    """Some rows by some panels."""

    start_of: Callable[[Index], Value]  # a row's offset in the data; past the end, the last row's
    rows: Value
    first_panel: Value  # counted over all batches
    panels: Index
    most_panels: int
    sums: Memory
    stage: Value  # which tile of rows is the first here
    stages: int  # over how many tiles the next block is fetched; 0 if it is left to the hardware

    def prefetcher(
        self, weights: Memory, first: Value, size: Value, tile: Index = 0
    ) -> Callable[[Value], None]:
        """Each of the first tiles fetches its share of the panel that lies one block on.

        Call the result with the bytes of this panel that are done.
        """
        if not self.stages:
            return lambda _: None
        stage = (self.stage + tile).at_most(self.stages - 1)
        start = first + size * self.most_panels + stage * unsigned_divided(size, self.stages)
        return lambda done: weights.prefetch(start + unsigned_divided(done, self.stages), level=2)


class Steps:
    """One tile of registers for each panel, over windows that are read in place."""

    def __init__(self, emitter: Emitter, node: Node, row_count: Dim) -> None:
        assert isinstance(node.op, Product)
        self.emitter, self.code, self.node = emitter, emitter.code, node
        self.op, self.kernel = node.op, node.op.kernel
        self.data, self.weights, *self.tables = (
            emitter.routine.memory(without_reshapes(x)) for x in node.inputs
        )
        self.step_bytes = self.kernel.columns * WORD
        self.rows = self.tile_rows = _tile_rows(self.kernel.rows, row_count)

    def multiply(self, block: Block) -> None:
        starts = [block.start_of(row) for row in range(self.rows)]
        zero = self.code.constant(0, self.kernel.sums).spread(self.kernel.lanes)
        with self.code.loop(block.panels) as panel:
            tile = [[Variable(self.code, zero) for _ in range(self.kernel.vectors)] for _ in starts]
            self.accumulate(tile, starts, block, block.first_panel + panel)
            self.keep(tile, block, 0, panel)

    def accumulate(self, tile: Tile, starts: Sequence[Value], block: Block, panel: Value) -> None:
        op, index = self.op, self.emitter.index
        size = self.emitter.index_value(op.words * self.step_bytes)
        first, pitch = panel * size, index(self.step_bytes)
        if not op.in_panels:
            place = panel - unsigned_divided(panel, index(op.panels)) * index(op.panels)
            first, pitch = (
                (panel - place) * size + place * self.step_bytes,
                index(op.panels * self.step_bytes),
            )
        prefetch = block.prefetcher(self.weights, first, size)
        with self.walk((*op.taps, (ceil_divide(op.run, self.kernel.depth), self.kernel.depth))) as (
            number,
            offset,
        ):
            if op.in_panels:
                prefetch(number * self.step_bytes)
            self.step(
                tile,
                self.data,
                [start + offset for start in starts],
                self.vectors(self.weights, first + number * pitch),
            )

    @contextmanager
    def walk(self, axes: Sequence[Axis]) -> Iterator[tuple[Value, Value]]:
        """Gives the number of each step, and its offset in the data."""
        index = self.emitter.index
        with ExitStack() as loops:
            offset, number = self.code.constant(0), self.code.constant(0)
            for extent, stride in axes:
                if extent != 1:
                    at = loops.enter_context(self.code.loop(index(extent)))
                    offset += at * index(stride * self.kernel.data.itemsize)
                    number = number * index(extent) + at
            yield number, offset

    def word(self, memory: Memory, offset: Value) -> Value:
        return memory.load(offset, I32).spread(self.kernel.lanes).bits_as(self.kernel.data)

    def vectors(self, memory: Memory, offset: Value) -> list[Value]:
        kernel = self.kernel
        return [
            memory.load(
                offset + at * kernel.lanes * WORD, kernel.weights, kernel.lanes * kernel.depth
            )
            for at in range(kernel.vectors)
        ]

    def step(
        self, tile: Tile, memory: Memory, offsets: Sequence[Value], vectors: list[Value]
    ) -> None:
        for row, offset in zip(tile, offsets, strict=True):
            word = self.word(memory, offset)
            for variable, vector in zip(row, vectors, strict=True):
                variable.set(self.kernel.step(variable.get(), word, vector))

    def place(self, block: Block, row: Index, panel: Value, vector: int) -> Value:
        """Of a vector of sums."""
        return (
            panel + row * block.most_panels
        ) * self.step_bytes + vector * self.kernel.lanes * WORD

    def keep(self, tile: Tile, block: Block, first_row: Index, panel: Value) -> None:
        for row, variables in enumerate(tile):
            for vector, variable in enumerate(variables):
                block.sums.store(self.place(block, first_row + row, panel, vector), variable.get())


def _tile_rows(most: int, count: Dim) -> int:
    """A shorter tile loads more for each multiply, but may leave fewer rows idle."""
    if not isinstance(count, int):
        return most
    heights = range(most, max(most - 3, min(most - 1, 2)), -1)
    return min(count, min(heights, key=lambda rows: -(-count // rows) * (rows + 0.75)))


class PairedSteps(Steps):
    """Follows the lists that `pairing` made."""

    def accumulate(self, tile: Tile, starts: Sequence[Value], block: Block, panel: Value) -> None:
        code, size = self.code, self.step_bytes
        first, pairs, singles = (
            self.tables[1].load((panel * 3 + at) * WORD, I32).to(I64) for at in range(3)
        )
        prefetch = block.prefetcher(self.weights, first * size, (pairs * 2 + singles) * size)
        with code.loop(pairs, first, 2) as step:
            prefetch((step - first) * size)
            both = [
                (self._offset(step + at), self.vectors(self.weights, (step + at) * size))
                for at in (0, 1)
            ]
            for row, start in zip(tile, starts, strict=True):
                words = [self.word(self.data, start + offset) for offset, _ in both]
                for at, variable in enumerate(row):
                    one, other = (
                        byte_pairs(word, vectors[at])
                        for word, (_, vectors) in zip(words, both, strict=True)
                    )
                    variable.set(add_pairs(variable.get(), one + other))
        with code.loop(singles, first + pairs * 2) as step:
            prefetch((step - first) * size)
            offset = self._offset(step)
            self.step(
                tile,
                self.data,
                [start + offset for start in starts],
                self.vectors(self.weights, step * size),
            )

    def _offset(self, step: Value) -> Value:
        dtype, taps = self.node.inputs[2].dtype, self.op.taps
        offset = self.tables[0].load(step * dtype.itemsize, dtype).to(I64)
        if taps and taps[0][0] != 1 and not isinstance(pitch := taps[0][1], int):
            offset += (offset >> ROW_SHIFT) * self.emitter.index_value(pitch - (1 << ROW_SHIFT))
        return offset
