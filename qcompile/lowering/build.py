"""From an optimised graph to a program that the runtime can load."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm_ffi

from qcompile.ir import build
from qcompile.ir.graph import Graph
from qcompile.ir.types import Array
from qcompile.lowering import toolchain
from qcompile.lowering.entry import Entry
from qcompile.lowering.plan import Plan, make_plan
from qcompile.lowering.routine import Launch
from qcompile.runtime.memory import aligned_bytes
from qcompile.runtime.program import Program
from qcompile.targets import Target


def build_program(graph: Graph, target: Target) -> tuple[Program, Plan]:
    toolchain.find_compiler(target)
    plan = make_plan(graph, target)
    kernels: list[Any] = []
    by_hash: dict[int, list[int]] = {}

    def number_of(launch: Launch) -> int:
        alike = by_hash.setdefault(tvm_ffi.structural_hash(launch.function), [])
        for number in alike:
            if tvm_ffi.structural_equal(kernels[number], launch.function):
                return number
        alike.append(len(kernels))
        kernels.append(launch.function)
        return alike[-1]

    entry = Entry(plan)
    functions = {
        "qcompile_sizes": entry.sizes_function(),
        "qcompile_run": entry.run_function(number_of),
    }
    functions |= {
        f"{toolchain.KERNEL_PREFIX}{number}": kernel for number, kernel in enumerate(kernels)
    }
    library = toolchain.link(functions, target)
    return Program(
        target, library, _packed_weights(plan), entry.layout, tuple(entry.failures)
    ), plan


def _packed_weights(plan: Plan) -> Array:
    weights = aligned_bytes(plan.weight_bytes)
    weights[:] = 0
    for node, offset in plan.weights.items():
        value = build.value_of(node)
        assert value is not None
        np.ndarray(value.shape, value.dtype, weights, offset)[...] = value
    return weights
