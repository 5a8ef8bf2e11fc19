"""Joins the stages: exporter, passes, lowering, runtime."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from qcompile import cache
from qcompile.dump import Dump
from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.diagnostics import scale_problems
from qcompile.exporter.facts import with_facts
from qcompile.exporter.keywords import by_keyword, names_for, values_for
from qcompile.files import existing_file, has_suffix
from qcompile.ir.graph import Accuracy
from qcompile.ir.types import GraphError
from qcompile.passes.pipeline import optimize
from qcompile.report import Chain, Report, printable
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.model import CompiledModel
from qcompile.runtime.program import Program
from qcompile.targets import Target, find_targets

if TYPE_CHECKING:
    from qcompile.lowering.build import Build

_MOST_WARNINGS = 5


def compile(
    source: Any,
    example_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    target: str | Sequence[str] = "cpu",
    dynamic_shapes: Any = None,
) -> CompiledModel:
    """Compiles a module, a function, an exported or ONNX model, or a `.pt2` or `.onnx` file.

    `example_inputs` is a tuple, or a mapping that goes by keyword; an exported program needs none.
    Of several targets, the first that the machine runs is used. `dynamic_shapes` is as for
    `torch.export`. Weights are copied as they are now. Nothing falls back to eager: an op that
    cannot be compiled raises `UnsupportedError`.
    """
    targets = find_targets(target)
    if isinstance(example_inputs, Mapping) and is_traced(source):
        names = names_for(source, example_inputs)
        source, example_inputs = by_keyword(source, names), values_for(names, example_inputs)
    captured = capture(source, example_inputs, dynamic_shapes)
    model = compile_for_each(captured, targets)
    if captured.signature.source == "torch" and example_inputs and dynamic_shapes is not None:
        from qcompile.variants import Variants

        model._variants = Variants(
            source,
            tuple(example_inputs),
            dynamic_shapes,
            captured,
            partial(compile_captured, target=model._program.target),
        )
    return model


def compile_decoder(
    causal_lm: Any, max_length: int | None = None, target: str | Sequence[str] = "cpu"
) -> Decoder:
    """Compiles a causal language model from transformers, as it is, with a cache of its own.

    `max_length` is the most tokens that the cache holds: 2,048, unless the model takes fewer.
    """
    from qcompile.exporter.decoders import capture as decoder

    targets = find_targets(target)
    step = compile_for_each(decoder.capture(causal_lm, max_length), targets)
    step._captured = None  # it would keep the source's weights alive
    return Decoder(step)


def is_onnx(source: Any) -> bool:
    """A path goes by its name, so that no file is unpickled unless it is named `.pt2`."""
    if not isinstance(source, str | os.PathLike):
        onnx = sys.modules.get("onnx")
        return onnx is not None and isinstance(source, onnx.ModelProto)
    file = existing_file(source)
    if has_suffix(file, ".qcm"):
        raise InputError(f"{str(file)!r} is compiled already; open it with qcompile.load")
    return not has_suffix(file, ".pt2")


def is_traced(source: Any) -> bool:
    """Whether it is a module or a function. An exported program is callable too, but only fails."""
    return callable(source) and not hasattr(source, "graph_signature")


def capture(
    source: Any, examples: Sequence[Any] | Mapping[str, Any] | None, dynamic_shapes: Any = None
) -> Captured:
    """The examples of a module or a function must be by position."""
    if examples is not None and not isinstance(examples, tuple | list | Mapping):
        raise InputError(
            f"example_inputs must be a tuple or a mapping, not {type(examples).__name__}; "
            "write (x,) for one input"
        )
    if is_onnx(source):
        from qcompile.exporter.onnx import capture as onnx

        return onnx.capture(source, examples, dynamic_shapes)
    from qcompile.exporter.fx import capture as fx

    if isinstance(source, str | os.PathLike):
        source = fx.load_program(source)
    return fx.capture(source, None if isinstance(examples, Mapping) else examples, dynamic_shapes)


def compile_for_each(
    captured: Captured, targets: Sequence[Target], dump: Dump | None = None
) -> CompiledModel:
    """The model for this machine, which also holds the others' builds."""
    if dump and len(targets) > 1:
        raise InputError("a dump is of one target, but several were given")
    models = [compile_captured(captured, target, dump) for target in targets]
    chosen = next((x for x in models if not x._program.target.missing_here()), models[-1])
    if len(models) > 1:
        chosen._builds = tuple((x._program, x.report) for x in models)
    return chosen


def compile_captured(
    captured: Captured, target: Target, dump: Dump | None = None, *, uses_cache: bool = True
) -> CompiledModel:
    # Only products take long enough to build that a cache repays its disk space.
    is_slow = any(node.accuracy is Accuracy.PRODUCT for node in captured.graph.nodes)
    key = cache.key_of(captured, target) if uses_cache and is_slow and cache.is_on() else None
    built = cache.load(key, target) if key and not dump else None
    if built is None:
        built = build(captured, target, dump)
        if key:
            cache.store(key, built[0], captured.signature, built[1])
    diagnostics = tuple(dict.fromkeys([*captured.diagnostics, *scale_problems(captured.graph)]))
    if diagnostics:
        warnings.warn(printable("; ".join(diagnostics[:_MOST_WARNINGS])), stacklevel=4)
    report = replace(built[1], diagnostics=diagnostics)
    model = CompiledModel(built[0], with_facts(captured), report, captured.state, captured.unsized)
    model._captured, model._source_folders = captured, captured.source_folders
    return model


def lowered(
    captured: Captured, target: Target, dump: Dump | None = None
) -> tuple[Build, Sequence[Chain]]:
    hook = sys.excepthook
    from qcompile.lowering.build import backend_for, build_program

    sys.excepthook = hook  # importing TVM replaces it
    parameters = [at for at, (_, role) in enumerate(captured.signature.output_buffers) if role]
    backend = backend_for(target)
    try:
        graph, chains = optimize(
            captured.graph,
            captured.functions,
            dump.add_graph if dump else None,
            lowerings=backend.lowerings,
        )
        built = build_program(graph, backend, parameters)
    except GraphError as error:
        raise UnsupportedError(str(error)) from error
    if dump:
        for number, launch in enumerate(built.functions):
            dump.add_function(number, "tir", launch.function.script())
            dump.add_function(number, *backend.listing(number, launch))
        dump.add_index(built.kernels, built.numbers)
    return built, chains


def build(captured: Captured, target: Target, dump: Dump | None = None) -> tuple[Program, Report]:
    built, chains = lowered(captured, target, dump)
    return built.program, Report(
        folded=[chain for chain in chains if chain.reason is None],
        unfolded=[chain for chain in chains if chain.reason is not None],
        kernels=built.kernels,
        arena_bytes=built.arena_bytes,
    )
