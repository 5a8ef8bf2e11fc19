"""The inner loops of a product: from some rows of data and a block of weights to their sums."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from qcompile.ir.arithmetic import ceil_divide, interval
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Symbol, product, single_atom
from qcompile.ir.types import I32, I64
from qcompile.ir.views import without_reshapes
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.memory import Memory, Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import Index, Value, joined, register_dtype, unsigned_divided
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import Microkernel
from qcompile.lowering.cpu.products.fetching import fetch_for_few_rows
from qcompile.lowering.products.geometry import Axis, Product
from qcompile.lowering.products.instruction import WORD

Tile = list[list[Variable]]
_FEW_REGISTERS = 16
_STEPS_WORTH_OWN_ADDRESSES = 16


@dataclass(frozen=True)
class Block:
    """Some rows by some panels."""

    start_of: Callable[[Index], Value]  # a row's offset in the data; past the end, the last row's
    first_row: Value
    rows: Value
    first_panel: Value  # counted over all batches
    panels: Index
    most_panels: int
    sums: Memory
    first_tile: Value  # which tile of rows is the first here
    # Over how many tiles the next block is fetched; 0 if it is left to the hardware.
    fetching_tiles: int
    panels_after: Value

    def prefetcher(
        self, weights: Memory, first: Value, size: Value, tile: Index = 0
    ) -> Callable[[Value], None]:
        """Each of the first tiles fetches its share of the panel that lies one block on.

        Call the result with the bytes of this panel that are done.
        """
        if not self.fetching_tiles:
            return lambda _: None
        share = (self.first_tile + tile).at_most(self.fetching_tiles - 1)
        # Past the weights, a page may be unmapped, and then each prefetch walks the page tables.
        ahead = self.panels_after.at_most(self.most_panels)
        start = first + size * ahead + share * unsigned_divided(size, self.fetching_tiles)
        return lambda done: weights.prefetch(
            start + unsigned_divided(done, self.fetching_tiles), level=2
        )


class TileLoop:
    """One tile of registers for each panel, over windows that are read in place."""

    # Whether each weight is read only once, so that blocks of them need not fit a cache.
    streams_weights = False
    # Blocks of weights are wider where each costs work on the rows.
    fewest_block_columns, block_widening = 32, 1
    busy_sums = 8  # vectors of them that keep the multipliers busy
    # What `multiply` wrote: the panels of a tile, and the heights of the tiles for the last rows.
    tile_panels = 1
    lower_heights: Sequence[int] = ()

    def __init__(
        self, emitter: CpuEmitter, node: Node, kernel: Microkernel, *, in_panels: bool = True
    ) -> None:
        """`in_panels` says that the weights are [panel, word, column], and not [word, column]."""
        assert isinstance(node.op, Product)
        self.emitter, self.code, self.node = emitter, emitter.code, node
        self.geometry, self.kernel, self._in_panels = node.op.geometry, kernel, in_panels
        self.data, self.weights, *self.tables = (
            emitter.function.memory(without_reshapes(x)) for x in node.inputs
        )
        self.panels = ceil_divide(self.geometry.columns, kernel.columns)
        self.step_bytes = kernel.columns * kernel.row_bytes
        groups = ceil_divide(self.geometry.row_count, kernel.m)
        self.rows = self.tile_rows = tile_height(kernel.rows // kernel.m, groups) * kernel.m
        self.name = kernel.name
        widest = self._panels_at_once(self.rows) * kernel.columns
        self.fewest_block_columns = max(self.fewest_block_columns, widest)

    @property
    def often_has_one_row(self) -> bool:
        """Whether the rows are one symbolic size, such as a batch or a decoder's new tokens."""
        rows = self.geometry.row_count
        return isinstance(single_atom(rows), Symbol) and interval(rows)[0] <= 1

    def multiply(self, block: Block) -> None:
        """A matmul whose rows vary also has lower tiles, since a short text may leave half idle."""
        if not isinstance(self.geometry.row_count, int) and not self.geometry.interleaved:
            groups = self.rows // self.kernel.m
            lower = {-(-groups * quarters // 4) for quarters in (2, 3)}
            lower.update([1] * self.often_has_one_row)
            self.lower_heights = sorted((x * self.kernel.m for x in lower - {groups}), reverse=True)
        write = partial(self._tiles, block, self.rows)
        for height in self.lower_heights:
            own = partial(self._tiles, block, height)
            write = partial(self.code.either, block.rows <= height, own, write)
        write()

    def _tiles(self, block: Block, height: int) -> None:
        """A low tile takes several panels at once, so that its sums hide a multiply's latency."""
        code, kernel = self.code, self.kernel
        starts = [block.start_of(row) for row in range(height)]
        zero = code.constant(0, kernel.sums).spread(kernel.m * kernel.n)
        together = min(self._panels_at_once(height), block.most_panels)
        if height == self.rows:
            self.tile_panels = together

        def multiply(panel: Value, count: int) -> None:
            tile = [
                [Variable(code, zero) for _ in range(count * kernel.vectors)]
                for _ in starts[:: kernel.m]
            ]
            self.accumulate(tile, starts, block, block.first_panel + panel)
            self.keep(tile, block, 0, panel)

        in_groups(code, block.panels, together, multiply)

    def _panels_at_once(self, height: int) -> int:
        if self.emitter.isa.fetch_streams:  # it fetches as many pages as it can already
            return 1
        return max(self.busy_sums // (height // self.kernel.m * self.kernel.vectors), 1)

    def accumulate(self, tile: Tile, starts: Sequence[Value], block: Block, panel: Value) -> None:
        geometry, index = self.geometry, self.emitter.index
        size = self.emitter.index_value(geometry.words * self.step_bytes)
        first, pitch, apart = panel * size, index(self.step_bytes), size
        if not self._in_panels:
            place = panel - unsigned_divided(panel, index(self.panels)) * index(self.panels)
            first = (panel - place) * size + place * self.step_bytes
            pitch, apart = index(self.panels * self.step_bytes), size.like(self.step_bytes)
        firsts = [first + apart * at for at in range(len(tile[0]) // self.kernel.vectors)]
        prefetch = self._prefetcher(block, first, size, tile)
        run = ceil_divide(geometry.run, geometry.depth), geometry.depth
        sums = BlockedSums(
            self.code, [x for row in tile for x in row], geometry.words, PRODUCT_BLOCK
        )
        with self._steps(run, starts, sums) as (number, offsets):
            prefetch(done := number * pitch)
            vectors = [x for first in firsts for x in self.vectors(self.weights, first + done)]
            self.step(tile, self.data, offsets, vectors)
        sums.finish()

    def _prefetcher(
        self, block: Block, first: Value, size: Value, tile: Tile
    ) -> Callable[[Value], None]:
        """The hardware keeps up with several panels by itself, and a hint would only slow it."""
        if not self._in_panels or len(tile[0]) > self.kernel.vectors:
            return lambda _: None
        if len(tile) > 1 and interval(self.geometry.row_count)[1] > self.rows:
            return block.prefetcher(self.weights, first, size)
        streams = self.emitter.isa.fetch_streams
        return lambda done: fetch_for_few_rows(self.weights, first + done, self.step_bytes, streams)

    @contextmanager
    def _steps(
        self, run: Axis, starts: Sequence[Value], sums: BlockedSums
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Gives the number of each step, and its offset in each row."""
        code, itemsize = self.code, self.kernel.data.itemsize
        may_spill = sums.is_long and self.emitter.isa.registers <= _FEW_REGISTERS
        if not may_spill or interval(run[0])[1] < _STEPS_WORTH_OWN_ADDRESSES:
            with walk(self.emitter, (*self.geometry.taps, run), itemsize, sums) as (number, offset):
                yield number, [start + offset for start in starts]
            return
        count, stride = self.emitter.index(run[0]), self.emitter.index(run[1] * itemsize)
        with (
            walk(self.emitter, self.geometry.taps, itemsize, sums, run[0]) as (tap, offset),
            sums.blocks(code.opaque(count)) as (done, turns),
        ):
            # If LLVM sees that these move together, it gives them one register, loads every row
            # before it changes that register, and so spills the sums at each step.
            first = (tap * count + done).hidden()
            firsts = [(start + offset + done * stride).hidden() for start in starts]
            with code.loop(turns) as step:
                yield first + step, [start + step * stride for start in firsts]

    def walk(self, axes: Sequence[Axis]) -> AbstractContextManager[tuple[Value, Value]]:
        return walk(self.emitter, axes, self.kernel.data.itemsize)

    def word(self, memory: Memory, *offsets: Value) -> Value:
        """The data of one instruction, from where each of its rows lies."""
        kernel = self.kernel
        words = [memory.load(at, I32 if kernel.row_bytes == WORD else I64) for at in offsets]
        whole = joined(words) if kernel.m > 1 else self.emitter.isa.broadcast(words[0], kernel.n)
        return whole.bits_as(register_dtype(kernel.data))

    def vectors(self, memory: Memory, offset: Value) -> list[Value]:
        kernel = self.kernel
        return [
            memory.load(
                offset + at * kernel.n * kernel.row_bytes, kernel.weights, kernel.n * kernel.k
            )
            for at in range(kernel.vectors)
        ]

    def step(
        self, tile: Tile, memory: Memory, offsets: Sequence[Value], vectors: list[Value]
    ) -> None:
        for row, first in zip(tile, range(0, len(offsets), self.kernel.m), strict=True):
            word = self.word(memory, *offsets[first : first + self.kernel.m])
            for variable, vector in zip(row, vectors, strict=True):
                variable.set(self.kernel.step(variable.get(), word, vector))

    def place(self, block: Block, row: Index, panel: Value, vector: int) -> Value:
        """Of a vector of sums."""
        return (panel + row * block.most_panels) * (
            self.kernel.columns * WORD
        ) + vector * self.kernel.n * WORD

    def keep(self, tile: Tile, block: Block, first_row: Index, panel: Value) -> None:
        for group, variables in enumerate(tile):
            for vector, variable in enumerate(variables):
                for row, sums in enumerate(
                    variable.get().parts(self.kernel.n), group * self.kernel.m
                ):
                    block.sums.store(self.place(block, first_row + row, panel, vector), sums)


@contextmanager
def walk(
    emitter: CpuEmitter,
    axes: Sequence[Axis],
    element_bytes: int,
    sums: BlockedSums | None = None,
    terms: Dim = 1,
) -> Iterator[tuple[Value, Value]]:
    """Gives the number of each step, and its offset in the data. A step adds `terms` to `sums`."""
    code, index = emitter.code, emitter.index
    with ExitStack() as loops:
        offset, number = code.constant(0), code.constant(0)
        for axis, (extent, stride) in enumerate(axes, 1):
            if extent != 1:
                inner = product([terms, *(length for length, _ in axes[axis:])])
                loop = partial(sums.loop, inner=inner) if sums else code.loop
                at = loops.enter_context(loop(code.opaque(index(extent))))
                offset += at * index(stride * element_bytes)
                number = number * index(extent) + at
        yield number, offset


def in_groups(code: Code, count: Index, size: int, body: Callable[[Value, int], None]) -> None:
    """`body` takes the first of some steps and their number, which is 1 for those left over."""
    groups = count // size if isinstance(count, int) else unsigned_divided(count, size)
    with code.loop(code.opaque(groups), step=size) as first:
        body(first, size)
    if size > 1 and (isinstance(count, Value) or count % size):
        with code.loop(code.opaque(count - groups * size), groups * size) as step:
            body(step, 1)


def tile_height(most: int, count: Dim) -> int:
    """A shorter tile loads more for each multiply, but may leave fewer rows idle."""
    if not isinstance(count, int):
        return most
    heights = range(most, max(most - 3, min(most - 1, 2)), -1)
    return min(count, min(heights, key=lambda rows: -(-count // rows) * (rows + 0.75)))
