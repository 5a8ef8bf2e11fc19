"""From an optimised graph to a program that the runtime can load."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm_ffi

from qcompile.ir import build
from qcompile.ir.graph import Graph
from qcompile.ir.types import Array
from qcompile.lowering import toolchain
from qcompile.lowering.cuda import toolchain as cuda
from qcompile.lowering.entry import Entry
from qcompile.lowering.plan import Plan, make_plan
from qcompile.lowering.routine import Launch
from qcompile.lowering.tir import Code
from qcompile.runtime.memory import aligned_bytes
from qcompile.runtime.program import Program
from qcompile.targets import Target

KERNEL_PREFIX = "qcompile_kernel_"


def build_program(
    graph: Graph, target: Target, parameter_outputs: Sequence[int] = ()
) -> tuple[Program, Plan]:
    (cuda if target.is_cuda else toolchain).find_compiler(target)
    plan = make_plan(graph, target)
    kernels: list[Launch] = []
    by_hash: dict[int, list[int]] = {}

    def number_of(launch: Launch) -> int:
        alike = by_hash.setdefault(tvm_ffi.structural_hash(launch.function), [])
        for number in alike:
            if tvm_ffi.structural_equal(kernels[number].function, launch.function):
                return number
        alike.append(len(kernels))
        kernels.append(launch)
        return alike[-1]

    entry = Entry(plan, target)
    listed = [served for _, served in plan.described(parameter_outputs)]
    functions = {
        "qcompile_sizes": entry.sizes_function(),
        "qcompile_run": entry.run_function(number_of, listed),
    }
    if target.is_cuda:
        library = cuda.link(functions, kernels, target)
    else:
        functions["qcompile_kernel"] = _dispatcher(len(kernels))
        functions |= {f"{KERNEL_PREFIX}{at}": kernel.function for at, kernel in enumerate(kernels)}
        library = toolchain.link(functions, target)
    return Program(
        target, library, _packed_weights(plan), entry.layout, tuple(entry.failures)
    ), plan


def _dispatcher(count: int) -> Any:
    """Calls a kernel by its number, so that the C around it is the same for every model."""
    code = Code()
    number, *arguments = (code.integer_parameter() for _ in range(4))

    def among(low: int, high: int) -> None:
        middle = (low + high) // 2
        if middle > low:
            code.either(number < middle, lambda: among(low, middle), lambda: among(middle, high))
        elif high:
            code.extern(f"{KERNEL_PREFIX}{low}", *arguments)

    among(0, count)
    return code.function()


def _packed_weights(plan: Plan) -> Array:
    weights = aligned_bytes(plan.weight_bytes)
    weights[:] = 0
    for node, offset in plan.weights.items():
        value = build.value_of(node)
        assert value is not None
        np.ndarray(value.shape, value.dtype, weights, offset)[...] = value
    return weights
