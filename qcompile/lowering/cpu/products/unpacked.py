"""A few rows by weights that change from call to call, as attention's keys and values do.

Packing those would cost more than the product, so each is computed where it is multiplied: through
any moves, and from its code if it is quantized.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, floor_divide, maximum
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim, product
from qcompile.ir.types import F32, TensorType
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.emitter import is_vectorizable
from qcompile.lowering.codegen.iteration import in_vectors
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.summation import PRODUCT_BLOCK, BlockedSums
from qcompile.lowering.codegen.values import Value, added_across
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.cpu.pieces import piece_count
from qcompile.lowering.loops.expand import Expander
from qcompile.lowering.planning.kernel import Launch
from qcompile.lowering.products.epilogue import Epilogue
from qcompile.lowering.products.problem import Problem
from qcompile.lowering.products.route import Route, RoutedOp

_MOST_TILE_ROWS = 4
_BLOCK_COLUMNS = 64
_LANES = 8  # on every target, so that the sums have one order
_MOST_ROWS = 8
_TERMS_PER_PIECE = 1 << 16


@dataclass(frozen=True)
class UnpackedMatMul(RoutedOp):
    """[B, M, K] by [B, K, N]. The first is in memory."""

    @property
    def name(self) -> str:
        return "mat_mul"

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(F32, (*operands[0].shape[:2], operands[1].shape[2]))


class UnpackedRoute(Route):
    name, least_cost = "unpacked", 0.75

    def __init__(self, isa: InstructionSet) -> None:
        self._isa = isa

    def accepts(self, problem: Problem) -> bool:
        return problem.has_unpacked_floats

    def cost(self, problem: Problem) -> float:
        rows = problem.node.shape[-2]
        # A model that appends to a cache is mostly called with one token, whatever its example was.
        is_decoding = not isinstance(rows, int) and _is_cache(problem.weights)
        return self.least_cost if is_decoding or problem.typical(rows) <= _MOST_ROWS else math.inf

    def pack(self, problem: Problem) -> Node:
        problem.store(problem.data)
        batched = (
            build.reshape(x, (product(x.shape[:-2]), *x.shape[-2:])) for x in problem.node.inputs
        )
        return build.reshape(UnpackedMatMul(self)(*batched), problem.node.shape)

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        schedule = UnpackedSchedule(CpuEmitter(self._isa), builder.expander, node)
        builder.add(schedule.launch(builder), str(schedule))


def _is_cache(node: Node) -> bool:
    while isinstance(node.op, ops.Move | ops.Elementwise):
        node = node.inputs[0]
    return isinstance(node.op, ops.Write)


def _tile_rows(count: Dim) -> int:
    return -(-count // -(-count // _MOST_TILE_ROWS)) if isinstance(count, int) else _MOST_TILE_ROWS


class UnpackedSchedule:
    def __init__(self, emitter: CpuEmitter, expander: Expander, node: Node) -> None:
        self._function, self._expander, self._node = emitter.function, expander, node
        self._emitter, self._code = emitter, emitter.code
        data, weights = node.inputs
        self._loops = self._batch, self._row, self._column = tuple(map(expander.loop, node.shape))
        self._term, self._rows = expander.loop(data.shape[2]), _tile_rows(node.shape[1])
        self._data = expander.read(data, (self._batch.value, self._row.value, self._term.value))
        self._weight = expander.read(
            weights, (self._batch.value, self._term.value, self._column.value)
        )
        terms = self._term.extent
        self._along_terms = (
            not is_vectorizable(self._weight, self._column, (0, 1))
            and is_vectorizable(self._weight, self._term, (0, 1))
            and isinstance(terms, int)
            and terms % _LANES == 0
        )

    def __str__(self) -> str:
        direction = "terms" if self._along_terms else "columns"
        return f"float, {self._rows} rows by weights read in place along their {direction}"

    def launch(self, builder: KernelBuilder) -> Launch:
        emitter, rows, columns = self._emitter, self._row.extent, self._column.extent
        epilogue = Epilogue(emitter, builder, self._node, self._loops)
        tile = self._expander.loop(ceil_divide(rows, self._rows))
        block = self._expander.loop(maximum(floor_divide(columns, _BLOCK_COLUMNS), 1))
        with emitter.shared_out([self._batch, block, tile]):
            # A tile past the end repeats the last row, and the last block takes what is left.
            last = emitter.index(rows - 1)
            numbers = [
                emitter.index_value(tile.value * self._rows + at).at_most(last)
                for at in range(self._rows)
            ]
            start = emitter.index_value(block.value * _BLOCK_COLUMNS)
            rest = emitter.index(columns) - start
            is_even = isinstance(columns, int) and (
                columns % _BLOCK_COLUMNS == 0 or columns < 2 * _BLOCK_COLUMNS
            )
            count = (
                (columns if columns < 2 * _BLOCK_COLUMNS else _BLOCK_COLUMNS)
                if isinstance(columns, int) and is_even
                else (rest < 2 * _BLOCK_COLUMNS).select(rest, _BLOCK_COLUMNS)
            )

            def finish(lanes: int) -> None:
                multiply = self._by_terms if self._along_terms else self._by_columns
                for number, sums in zip(numbers, multiply(numbers, lanes), strict=True):
                    with emitter.at(self._row, number):
                        epilogue.store(sums)

            lanes = _LANES if self._along_terms else _LANES * (4 if self._rows < 4 else 2)
            in_vectors(emitter, self._column, start, count, lanes, finish)
        size = self._node.type.size
        return self._function.launch(piece_count(size * self._term.extent, _TERMS_PER_PIECE), size)

    def _sums(self, rows: list[Value], lanes: int, step: int) -> list[Value]:
        code, emitter = self._code, self._emitter
        sums = [Variable(code, code.constant(0, F32).spread(lanes)) for _ in rows]
        steps = floor_divide(self._term.extent, step)
        blocked = BlockedSums(code, sums, steps, PRODUCT_BLOCK)
        with (
            blocked.loop(emitter.index(steps), step=step) as term,
            emitter.at(self._term, term, step),
        ):
            weight = emitter.value(self._weight)
            for number, variable in zip(rows, sums, strict=True):
                with emitter.at(self._row, number):
                    variable.set(
                        emitter.value(self._data).call("llvm.fmuladd", weight, variable.get())
                    )
        blocked.finish()
        return [variable.get() for variable in sums]

    def _by_columns(self, rows: list[Value], lanes: int) -> list[Value]:
        return self._sums(rows, lanes, 1)

    def _by_terms(self, rows: list[Value], lanes: int) -> list[Value]:
        """Each column gives a vector of partial sums, and those are then added across."""
        code, emitter, terms = self._code, self._emitter, self._term.extent
        width = (
            32
            if isinstance(terms, int) and terms % 32 == 0 and terms > 128 and len(rows) < 4
            else _LANES
        )
        size = _LANES * F32.itemsize
        partial = emitter.function.scratch(len(rows) * lanes * size)
        first = emitter.index(self._column.value)
        with (
            code.loop(code.opaque(lanes)) as lane,
            emitter.at(self._column, lane + first),
        ):
            for row, sums in enumerate(self._sums(rows, width, width)):
                parts = sums.parts(_LANES)
                partial.store((lane + row * lanes) * size, sum(parts[1:], parts[0]))
        return [
            added_across(
                [
                    partial.load((row * lanes + lane % lanes) * size, F32, _LANES)
                    for lane in range(_LANES)
                ]
            ).part(0, lanes)
            for row in range(len(rows))
        ]
