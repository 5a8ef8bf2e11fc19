"""Orders the kernels, and gives every tensor a home."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, topological
from qcompile.ir.polynomial import Substitution, Symbol
from qcompile.ir.verify import size_conditions
from qcompile.lowering.arena import Arena, aligned, plan_arena
from qcompile.lowering.cuda.kernels import DeviceKernelBuilder
from qcompile.lowering.cuda.operands import DevicePreparation
from qcompile.lowering.fusion import is_given, without_reshapes
from qcompile.lowering.kernels import KernelBuilder, Lowered
from qcompile.lowering.products.prepare import Preparation, prepare_products
from qcompile.lowering.progress import with_progress
from qcompile.lowering.writes import fuse, in_place_outputs
from qcompile.report import Kernel
from qcompile.targets import Target


@dataclass(frozen=True)
class Stage:
    """Kernels whose sizes are all known before the first runs. A measured size ends a stage."""

    kernels: list[Lowered]
    arena: Arena
    measures: tuple[Symbol, Node] | None


@dataclass(frozen=True)
class Plan:
    graph: Graph
    stages: list[Stage]
    outputs: list[Node]  # for each output of the graph, the node that is written there
    weights: dict[Node, int]  # the offset of each constant
    weight_bytes: int

    @property
    def kernels(self) -> list[Lowered]:
        return [kernel for stage in self.stages for kernel in stage.kernels]

    def described(self, parameter_outputs: Sequence[int]) -> list[tuple[Kernel, list[Lowered]]]:
        """Passes that only prepare indices and sizes, or hand on the parameters of a native
        tensor, are listed with the kernel that they serve."""
        counts = [stage.measures[1] for stage in self.stages if stage.measures]
        parameters = [self.outputs[at] for at in parameter_outputs]
        listed = [kernel for kernel in self.kernels if kernel.result not in parameters]
        kernels: list[tuple[Kernel, list[Lowered]]] = []
        passes, served = list[str](), list[Lowered]()
        numbers: dict[Node, int] = {}
        for kernel in listed:
            node, description = kernel.result, kernel.described()
            served.append(kernel)
            prepares = isinstance(node.op, ops.Positions | ops.LastWriter) or node in counts
            if prepares and node not in self.outputs and kernel is not listed[-1]:
                passes.append("count" if node in counts else node.op.name)
                continue
            before = f"index passes ({', '.join(passes)}); " if passes else ""
            has_parameters = (
                node in self.outputs and self.outputs.index(node) + 1 in parameter_outputs
            )
            after = "; parameters" if has_parameters else ""
            read = {
                numbers[x] for k in served for node in k.fused for x in node.inputs if x in numbers
            }
            numbers |= {k.result: len(kernels) for k in served}
            description = replace(
                description,
                schedule=before + description.schedule + after,
                operands=tuple(sorted(read)),
            )
            kernels.append((description, served))
            passes, served = [], []
        return kernels


def make_plan(graph: Graph, target: Target) -> Plan:
    conditions = size_conditions(graph)
    graph, operands = prepare_products(
        graph, target, DevicePreparation if target.is_cuda else Preparation
    )
    fused = fuse(replace(graph, conditions=conditions), operands)
    graph, stored, in_place = fused.graph, fused.stored, dict(in_place_outputs(fused.graph))
    builder = (DeviceKernelBuilder if target.is_cuda else KernelBuilder)(
        target, stored, Substitution(graph.hints)
    )
    done: set[Node] = set()

    def kernels_for(roots: list[Node]) -> list[Lowered]:
        needed = [node for node in topological(roots, done, fused.earlier) if node in stored]
        done.update(needed)
        return [builder.lower(node) for node in with_progress(needed, len(needed), "scheduling")]

    measured = [(symbol, without_reshapes(node)) for symbol, node in graph.measured_sizes]
    groups = [kernels_for([node]) for _, node in measured]
    outputs: list[Node] = []
    for at, output in enumerate(graph.outputs):
        node = without_reshapes(output)
        is_taken = is_given(node) or node in done or node in outputs
        if is_taken and at not in in_place:  # results are fresh memory
            node = ops.Reshape(node.shape)(node)
            stored.add(node)
        outputs.append(node)
    groups.append(kernels_for(outputs))

    weights: dict[ops.Constant, int] = {}
    offsets: dict[Node, int] = {}
    size = 0
    last_use: dict[Node, tuple[int, int]] = {}
    for stage, kernels in enumerate(groups):
        uses = [
            (step, x)
            for step, k in enumerate(kernels)
            for launch in k.launches
            for x in launch.arguments
        ]
        uses += ((len(kernels), node) for _, node in measured[stage : stage + 1])
        for step, used in uses:
            if isinstance(used, Node):
                last_use[used] = stage, step
                if isinstance(used.op, ops.Constant):
                    if used.op not in weights:
                        weights[used.op], size = size, aligned(size + used.op.value.nbytes)
                    offsets[used] = weights[used.op]
    stages = []
    for stage, kernels in enumerate(groups):
        lifetimes = {}
        for step, kernel in enumerate(kernels):
            if kernel.result not in outputs and not isinstance(kernel.result.op, ops.Write):
                last_stage, last_step = last_use.get(kernel.result, (stage, step))
                lifetimes[kernel.result] = range(
                    step, 1 + (last_step if last_stage == stage else len(kernels))
                )
        arena = plan_arena(lifetimes, Substitution(graph.hints))
        stages.append(Stage(kernels, arena, measured[stage] if stage < len(measured) else None))
    return Plan(graph, stages, outputs, offsets, size)
