"""A bfloat16 model's layers, by an instruction that adds two exact products to a float32 sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from qcompile.ir import build
from qcompile.ir.formats import Floats, WeightFormat
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F32, U16
from qcompile.lowering.codegen.values import U32, Value, folded
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.products.register_tiles import (
    TiledRoute,
    packed_weights,
    unpacked_weights,
)
from qcompile.lowering.cpu.products.tile_loop import Block, Tile, TileLoop
from qcompile.lowering.products.geometry import laid_out
from qcompile.lowering.products.halves import before_widening
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.weights.layout import MOST_TERMS

# A subnormal number that is taken for zero loses under 2^-126, times its weight. Within these
# limits, float32 cannot tell all such losses from a sum of `_LEAST_SUM`.
_GREATEST_WEIGHT, _LEAST_SUM = 2.0**16, 2.0**-66
_LEAST_NORMAL_BITS = 0x80


class Bfloat16Route(TiledRoute):
    def accepts(self, problem: Problem) -> bool:
        data, weights = before_widening(problem.data), problem.narrow
        if data is None or data.dtype != BF16 or weights is None:
            return False
        if weights.form != WeightFormat(Floats(BF16)) or weights.terms > MOST_TERMS:
            return False
        sizes = weights.parts[0].view(U16) & 0x7FFF
        is_small = sizes.max() <= np.array(_GREATEST_WEIGHT, BF16).view(U16)
        return bool(is_small and (sizes - np.uint16(1)).min() >= _LEAST_NORMAL_BITS - 1)

    def pack(self, problem: Problem) -> Node:
        data, narrow = before_widening(problem.data), problem.narrow
        assert data is not None and narrow is not None
        halves = Problem(problem.node, problem.shared)
        halves.data, halves.weights = data, build.constant(narrow.parts[0].T)
        data, weights, geometry = laid_out(halves, BF16, self.kernel.k)
        packed = packed_weights(weights, self.fitted(geometry.columns))
        read = partial(unpacked_weights, packed, halves.weights.type)
        problem.shared.packed.append((narrow.nodes[0], read))
        return self.product(halves, geometry, True, data, packed)

    def loop(self, emitter: CpuEmitter, node: Node, variant: Any) -> TileLoop:
        return _Loop(emitter, node, super().loop(emitter, node, variant).kernel)


def _widened_step(sums: Value, data: Value, weights: Value) -> Value:
    words = data.bits_as(U32), weights.bits_as(U32)
    for a, b in [x << 16 for x in words], [x & 0xFFFF0000 for x in words]:
        sums = a.bits_as(F32).call("llvm.fmuladd", b.bits_as(F32), sums)
    return sums


class _Loop(TileLoop):
    busy_sums = 1  # tiny sums are judged by the tile, so a wider one would change their bits

    def accumulate(self, tile: Tile, starts: Sequence[Value], block: Block, panel: Value) -> None:
        """A tile whose sums are all tiny is done again in float32, which has subnormal numbers."""
        super().accumulate(tile, starts, block, panel)
        sums, usual = [x for row in tile for x in row], self.kernel
        sizes = (x.get().bits_as(U32) & 0x7FFFFFFF for x in sums)
        largest = folded(Value.at_least, reduce(Value.at_least, sizes))
        with self.code.when(largest.bits_as(F32) < _LEAST_SUM), self.emitter.guarded():
            for each in sums:
                each.set(self.code.constant(0, F32).spread(each.lanes))
            self.kernel = replace(usual, step=_widened_step)
            super().accumulate(tile, starts, block, panel)
            self.kernel = usual
