"""Captures modules, functions and exported programs."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from qcompile.errors import InputError, UnsupportedError, naming_exhaustion
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx import calibration
from qcompile.exporter.fx.dynamic_shapes import request_for
from qcompile.exporter.fx.examples import as_tensors, check_nesting
from qcompile.exporter.fx.patches import without_logged_failures
from qcompile.exporter.fx.restated.observers import Observing
from qcompile.exporter.fx.tracing.effects import refusal
from qcompile.exporter.fx.tracing.trace import Trace
from qcompile.exporter.fx.translating.boundary import Boundary, translate
from qcompile.exporter.fx.translating.subclasses import OpenWeights
from qcompile.ir.evaluate import known_value
from qcompile.ir.printer import graph_text
from qcompile.report import printable
from qcompile.runtime.arguments import Arguments
from qcompile.signature import Structure
from qcompile.torch_private import guards_of, pytree, storage_identity

# Tracing changes PyTorch's global state.
_tracing_lock = threading.RLock()


_INPUT_KINDS = {
    "CUSTOM_OBJ": "a TorchScript object, such as packed weights; compile its module",
    "TOKEN": "a token for ops with side effects, such as printing",
}


@naming_exhaustion()
def capture(
    source: Any,
    examples: Sequence[Any] | None,
    dynamic_shapes: Any = None,
    *,
    records: bool = False,
    weights: OpenWeights | None = None,
) -> Captured:
    """With `records`, the result has `calls`."""
    with _tracing_lock, without_logged_failures():
        if isinstance(source, ExportedProgram):
            return _from_program(source, dynamic_shapes)
        if not callable(source):
            raise InputError(
                f"cannot compile a {type(source).__name__}; give a module, a function or an "
                "exported program"
            )
        if examples is None:
            raise InputError("a module or a function needs example_inputs")
        check_nesting(examples)
        examples = as_tensors(examples)
        request = request_for(source, examples, dynamic_shapes)
        trace = Trace(source, examples, request, records=records)
        captured = _translated(trace, weights)
        if trace.caches:
            # They are mere caches if a second call computes the same, and changes nothing more.
            again = Trace(source, examples, request, calls=2)
            lasting = [x for x in again.caches if not x.is_draw]
            first = graph_text(captured.graph)
            if lasting or graph_text(_translated(again, weights).graph) != first:
                name = (lasting or again.caches or trace.caches)[0].name
                raise refusal(name, "so later calls would differ from the first")
        captured = _with_cat_warning(captured, examples)
        return (
            _with_buffers(captured, trace.modules, trace.observing) if trace.modules else captured
        )


def _from_program(source: ExportedProgram, dynamic_shapes: Any) -> Captured:
    if dynamic_shapes is not None:
        raise InputError(
            "an ExportedProgram has its dynamic shapes already; give them to torch.export"
        )
    captured = translate(source.graph_module, _boundary(source))
    paths = {x.arg.name: x.target for x in source.graph_signature.input_specs if x.target}
    return replace(captured, signature=captured.signature.with_state_named(paths))


def _translated(trace: Trace, weights: OpenWeights | None) -> Captured:
    boundary, tracing = _boundary(trace.program), trace.tracing
    # By storage: were a stand-in taken for a weight, its undefined elements would be compiled in.
    originals = {storage_identity(x): original for x, original in tracing.stand_ins.values()}
    boundary = replace(
        boundary,
        names=trace.names,
        arguments=boundary.arguments[0].children,
        weights={
            name: originals.get(storage_identity(x), x) for name, x in boundary.weights.items()
        },
        natives=trace.natives,
        assumptions=tracing.assumptions,
        request=trace.request,
        open_weights=weights,
    )
    if weights and any(map(weights.owns, tracing.read_into_python)):
        raise UnsupportedError("the model reads a weight into a Python number")
    captured = translate(trace.program.graph_module, boundary)
    if any(read is tensor for read in tracing.read_into_python for tensor in captured.state):
        raise UnsupportedError("the model reads a buffer that it mutates into a Python number")
    if tracing.recording:
        eager = tracing.recording.calls
        calls = (
            replace(x, op=eager[x.op], origin=replace(x.origin, op=eager[x.op].name))
            for x in captured.calls
        )
        captured = replace(captured, calls=tuple(calls))
    return captured


def _with_cat_warning(captured: Captured, examples: Sequence[Any]) -> Captured:
    """Eager warns at each call. The examples stand for those here."""
    if not captured.joined:
        return captured
    buffers = Arguments(captured.signature, examples, {}, captured.state).buffers
    parameters = {
        node: x
        for node, x in zip(captured.graph.inputs, buffers, strict=True)
        if isinstance(x, np.ndarray)
    }
    for pair in captured.joined:
        values = [known_value(node, parameters) for node in pair]
        if values[0] is not None and values[1] is not None and values[0] != values[1]:
            text = (
                "cat joins quantized tensors that do not share the same quantization parameters; "
                "all take those of the first, so values may be clipped"
            )
            return replace(captured, diagnostics=(*captured.diagnostics, text))
    return captured


def _with_buffers(
    captured: Captured, modules: Mapping[str, torch.nn.Module], observing: Observing
) -> Captured:
    """Calls the state by the model's own names, and says what is wrong with its observers."""
    buffers = {id(initial): buffer for buffer, initial in observing.unsized.values()}
    state = tuple(buffers.get(id(x), x) for x in captured.state)
    model = modules[""]
    attributes = (
        (f"{path}.{key}".lstrip("."), x)
        for path, module in modules.items()
        for key, x in vars(module).items()
    )
    paths = {
        id(x): name for name, x in (*attributes, *model.named_parameters(), *model.named_buffers())
    }
    signature = captured.signature
    names = {
        spec.name: paths.get(id(x), spec.name)
        for spec, x in zip(signature.state, state, strict=True)
    }
    return replace(
        captured,
        signature=signature.with_state_named(names),
        state=state,
        unsized={at: x for at, x in enumerate(captured.state) if id(x) in buffers},
        diagnostics=(*captured.diagnostics, *calibration.problems(model, will_observe=True)),
    )


def structure_of(spec: pytree.TreeSpec) -> Structure:
    if spec.is_leaf():
        return Structure()
    children = tuple(map(structure_of, spec.children()))
    if spec.type in (tuple, list):
        return Structure("tuple" if spec.type is tuple else "list", children)
    if spec.type is dict:
        return Structure("dict", children, tuple(spec.context))

    def rebuild(items: list[Any]) -> Any:
        return pytree.SUPPORTED_NODES[spec.type].unflatten_fn(items, spec.context)

    keys = spec.context
    while isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]
    if (
        isinstance(keys, list)
        and len(keys) == len(children)
        and all(isinstance(k, str) for k in keys)
    ):
        return Structure("dict", children, tuple(keys), rebuild)
    return Structure("tuple", children, getattr(spec.context, "_fields", ()), rebuild)


def _boundary(program: ExportedProgram) -> Boundary:
    signature = program.graph_signature
    stored = {**program.state_dict, **program.constants}
    weights, placeholder_of = {}, {}
    for spec in signature.input_specs:
        placeholder_of[spec.target or spec.arg.name] = spec.arg.name
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            weights[spec.arg.name] = stored[str(spec.target)]
        elif spec.kind is not InputKind.USER_INPUT:
            what = _INPUT_KINDS.get(
                spec.kind.name, "an input that is neither a tensor nor a number"
            )
            raise UnsupportedError(
                printable(f"the program takes {spec.target or spec.arg.name!r}, which is {what}")
            )
    written = [spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]
    if any("MUTATION" not in spec.kind.name for spec in written):
        raise UnsupportedError("the program returns gradients or tokens")
    in_spec, out_spec = program.call_spec.in_spec, program.call_spec.out_spec
    positional, by_name = structure_of(in_spec).children
    declared = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [
        declared[at] if at < len(declared) else f"input_{at}"
        for at in range(len(positional.children))
    ]
    names += by_name.keys
    args, kwargs = pytree.tree_unflatten([0] * in_spec.num_leaves, in_spec)
    paths = pytree.tree_leaves_with_path(dict(zip(names, (*args, *kwargs.values()), strict=True)))
    return Boundary(
        names=tuple(names),
        arguments=(*positional.children, *by_name.children),
        result=structure_of(out_spec),
        weights=weights,
        written=tuple(placeholder_of[str(spec.target)] for spec in written),
        ranges=program.range_constraints,
        guards=guards_of(program),
        guard_names=[f"L{pytree.keystr(path)}" for path, _ in paths],
    )
