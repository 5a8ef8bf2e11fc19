"""Joins the stages: exporter, passes, lowering, runtime."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from qcompile import cache
from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.ir import ops
from qcompile.ir.types import GraphError
from qcompile.passes.pipeline import optimize
from qcompile.report import Report
from qcompile.runtime.model import CompiledModel
from qcompile.runtime.program import Program
from qcompile.targets import Target, find_target


def compile(
    source: Any,
    example_inputs: Sequence[Any] | None = None,
    target: str = "cpu",
    dynamic_shapes: Any = None,
) -> CompiledModel:
    """Compiles a module, a function, an `ExportedProgram` or the path of a `.pt2` file.

    `example_inputs` is a tuple; an exported program needs none. `dynamic_shapes` is as for
    `torch.export`. Weights are copied as they are now. Nothing falls back to eager: an op that
    cannot be compiled raises `UnsupportedError`.
    """
    chosen = find_target(target)
    return compile_captured(capture(source, example_inputs, dynamic_shapes), chosen)


def capture(source: Any, examples: Sequence[Any] | None, dynamic_shapes: Any = None) -> Captured:
    if examples is not None and not isinstance(examples, tuple | list):
        raise InputError(
            f"example_inputs must be a tuple, not {type(examples).__name__}; write (x,) "
            "for one input"
        )
    from qcompile.exporter.fx import capture as fx

    if isinstance(source, str | os.PathLike):
        source = fx.load_program(source)
    return fx.capture(source, examples, dynamic_shapes)


def compile_captured(captured: Captured, target: Target) -> CompiledModel:
    # Only products take long enough to build that a cache repays its disk space.
    is_slow = any(isinstance(node.op, ops.Contraction) for node in captured.graph.nodes)
    key = cache.key_of(captured, target) if is_slow else None
    built = cache.load(key, target) if key else None
    if built is None:
        built = build(captured, target)
        if key:
            cache.store(key, *built)
    program, report = built
    return CompiledModel(program, captured.signature, report, captured.state)


def build(captured: Captured, target: Target) -> tuple[Program, Report]:
    hook = sys.excepthook
    from qcompile.lowering.build import build_program

    sys.excepthook = hook  # importing TVM replaces it
    try:
        graph, chains = optimize(captured.graph, captured.functions)
        program, plan = build_program(graph, target)
    except GraphError as error:
        raise UnsupportedError(str(error)) from error
    parameters = [at for at, (_, role) in enumerate(captured.signature.output_buffers) if role]
    return program, Report(
        folded=[chain for chain in chains if chain.reason is None],
        unfolded=[chain for chain in chains if chain.reason is not None],
        kernels=plan.described(parameters),
        arena_bytes=sum(stage.arena.typical_bytes for stage in plan.stages),
    )
