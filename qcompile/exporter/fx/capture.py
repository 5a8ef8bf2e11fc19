"""Captures modules, functions and exported programs."""

from __future__ import annotations

import inspect
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from qcompile.errors import Error, InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx import calibration
from qcompile.exporter.fx.interface import Boundary, translate
from qcompile.exporter.fx.observers import Observing
from qcompile.exporter.fx.tracing import Quantization, Tracing
from qcompile.files import existing_file
from qcompile.signature import Structure
from qcompile.torch_private import buffers_of, guards_of, pytree, storage_identity

MOST_NESTING = 32


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    if not zipfile.is_zipfile(existing_file(path)):
        raise InputError(f"{os.fspath(path)!r} is not a whole .pt2 file from torch.export.save")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise InputError(f"PyTorch cannot load {os.fspath(path)!r}: {error}") from error


def capture(source: Any, examples: Sequence[Any] | None, dynamic_shapes: Any = None) -> Captured:
    if isinstance(source, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError(
                "an ExportedProgram has its dynamic shapes already; give them to torch.export"
            )
        captured = translate(source.graph_module, _boundary(source))
        paths = {x.arg.name: x.target for x in source.graph_signature.input_specs if x.target}
        return replace(captured, signature=captured.signature.with_state_named(paths))
    if not callable(source):
        raise InputError(
            f"cannot compile a {type(source).__name__}; give a module, a function or an "
            "exported program"
        )
    if examples is None:
        raise InputError("a module or a function needs example_inputs")
    _check_nesting(examples)
    examples = pytree.tree_map_only(
        np.ndarray, lambda x: torch.from_numpy(np.array(x)), tuple(examples)
    )
    names = _argument_names(source, len(examples))
    leaves, spec = pytree.tree_flatten(tuple(examples))
    natives = {
        at: Quantization.of(x)
        for at, x in enumerate(leaves)
        if isinstance(x, torch.Tensor) and x.is_quantized
    }
    shapes = _shapes_by_position(dynamic_shapes, source, examples, names)
    stand_ins = pytree.tree_unflatten([_stand_in(x) for x in leaves], spec)
    owner = getattr(source, "__self__", source)  # a method may use its module's buffers
    modules = dict(owner.named_modules()) if isinstance(owner, torch.nn.Module) else {}
    observing = Observing()
    tracing = Tracing({id(module): name for name, module in modules.items()})

    class Harness(torch.nn.Module):
        """Keeps the source out of torch.export's reach, which cannot fake its native tensors."""

        def forward(self, inputs: tuple[Any, ...]) -> Any:
            for at, x in enumerate(pytree.tree_leaves(inputs)):
                if at in natives:
                    tracing.marked(x, natives[at])
            with tracing, _attributes_restored(list(modules.values())):
                observing.install(modules)
                return _run_source(source, inputs)

    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.export.export(
                Harness(), (stand_ins,), dynamic_shapes=shapes, strict=False
            )
    except (Error, IndexError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"PyTorch could not trace the model: {type(error).__name__}: {error}"
        ) from error
    finally:
        tracing.undo_writes()
    if tracing.changed_natives():
        raise UnsupportedError(
            "the model mutates a native quantized buffer; keep its codes in a plain tensor"
        )
    boundary = _boundary(program)
    # By storage: were a stand-in taken for a weight, its undefined elements would be compiled in.
    originals = {storage_identity(x): original for x, original in tracing.subclasses.values()}
    boundary = replace(
        boundary,
        names=names,
        arguments=boundary.arguments[0].children,
        weights={
            name: originals.get(storage_identity(x), x) for name, x in boundary.weights.items()
        },
        natives=natives,
    )
    captured = translate(program.graph_module, boundary)
    if any(read is tensor for read in tracing.read_into_python for tensor in captured.state):
        raise UnsupportedError("the model reads a buffer that it mutates into a Python number")
    return _with_buffers(captured, modules[""], observing) if modules else captured


def _with_buffers(captured: Captured, model: torch.nn.Module, observing: Observing) -> Captured:
    """Calls the state by the model's own names, and says what is wrong with its observers."""
    buffers = {id(initial): buffer for buffer, initial in observing.unsized.values()}
    state = tuple(buffers.get(id(x), x) for x in captured.state)
    paths = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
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
        diagnostics=tuple(calibration.problems(model, will_observe=True)),
    )


def _run_source(source: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Frames above this one are not the model's."""
    return source(*inputs)


def _stand_in(x: Any) -> Any:
    """A tensor of its own for each input: torch.export would tie together inputs that are one."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        return x
    return (
        torch.empty_strided(x.shape, x.stride(), dtype=torch.float32)
        if x.is_quantized
        else x.detach()
    )


@contextmanager
def _attributes_restored(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Keeps fake tensors out of the model. Assigning to a buffer becomes a write into it."""
    saved = [(module, dict(vars(module)), dict(buffers_of(module))) for module in modules]
    try:
        yield
        for module, _, buffers in saved:
            for name, old in buffers.items():
                if (new := buffers_of(module).get(name)) is not old:
                    if (
                        old is None
                        or new is None
                        or (new.shape, new.dtype) != (old.shape, old.dtype)
                    ):
                        raise UnsupportedError(
                            f"the model replaces the buffer {name!r} by one of another type"
                        )
                    old.copy_(new)
    finally:
        for module, attributes, buffers in saved:
            for table, contents in ((vars(module), attributes), (buffers_of(module), buffers)):
                table.clear()
                table.update(contents)


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > MOST_NESTING:
        raise InputError(f"inputs may be nested at most {MOST_NESTING} deep")
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)


def _parameters(source: Any) -> list[inspect.Parameter]:
    try:
        function = source.forward if isinstance(source, torch.nn.Module) else source
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        return []


def _argument_names(source: Any, count: int) -> tuple[str, ...]:
    names: list[str] = []
    for parameter in _parameters(source):
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{at}" for at in range(count)]
        names.append(parameter.name)
    return tuple(names[at] if at < len(names) else f"input_{at}" for at in range(count))


def _shapes_by_position(
    shapes: Any, source: Any, examples: Sequence[Any], names: Sequence[str]
) -> Any:
    if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        shapes = shapes.dynamic_shapes(source, tuple(examples))
    if shapes is None:
        return None
    parameters = _parameters(source)
    packed = next((at for at, p in enumerate(parameters) if p.kind is p.VAR_POSITIONAL), None)
    if isinstance(shapes, dict):
        if packed is not None and isinstance(
            rest := shapes.get(parameters[packed].name), tuple | list
        ):
            shapes = {key: value for key, value in shapes.items() if value is not rest}
            shapes.update(zip(names[packed:], rest, strict=False))
        if unknown := set(shapes) - set(names):
            raise InputError(
                f"dynamic_shapes names {sorted(unknown)}, but the inputs are {list(names)}"
            )
        shapes = [shapes.get(name) for name in names]
    elif packed is not None and len(shapes) == packed + 1 != len(names):
        shapes = [*shapes[:packed], *shapes[packed]]
    if len(shapes) != len(names):
        raise InputError(f"dynamic_shapes has {len(shapes)} entries for {len(names)} inputs")
    return (tuple(shapes),)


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
            raise UnsupportedError(f"the program has an input of kind {spec.kind.name}")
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
