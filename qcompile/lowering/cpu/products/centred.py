"""Multiplies codes as bytes where both operands have zero points, as two activations do.

`sum((x - a) * (w - b))` is `sum(x * w) - a * sum(w) - b * sum(x - a)`.
"""

from __future__ import annotations

import math

from qcompile.ir import build, ops
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.parameters import varying_axes
from qcompile.ir.types import I8, I16, I32, U8, DType
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route

# With fewer of either, the two sums take more time than the bytes save.
_FEWEST_ROWS = _FEWEST_COLUMNS = 16


class CentredRoute(Route):
    def __init__(self, products: TiledRoute) -> None:
        self._products = products
        self.name, self.least_cost = f"{products.name}, two activations", products.least_cost * 1.2

    def accepts(self, problem: Problem) -> bool:
        if not isinstance(problem.node.op, ops.MatMul) or problem.known is not None:
            return False
        rank = problem.node.rank
        return _is_centred(problem.data, rank - 1) and _is_centred(problem.weights, rank - 2)

    def cost(self, problem: Problem) -> float:
        rows, columns = map(problem.typical, problem.node.shape[-2:])
        repays = rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS
        return self.least_cost if repays else math.inf

    def pack(self, problem: Problem) -> Node:
        kernel, rank = self._products.kernel, problem.node.rank
        (x, a), (w, b) = _as(problem.data, kernel.data), _as(problem.weights, kernel.weights)
        sums = self._products.pack(Problem(problem.node.with_inputs(x, w), problem.shared))
        for zero, factors, axis in (
            (a, build.cast(w, I32), rank - 2),
            (b, build.math("sub", build.cast(x, I32), a), rank - 1),
        ):
            if (known := build.value_of(zero)) is None or known.any():
                totals = build.reduce("add", factors, [axis])
                sums = build.math("sub", sums, build.math("mul", zero, totals))
        return sums


def _is_centred(operand: Node, summed: int) -> bool:
    if operand.op != ops.Math("sub") or operand.inputs[0].op != ops.Cast(I16):
        return False
    (codes,), zero = operand.inputs[0].inputs, operand.inputs[1]
    is_whole = codes.dtype in (U8, I8) and codes.shape == operand.shape
    return is_whole and summed not in varying_axes(zero)


def _as(operand: Node, dtype: DType) -> tuple[Node, Node]:
    """Its codes in this dtype, and their zero point."""
    (codes,), zero = operand.inputs[0].inputs, build.cast(operand.inputs[1], I32)
    if codes.dtype != dtype:
        codes = ops.Bitcast(dtype)(build.math("xor", codes, 128 if codes.dtype == U8 else -128))
        zero = build.math("add", zero, 128 if dtype == U8 else -128)
    return codes, precomputed(zero)
