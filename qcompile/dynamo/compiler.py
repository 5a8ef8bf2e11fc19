"""Takes a graph from Dynamo, and returns what to call in its place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import count
from typing import Any

import torch

from qcompile import api, torch_private
from qcompile.dynamo.freezing import Freezer
from qcompile.dynamo.inference import Inference
from qcompile.dynamo.partition import Partition, protect_from_decomposition
from qcompile.errors import Error, InputError, UnsupportedError, ValidationError
from qcompile.exporter.captured import Captured, unsupported
from qcompile.host.garbage import collecting_seldom
from qcompile.runtime.executable import MAIN
from qcompile.runtime.model import CompiledModel
from qcompile.targets import Target, find_target
from qcompile.validation.comparison import Comparison


@dataclass(frozen=True)
class Options:
    strict: bool = False
    validate: bool | int = False  # True checks the first call; a number N checks every Nth
    defer_index_errors: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        if unknown := set(given) - set(known):
            raise InputError(f"unknown options {sorted(unknown)}; there are {known}")
        options = cls(**given)
        if not isinstance(options.validate, int) or options.validate < 0:
            raise InputError("the option 'validate' must be True, False or a number of calls")
        return options

    def validates(self, call: int) -> bool:
        return (
            call == 0 if self.validate is True else self.validate > 0 and call % self.validate == 0
        )


@collecting_seldom()
def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` has no effect."""
    try:
        settings = Options.parse(options or {})
    except InputError as error:
        return _raising(error)
    protect_from_decomposition(module)
    try:
        return _whole(module, settings)
    except UnsupportedError:
        return _through_autograd(module, example_inputs, settings)


def _whole(module: torch.fx.GraphModule, settings: Options) -> Callable[..., Any]:
    inference = Inference(module)
    captured = inference.captured()
    if not captured.graph.outputs:
        return inference.around(None)

    def eager(*inputs: Any) -> Any:
        return torch.fx.Interpreter(inference.part).run(*inputs)

    target = find_target("cuda" if inference.is_on_gpu else "cpu")
    part = _compiled_part(captured, eager, inference.static, settings, target)
    # With gradients on, the graph may still have turned them off for all that it does.
    return inference.around(torch.no_grad()(part) if torch.is_grad_enabled() else part)


def _through_autograd(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: Options
) -> Callable[..., Any]:
    """Far slower to compile, but it makes gradients, and lets ops run in eager between parts."""

    def forward(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        partition = Partition(graph)
        if partition.problems:
            error = unsupported(partition.problems)
            if settings.strict:
                return torch_private.make_boxed_func(_raising(error))
            warnings.warn(f"{error}\nThey run in eager, and the rest is compiled.", stacklevel=2)
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        context = torch_private.optional("tracing_context")
        metadata = getattr(context and context(), "fw_metadata", None)
        static = {names[at] for at in getattr(metadata, "static_input_indices", ())}
        joined = partition.joined(
            lambda captured, part: _compiled_part(
                captured,
                part,
                static,
                settings,
                find_target("cuda" if partition.is_on_gpu else "cpu"),
            )
        )
        return torch_private.make_boxed_func(joined.forward)

    def backward(graph: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
        return torch_private.make_boxed_func(graph.forward)

    compiled: Callable[..., Any] = torch_private.aot_autograd(
        fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True
    )(module, example_inputs)
    return compiled


def _raising(error: Error) -> Callable[..., Any]:
    """Dynamo would wrap an error raised while compiling; one raised by the call keeps its type."""

    def fail(*_: Any) -> Any:
        raise error

    return fail


def _compiled_part(
    captured: Captured,
    eager: Callable[..., Any],
    static: Collection[str],
    options: Options,
    target: Target,
) -> Callable[..., Any]:
    # Built at the first call, when PyTorch's fake tensor mode is no longer active.
    positions = [at for at, name in enumerate(captured.signature.names) if name in static]

    def compile_model(frozen: Captured) -> CompiledModel:
        executable = api.executable_of({MAIN: frozen}, [target]).sharing_weights()
        model = api.model_of(executable, frozen)
        model.defer_index_errors = options.defer_index_errors
        return model

    freezer = Freezer(captured, positions, compile_model)
    calls = count()

    def qcompile_part(*inputs: Any) -> Any:
        bound = freezer.bound(inputs)
        arguments = bound.arguments(inputs)
        if options.validates(next(calls)):
            reference = (
                (lambda *given: eager(*bound.all_inputs(given, inputs))) if bound.weights else eager
            )
            validation = Comparison(
                bound.model, reference, lambda: bound.captured, arguments
            ).validation()
            if not validation.ok:
                raise ValidationError(str(validation), validation)
        return bound.model(*arguments)

    return qcompile_part
