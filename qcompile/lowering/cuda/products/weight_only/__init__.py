"""Weight-only layers on 16-bit tensor cores, with the accuracy of float32.

A code less its zero point is exact in 16 bits, and so is a 16-bit model's data. Float32 data is cut
into three bfloat16 limbs that add up to it. So every product is exact, and only the sums round.
"""

from __future__ import annotations

import math

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, F16, F32, I32, U16
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK
from qcompile.lowering.cuda.halves import before_widening
from qcompile.lowering.cuda.products.tile_shapes import Extents, in_splits, split_count
from qcompile.lowering.cuda.products.weight_only.kernels import (
    FEW_ROWS,
    WeightOnly,
    emit_weight_only,
)
from qcompile.lowering.cuda.products.weight_only.steps import (
    STEP,
    arranged,
    can_arrange,
    suits_float16,
)
from qcompile.lowering.products.geometry import padded
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route


class WeightOnlyRoute(Route):
    name, least_cost = "weight-only", 0.5

    def accepts(self, problem: Problem) -> bool:
        return problem.narrow is not None and can_arrange(problem.narrow)

    def pack(self, problem: Problem) -> Node:
        weights, node = problem.narrow, problem.node
        assert weights is not None
        narrow = before_widening(problem.data)
        if narrow is not None and narrow.dtype == F16 and not suits_float16(weights):
            narrow = None
        steps, weights, scales = arranged(weights, BF16 if narrow is None else narrow.dtype)
        layout, terms = steps.layout, steps.count * STEP
        data = padded(problem.data if narrow is None else narrow, 1, terms)
        data = build.reshape(data, (1, *data.shape))
        key = "limbs", problem.data, narrow is None
        data = problem.shared.conversions.setdefault(key, _limbs(data) if narrow is None else data)
        problem.store(data)
        blocks = FEW_ROWS.blocks(Extents(1, *node.shape))
        # A sum adds a term for each group, and with too many it would drift.
        fewest = ceil_divide(terms, layout.group * PRODUCT_BLOCK)
        assert isinstance(fewest, int)
        splits = max(split_count(blocks, terms * layout.form.codes.bits // 8), fewest)
        packed = problem.packed(weights, layout)
        sums = in_splits(node, splits, lambda x: WeightOnly(self, x, steps, splits)(data, packed))
        return sums if scales is None else build.math("mul", sums, build.constant(scales))

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        emit_weight_only(builder, node)


def _limbs(x: Node) -> Node:
    """The bits of three bfloat16s. Infinity and NaN lie in the first alone."""

    def leading(value: Node) -> Node:
        return ops.Bitcast(F32)(build.math("and", ops.Bitcast(I32)(value), -0x10000))

    is_finite = build.math("lt", build.math("abs", x), math.inf)
    first = build.where(build.math("eq", x, x), x, build.scalar(math.nan, F32))
    second = build.where(is_finite, build.math("sub", x, leading(x)), build.scalar(0, F32))
    third = build.math("sub", second, leading(second))
    bits = (build.math("shift_right", ops.Bitcast(I32)(y), 16) for y in (first, second, third))
    return build.concat([build.cast(y, U16) for y in bits], 0)
