"""The route for small layers where the byte multiply saturates. `pairing` says why it is exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product
from qcompile.ir.types import I32, I64, Array
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import BytePairs, InstructionSet
from qcompile.lowering.cpu.products.register_tiles import BytePairRoute
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.cpu.products.without_vnni import pairing
from qcompile.lowering.products.geometry import Geometry
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem

# With fewer rows than this, reading the weights takes longer than multiplying by them.
_FEW_ROWS = 12
# A step's offset is kept beside its kernel row where the pitch of a row is symbolic.
_ROW_SHIFT = 24


class PairedRoute(BytePairRoute):
    def __init__(self, isa: InstructionSet, pairs: BytePairs) -> None:
        super().__init__(isa, pairs)
        self.name, self.least_cost = f"{pairs.kernel.name} paired bytes", pairs.paired_cost

    def cost(self, problem: Problem) -> float:
        if problem.typical(product(problem.node.shape[:-1])) < _FEW_ROWS:
            return self.least_cost
        sample = self.sample(problem)
        _, pairs, singles = pairing.arrange(sample).panels.sum(0)
        return float(
            (2 * pairs * self.pairs.paired_cost + singles) / (len(sample) * sample.shape[1])
        )

    def pack(self, problem: Problem) -> Node:
        data, _, geometry = self.operands(problem)
        paired = pairing.arrange(self.panels(problem))
        tables = paired.weights, _word_offsets(geometry)[paired.words], paired.panels
        return self.product(problem, geometry, None, data, *map(build.constant, tables))

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return PairedLoop(emitter, node, self.pairs, self.name)


def _word_offsets(geometry: Geometry) -> Array:
    """Where each word of a sum lies, from the start of its row's data."""
    assert isinstance(geometry.run, int)
    offsets = np.arange(0, geometry.run, WORD)
    for extent, stride in reversed(geometry.taps):
        assert isinstance(extent, int)
        pitch = stride if isinstance(stride, int) else 1 << _ROW_SHIFT
        offsets = (np.arange(extent)[:, None] * pitch + offsets).ravel()
    return offsets.astype(I32 if offsets.max() < 2**31 else np.int64)


class PairedLoop(TileLoop):
    """Follows the lists that `pairing` made."""

    busy_sums = 1  # each panel has a list of its own

    def __init__(self, emitter: CpuEmitter, node: Node, pairs: BytePairs, name: str) -> None:
        super().__init__(emitter, node, pairs.kernel)
        self._pairs, self.name = pairs, name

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
                        self._pairs.multiply(word, vectors[at])
                        for word, (_, vectors) in zip(words, both, strict=True)
                    )
                    variable.set(self._pairs.widen(variable.get(), one + other, 1))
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
        dtype, taps = self.node.inputs[2].dtype, self.geometry.taps
        offset = self.tables[0].load(step * dtype.itemsize, dtype).to(I64)
        if taps and taps[0][0] != 1 and not isinstance(pitch := taps[0][1], int):
            offset += (offset >> _ROW_SHIFT) * self.emitter.index_value(pitch - (1 << _ROW_SHIFT))
        return offset
