"""The kernels of a plan, as the report lists them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qcompile.ir import ops
from qcompile.ir.graph import Fusion, Graph, Node
from qcompile.ir.polynomial import Substitution
from qcompile.ir.types import F32, is_float
from qcompile.lowering.planning.kernel import LoweredKernel
from qcompile.lowering.planning.plan import (
    Conditional,
    Plan,
    Repetition,
    Step,
    flattened,
    kernels_of,
)
from qcompile.lowering.planning.titles import product_of, title_of
from qcompile.report import Kernel

_UNNAMED = ops.Reshape | ops.CheckIndex | ops.Iota | ops.Size | ops.Broadcast


def multiplies_by_source(graph: Graph) -> Counter[str]:
    """At the examples' sizes, before any route pads or transforms. A loop's body counts once."""
    counts, typical = Counter[str](), Substitution(graph.hints)
    for node in graph.all_nodes():
        if isinstance(node.op, ops.Contraction):
            count = node.type.size * node.op.terms(node.inputs[1].type)
        elif isinstance(node.op, ops.Attention):
            count = node.op.multiplies(*(x.type for x in node.inputs))
        else:
            continue
        counts[node.origin.name] += typical.integer(count)
    return counts


def _arithmetic(anchor: Node) -> str:
    data, weights = anchor.inputs[0], anchor.inputs[1:2]
    if not is_float(data.dtype):
        return "integer"
    if (
        isinstance(anchor.op, ops.Attention)
        or not weights
        or not isinstance(weights[0].op, ops.Constant)
    ):
        return "float"
    return "float weights" if weights[0].dtype == F32 else "weight-only"


def _described(kernel: LoweredKernel, multiplies: dict[str, int]) -> Kernel:
    """The first kernel of a source op's product takes all its multiplies."""
    anchor, count = product_of(kernel.fused), 0
    if anchor is not None and anchor.origin.name in multiplies:
        count, multiplies[anchor.origin.name] = multiplies[anchor.origin.name], 0
    names = [node.op.name for node in kernel.fused if not isinstance(node.op, _UNNAMED)]
    main = [x.origin for x in kernel.fused if x.op.fusion in (Fusion.PRODUCT, Fusion.REDUCTION)]
    origins = [*main, *(node.origin for node in reversed(kernel.fused))]
    return Kernel(
        "+".join(dict.fromkeys(names)) or "copy",
        "; ".join(dict.fromkeys(kernel.schedules)) or "nothing to write",
        ", ".join(str(x.type) for x in kernel.results),
        next((x.module for x in origins if x.module), origins[0].location),
        (),
        tuple(dict.fromkeys(node.origin.name for node in kernel.fused)),
        title_of(kernel.fused, multiplies),
        "" if anchor is None else _arithmetic(anchor),
        count,
    )


def _places(step: Step) -> list[str]:
    if isinstance(step, Conditional):
        return ["in the then branch", "in the else branch"]
    if isinstance(step, Repetition):
        return ["in a loop", "after a loop"]
    return [f"in expert {at}" for at, _ in enumerate(step.node.op.regions)]


def _branches(plan: Plan) -> dict[LoweredKernel, str]:
    """The innermost region of each kernel that is in one."""
    return {
        kernel: f"; {place}"
        for step in flattened(plan.steps)
        if not isinstance(step, LoweredKernel)
        for place, arm in zip(_places(step), step.arms, strict=True)
        for kernel in kernels_of(arm.steps)
    }


def describe(
    plan: Plan, parameter_outputs: Sequence[int], multiplies: Mapping[str, int]
) -> list[tuple[Kernel, list[LoweredKernel]]]:
    """Passes that only prepare indices and sizes, or hand on the parameters of a native
    tensor, are listed with the kernel that they serve."""
    counts = {stage.measures[1] for stage in plan.stages if stage.measures}
    outputs = {node: at for at, node in reversed(list(enumerate(plan.outputs)))}
    parameters, branches = [plan.outputs[at] for at in parameter_outputs], _branches(plan)
    listed = [kernel for kernel in kernels_of(plan.steps) if kernel.node not in parameters]
    kernels: list[tuple[Kernel, list[LoweredKernel]]] = []
    passes, served = list[str](), list[LoweredKernel]()
    writers: dict[Node, set[int]] = {}
    uncounted = dict(multiplies)

    def owner(node: Node) -> Node:
        return plan.aliases.home(node) if node in plan.aliases else node

    for kernel in listed:
        node, description = kernel.node, _described(kernel, uncounted)
        served.append(kernel)
        prepares = isinstance(node.op, ops.Positions | ops.LastWriter) or node in counts
        if prepares and node not in outputs and kernel is not listed[-1]:
            passes.append("count" if node in counts else node.op.name)
            continue
        before = f"index passes ({', '.join(passes)}); " if passes else ""
        has_parameters = node in outputs and outputs[node] + 1 in parameter_outputs
        after = "; parameters" * has_parameters + branches.get(kernel, "")
        operands = (x for each in served for fused in each.fused for x in fused.inputs)
        read = set[int]().union(*(writers.get(owner(x), ()) for x in operands))
        for result in (x for each in served for x in each.results):
            writers.setdefault(owner(result), set()).add(len(kernels))
        schedule = before + description.schedule + after
        kernels.append(
            (replace(description, schedule=schedule, operands=tuple(sorted(read))), served)
        )
        passes, served = [], []
    return kernels
