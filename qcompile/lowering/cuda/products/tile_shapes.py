"""Chooses the shape of a product's tiles, so that small products too fill the GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qcompile.ir import build
from qcompile.ir.arithmetic import ceil_divide, choose, interval
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, Substitution
from qcompile.ir.types import TensorType
from qcompile.lowering.cuda.fragments import MULTIPROCESSORS, WARPS

# Below this many bytes in a sum, a second launch would cost more than a split saves.
_SHORTEST_SPLIT_SUM, _MOST_SPLITS = 4096, 16


class Extents(NamedTuple):
    batch: Dim
    rows: Dim
    columns: Dim


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int  # the bytes of each row that a stage holds
    # How many warps lie down the rows and across the columns. The others share each sum.
    down: int = 1
    across: int = 1

    @property
    def deep(self) -> int:
        return WARPS // (self.down * self.across)

    def blocks(self, extents: Extents) -> Dim:
        batch, rows, columns = extents
        return batch * ceil_divide(rows, self.rows) * ceil_divide(columns, self.columns)


def _fitting(tiles: Sequence[Tile], extents: Extents) -> list[Tile]:
    """Those that would not be half empty."""
    rows, columns = (interval(x)[1] for x in extents[1:])
    last = tiles[-1]
    return [
        x
        for x in tiles
        if (x.rows < 2 * rows or x.rows == last.rows)
        and (x.columns < 2 * columns or x.columns == last.columns)
    ]


def best_tile(tiles: Sequence[Tile], extents: Extents, typical: Substitution) -> Tile:
    """The largest that gives each multiprocessor a block. The tiles go from large to small."""
    sizes = Extents(*map(typical.integer, extents))
    fitting = _fitting(tiles, sizes)
    filling = (x for x in fitting if typical.integer(x.blocks(sizes)) >= MULTIPROCESSORS)
    return next(filling, fitting[-1])


def tiles_for(
    tiles: Sequence[Tile], extents: Extents, typical: Substitution, work: Dim
) -> Iterator[tuple[Tile, Dim]]:
    """Each tile that a call may use, with a size that is zero unless it does.

    Symbolic sizes get a large, a middle and a small one, of which one suits the example.
    """
    chosen = [best := best_tile(tiles, extents, typical)]
    if not all(isinstance(x, int) for x in extents):
        chosen = _fitting(tiles, extents)
    if len(fitting := chosen) > 3:
        places = [0] * isinstance(extents.columns, int) + [
            (len(fitting) - 1) // 3,
            len(fitting) - 2,
        ]
        own = fitting.index(best)
        places[min(range(len(places)), key=lambda at: abs(places[at] - own))] = own
        chosen = [fitting[at] for at in places]
    for tile in chosen:
        spare = tile.blocks(extents) - MULTIPROCESSORS
        spare = choose(2 * extents.rows - tile.rows - 1, spare, -1)
        own_work, work = (
            (work, 0) if tile is chosen[-1] else (choose(spare, work, 0), choose(spare, 0, work))
        )
        if own_work != 0:
            yield tile, own_work


def split_count(blocks: Dim, sum_bytes: Dim) -> int:
    """Into how many runs to cut each sum, where even the smallest tiles leave the GPU half idle."""
    if not (isinstance(blocks, int) and isinstance(sum_bytes, int)):
        return 1
    is_wanted = 0 < 2 * blocks <= MULTIPROCESSORS and sum_bytes >= _SHORTEST_SPLIT_SUM
    return min(-(-MULTIPROCESSORS // blocks), _MOST_SPLITS) if is_wanted else 1


def in_splits(product: Node, splits: int, make: Callable[[TensorType], Node]) -> Node:
    """A second kernel adds the runs' sums, in a fixed order, and takes over the epilogue."""
    if splits == 1:
        return make(product.type)
    parts = make(TensorType(product.dtype, (splits, *product.shape)))
    return build.reshape(build.reduce("add", parts, [0]), product.shape)
