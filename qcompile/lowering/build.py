"""From an optimised graph to a program that the runtime can load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qcompile.ir import ops
from qcompile.ir.graph import Graph
from qcompile.ir.polynomial import Substitution
from qcompile.ir.regions import with_own_nodes
from qcompile.ir.verify import size_conditions
from qcompile.lowering.backend import Backend
from qcompile.lowering.codegen.entry.run import RunFunction
from qcompile.lowering.codegen.entry.sizes import sizes_function
from qcompile.lowering.codegen.entry.tables import Tables
from qcompile.lowering.codegen.numbering import Numbering
from qcompile.lowering.cpu.backend import CpuBackend
from qcompile.lowering.cuda.backend import CudaBackend
from qcompile.lowering.kernels.kept import KeptKernels, Store
from qcompile.lowering.kernels.loops import in_turn_if_wide
from qcompile.lowering.kernels.lowerer import Lowerer
from qcompile.lowering.kernels.repeats import Repeats
from qcompile.lowering.planning.description import describe, multiplies_by_source
from qcompile.lowering.planning.kernel import Launch, LoweredKernel
from qcompile.lowering.planning.planner import make_plan
from qcompile.report import Kernel
from qcompile.runtime.program import Program
from qcompile.targets import Target


@dataclass(frozen=True)
class Lowered:
    program: Program
    kernels: list[Kernel]
    arena_bytes: int
    # The distinct native functions, and for each of `kernels` the numbers of those that it runs.
    functions: list[Launch]
    numbers: list[list[int]]
    # For each of `kernels`, how many threads can work on it at the examples' sizes.
    pieces: list[int]


def backend_for(target: Target) -> Backend:
    return CudaBackend(target) if target.is_cuda else CpuBackend(target)


def build_program(
    graph: Graph, backend: Backend, parameter_outputs: Sequence[int], store: Store | None
) -> Lowered:
    # A route restates an op, and with that drops the op's own conditions.
    graph = with_own_nodes(graph).map_graphs(lambda x: replace(x, conditions=size_conditions(x)))
    sources = {node.op for node in graph.all_nodes() if isinstance(node.op, ops.Constant)}
    multiplies = multiplies_by_source(graph)
    graph = graph.map_graphs(lambda x: x.map_nodes(lambda _, node: in_turn_if_wide(node)))
    graph, required = backend.prepare(graph)
    typical = Substitution(graph.hints)
    with backend.linker() as linker:
        numbering = Numbering(linker.add)
        repeats = Repeats(KeptKernels(store, typical) if store else None)
        plan = make_plan(graph, required, Lowerer(backend, typical, numbering, repeats), sources)
        tables, described = Tables(plan), describe(plan, parameter_outputs, multiplies)
        sizes = sizes_function(plan, tables, backend.target)
        run = RunFunction(plan, tables, backend, numbering, [served for _, served in described])
        library = linker.link({"qcompile_sizes": sizes, "qcompile_run": run.function})
        repeats.keep(lambda launch: linker.built(numbering(launch), launch))
    return Lowered(
        Program(backend.target, library, plan.weights.block, tables.layout, tuple(tables.failures)),
        [kernel for kernel, _ in described],
        sum(stage.arena.typical_bytes for stage in plan.stages),
        numbering.functions,
        [[n for x in served for n in run.numbers.get(x, ())] for _, served in described],
        [_most_pieces(served, typical) for _, served in described],
    )


def _most_pieces(kernels: Sequence[LoweredKernel], typical: Substitution) -> int:
    launches = (x for kernel in kernels for x in kernel.launches if typical.integer(x.work))
    return max((typical.integer(x.pieces) for x in launches), default=0)
