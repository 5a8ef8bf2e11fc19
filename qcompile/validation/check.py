"""Runs a compiled model beside its reference."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from qcompile import api
from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter import facts
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.capture import load_program
from qcompile.exporter.fx.tensors import tensor_of
from qcompile.targets import find_target
from qcompile.torch_private import pytree
from qcompile.validation import layers, reproducer
from qcompile.validation.compare import differences, signal_to_noise
from qcompile.validation.outcome import Outcome, Sandbox, compare, compare_writes
from qcompile.validation.probe import Probe
from qcompile.validation.reference import Evaluation, along_taken_branches, run_as_written
from qcompile.validation.results import Results, is_exact
from qcompile.validation.saturation import Watch
from qcompile.validation.verdict import Validation


def validate(
    compiled: Callable[..., Any], reference: Any, inputs: Sequence[Any], *, float_model: Any = None
) -> Validation:
    """Compares results, and any inputs and buffers that the model writes to, with the reference's.

    `reference` and `float_model` are anything that `compile` takes. The caller's tensors stay as
    they were.
    """
    if not isinstance(inputs, tuple | list):
        raise InputError(
            f"inputs must be a tuple, not {type(inputs).__name__}; write (x,) for one input"
        )
    eager = None
    if not api.is_onnx(reference):
        reference = (
            load_program(reference) if isinstance(reference, str | os.PathLike) else reference
        )
        eager = (
            reference.module() if isinstance(reference, torch.export.ExportedProgram) else reference
        )
        inputs = pytree.tree_map_only(np.ndarray, tensor_of, tuple(inputs))

    def capture() -> Captured:
        captured = api.capture(reference, inputs)
        signature = getattr(compiled, "_signature", None)
        return captured if signature is None else facts.tuned_like(captured, signature)

    unquantized = None if float_model is None else api.capture(float_model, inputs)
    return Comparison(compiled, eager, capture, inputs).validation(unquantized, by_layer=True)


def _state(model: Any) -> dict[str, Any]:
    if isinstance(model, Captured):
        specs, tensors = model.signature.state, model.state
    else:
        specs, tensors = (
            getattr(getattr(model, "_signature", None), "state", ()),
            getattr(model, "_state", ()),
        )
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}


class Comparison:
    def __init__(
        self,
        compiled: Callable[..., Any],
        eager: Callable[..., Any] | None,
        capture: Callable[[], Captured],
        inputs: Sequence[Any],
    ) -> None:
        self._compiled, self._eager, self._sandbox = compiled, eager, Sandbox(inputs, eager)
        self._capture = cache(capture)

    def _graph(self) -> Captured | None:
        with suppress(UnsupportedError, IndexError):
            return self._capture()
        return None

    def _in_eager(self, notes: list[str]) -> tuple[Outcome | None, str]:
        """Gives no outcome where eager is no reference, and a phrase for what is one."""
        if self._eager is None:
            return None, "the ONNX graph as written, evaluated in NumPy"
        modules = self._eager.named_modules() if isinstance(self._eager, torch.nn.Module) else ()
        watch = Watch({id(module): name for name, module in modules})

        def watched(*inputs: Any) -> Any:
            assert self._eager is not None
            with watch:
                return self._eager(*inputs)

        try:
            # A function's buffers are known only from the compiled model.
            outcome = self._sandbox.run(watched, {} if modules else _state(self._compiled))
        except (RuntimeError, NotImplementedError) as error:
            if self._graph() is None:
                raise
            cause = str(error).partition("\n")[0][:80]
            return None, f"the same ops on the codes, as eager refuses it ({cause})"
        notes += watch.notes
        return outcome, "eager"

    def validation(
        self, unquantized: Captured | None = None, *, by_layer: bool = False
    ) -> Validation:
        notes = list(getattr(getattr(self._compiled, "report", None), "diagnostics", ()))
        actual = self._sandbox.run(self._compiled, _state(self._compiled))
        expected, name = self._in_eager(notes)
        is_equal = (
            expected is not None
            and not compare(actual, expected)
            and actual.changed == expected.changed
        )
        equal = Validation((), "equal to eager, bit for bit", tuple(notes))
        graph = None if is_equal and not by_layer else self._graph()
        if is_equal and (graph is None or is_exact(graph)):
            return equal
        if graph is not None and expected is not None and graph.eager_faults and not is_equal:
            expected, name = None, f"the same ops on the codes, as {graph.eager_faults[0]}"
        if expected is None:
            graph = self._capture()
            expected = self._sandbox.run(
                lambda *given: run_as_written(self._capture(), given), _state(graph)
            )
        found = compare_writes(actual, expected, {} if graph is None else _writers(graph))
        if graph is None or is_exact(graph):
            found += compare(actual, expected)
            exact = Validation(tuple(found), f"compared bit for bit with {name}", tuple(notes))
            if graph is None or not found:
                return exact
            located = self._by_op(graph, actual, None, by_layer=False)[0]
            return replace(
                exact, differences=(*located.differences, *found), _reproduce=located._reproduce
            )
        result, unlike = self._by_op(graph, actual, unquantized, by_layer=by_layer)
        if is_equal:
            return replace(equal, layers=result.layers)
        found += differences("output", actual.output, expected.output, structure_only=True)
        agreement = signal_to_noise(actual.output, expected.output)
        return replace(
            result,
            differences=(*result.differences, *found, *unlike),
            method=f"{result.method}; end to end, {agreement:.1f} dB from {name}",
            notes=tuple(notes),
        )

    def _by_op(
        self, graph: Captured, actual: Outcome, unquantized: Captured | None, *, by_layer: bool
    ) -> tuple[Validation, list[str]]:
        """Also gives what keeps the probe from standing for the compiled model."""
        own = getattr(self._compiled, "_captured", None)
        program = getattr(self._compiled, "_program", None)
        graph, own = self._as_taken(graph), own and self._as_taken(own)
        probe = Probe(own or graph, find_target(program.target.name if program else "cpu"))
        probed = self._sandbox.run(probe, _state(own or graph))
        cause = (
            "its weights changed after compiling, or a kernel is at fault"
            if own
            else "not what compiling this reference gives"
        )
        unlike = [f"{cause}: {x}" for x in compare(actual, probed)]
        results, evaluation = Results(graph.graph), partial(self._evaluation, graph)
        found = probe.divergences(results, evaluation())
        measured: tuple[layers.Layer, ...] = ()
        if by_layer:
            floats = (
                (Results(unquantized.graph), self._evaluation(unquantized)) if unquantized else None
            )
            measured = layers.measure(probe, (results, evaluation()), floats)
        return Validation(
            tuple(x.text for x in found),
            f"checked {len(results.cuts)} results op by op, on equal inputs",
            (),
            measured,
            (lambda path: reproducer.save(path, probe, found[0])) if found else None,
        ), unlike

    def _as_taken(self, captured: Captured) -> Captured:
        has_branches = any(node.op.regions for node in captured.graph.nodes)
        return (
            along_taken_branches(captured, self._evaluation(captured)) if has_branches else captured
        )

    def _evaluation(self, captured: Captured) -> Evaluation:
        made: list[Evaluation] = []
        self._sandbox.run(
            lambda *inputs: made.append(Evaluation(captured, inputs)), _state(captured)
        )
        return made[0]


def _writers(captured: Captured) -> dict[str, str]:
    """For each tensor that the model changes, the op that gives its new value."""
    signature, found = captured.signature, {}
    plain = [(position, spec) for position, spec in signature.updates if spec.scheme is None]
    for (position, spec), (output, _) in zip(plain, captured.graph.updates, strict=True):
        node = captured.graph.outputs[output]
        while not node.origin.name and node.inputs:
            node = node.inputs[0]
        is_input = position < len(signature.inputs)
        found[f"input[{position}]" if is_input else f"buffer {spec.name!r}"] = str(node.origin)
    return found
