"""Integer products on a matrix unit, which loads 16 evenly spaced rows of data at a time."""

from __future__ import annotations

import math
from dataclasses import replace

from qcompile.ir.graph import Node
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.cpu.isa.record import InstructionSet, MatrixUnit, Microkernel
from qcompile.lowering.cpu.products.amx.integer_schedule import MatrixSchedule, Strips, step_bytes
from qcompile.lowering.cpu.products.register_tiles import TiledRoute
from qcompile.lowering.products.geometry import Operands, Product, laid_out
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.products.problem import Problem

# A sum's other work, and a step of any length, take as long as this many terms of VNNI.
_TERMS_FOR_A_SUM, _TERMS_FOR_A_STEP = 28, 5


class MatrixRoute(TiledRoute):
    def __init__(self, isa: InstructionSet) -> None:
        vectors = isa.bytes[0]
        super().__init__(isa, replace(vectors, name="amx", cost=vectors.cost / 16))
        self._vectors_cost = vectors.cost

    def cost(self, problem: Problem) -> float:
        geometry = self.operands(problem).geometry
        terms = max(problem.typical(geometry.words), 1) * WORD
        steps = terms / step_bytes(geometry.run)
        height = Strips(geometry).height
        # A size that varies is mostly larger than a small example, and the unit loses little there.
        rows = height if isinstance(height, int) else MatrixUnit.ROWS
        time = steps * _TERMS_FOR_A_STEP * MatrixUnit.ROWS / max(rows, 1) + _TERMS_FOR_A_SUM
        return self._vectors_cost * time / terms

    def operands(self, problem: Problem) -> Operands:
        """Padded to the longest steps, unless steps of another length divide the runs well."""

        def find() -> Operands:
            operands = laid_out(problem, problem.data.dtype, WORD)
            run, most = operands.geometry.run, MatrixUnit.ROW_BYTES
            if isinstance(run, int) and run / step_bytes(run) <= 1.5 * math.ceil(run / most):
                return operands
            data, weights, geometry = laid_out(problem, problem.data.dtype, most)
            return Operands(data, weights, replace(geometry, depth=WORD))

        return problem.once(self, find)

    def fitted(self, columns: object) -> Microkernel:
        is_narrow = isinstance(columns, int) and columns <= MatrixUnit.COLUMNS
        return replace(self.kernel, vectors=1 if is_narrow else 2)

    def emit(self, builder: KernelBuilder, node: Node) -> None:
        assert isinstance(node.op, Product)
        vectors = self.fitted(node.op.geometry.columns).vectors
        MatrixSchedule(builder, node, self.isa, vectors).write(self.name)
