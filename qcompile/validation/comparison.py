"""Judges one call of a compiled model, by three links that together span it.

The source's ops are compared with their translations, the translations with a probe that shows
every layer's result, and the probe with the model itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from qcompile import api
from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx import capture as fx
from qcompile.ir import ops
from qcompile.ir.graph import Accuracy
from qcompile.ir.types import F32, F64, is_float
from qcompile.runtime.model import CompiledModel
from qcompile.targets import find_target
from qcompile.torch_private import pytree
from qcompile.validation import reproducer
from qcompile.validation.compare import (
    differ_only_in_sizes,
    differences,
    distances,
    signal_to_noise,
)
from qcompile.validation.layers import Layer, measure
from qcompile.validation.noise import rounding_errors
from qcompile.validation.outcome import Outcome, Sandbox, compare, compare_writes
from qcompile.validation.overflow import first_overflow
from qcompile.validation.probe import Probe
from qcompile.validation.references.as_written import (
    Evaluation,
    along_taken_branches,
    run_as_written,
)
from qcompile.validation.references.eager import Eager
from qcompile.validation.references.onnx_runtime import OnnxRuntimes
from qcompile.validation.references.saturation import Watch
from qcompile.validation.results import (
    Results,
    divides_by_scalar,
    has_formulas,
    has_inexact_sizes,
    is_exact,
)
from qcompile.validation.translations import Framework, check_translations
from qcompile.validation.verdict import Validation

# Two runs that differ only in rounding are at most this many times the estimate apart.
_NOISE_MARGIN = 4
# End to end, eager rounds in ways of its own, so only a gross distance counts: this many times the
# estimate, and more than this share of the signal in models without and with coarse rounding.
_GROSS_MARGIN, _GROSS_SHARES = 30, (1e-3, 0.5)


def _state(model: Any) -> dict[str, Any]:
    if isinstance(model, Captured):
        specs, tensors = model.signature.state, model.state
    elif isinstance(model, CompiledModel):
        specs, tensors = model.entry.signature.state, model.state
    else:
        specs, tensors = (), ()
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}


@dataclass(frozen=True)
class _Reference:
    output: Any
    name: str
    is_trusted: bool  # whether a large distance from it is a fault


class Comparison:
    def __init__(
        self,
        compiled: Callable[..., Any],
        eager: Callable[..., Any] | None,
        capture: Callable[[], Captured],
        inputs: Sequence[Any],
        onnx: Any = None,
    ) -> None:
        """The reference is `eager`, or else the ONNX model or file."""
        self._compiled, self._eager, self._inputs = compiled, eager, tuple(inputs)
        self._sandbox, self._capture = Sandbox(inputs, eager), cache(capture)
        self._onnx = None if onnx is None else OnnxRuntimes(onnx)
        self._notes = list(getattr(getattr(compiled, "report", None), "diagnostics", ()))
        self._as_written = "the ONNX graph as written, evaluated in NumPy"

    def _is_on_gpu(self) -> bool:
        tensors = pytree.tree_leaves((self._inputs, _state(self._compiled)))
        return any(getattr(x, "is_cuda", False) for x in tensors)

    def _graph(self) -> Captured | None:
        with suppress(UnsupportedError, IndexError):
            return self._capture()
        return None

    def _in_eager(self) -> tuple[Outcome | None, _Reference | None]:
        """Gives nothing where eager refuses the model."""
        if self._eager is None:
            return None, None
        modules = self._eager.named_modules() if isinstance(self._eager, torch.nn.Module) else ()
        watch = Watch({id(module): name for name, module in modules})

        def watched(*inputs: Any) -> Any:
            assert self._eager is not None
            with watch:
                return self._eager(*inputs)

        try:
            outcome = self._sandbox.run(
                watched, self._sandbox.beside_buffers(_state(self._compiled))
            )
        except (RuntimeError, NotImplementedError) as error:
            if self._graph() is None:
                raise
            cause = str(error).partition("\n")[0][:80]
            self._as_written = f"the same ops on the codes, as eager refuses it ({cause})"
            return None, None
        self._notes += watch.notes
        return outcome, _Reference(outcome.output, "eager", not watch.may_be_wrong)

    def validation(
        self, unquantized: Captured | None = None, *, by_layer: bool = False
    ) -> Validation:
        actual = self._sandbox.run(self._compiled, _state(self._compiled))
        expected, reference = self._in_eager()
        if (
            expected is not None
            and not compare(actual, expected)
            and actual.changed == expected.changed
        ):
            layers: tuple[Layer, ...] = ()
            if by_layer and (graph := self._graph()):
                self._note_overflow(graph)
                layers = (
                    ()
                    if is_exact(graph)
                    else self._by_op(graph, actual, unquantized, by_layer=True)[0].layers
                )
            return Validation((), "equal to eager, bit for bit", tuple(self._notes), layers)
        graph = self._graph()
        if graph is None and expected is not None:
            found = (*compare_writes(actual, expected, {}), *compare(actual, expected))
            return Validation(found, "compared bit for bit with eager", tuple(self._notes))
        graph = self._capture()
        if expected is not None and graph.eager_faults:
            expected = reference = None
            self._as_written = f"the same ops on the codes, as {graph.eager_faults[0]}"
        name = self._as_written if expected is None else "eager"
        # A formula of several roundings has no promised bits, unless it is our own evaluation.
        is_bitwise = is_exact(graph) and (
            expected is None
            or not (has_formulas(graph.graph) or (self._is_on_gpu() and divides_by_scalar(graph)))
        )
        expected = expected or self._sandbox.run(
            lambda *given: run_as_written(graph, given), _state(graph)
        )
        found_apart = compare_writes(actual, expected, _writers(graph))
        mistranslated, independent = self._translations()
        self._note_overflow(graph)
        if is_bitwise:
            found_apart += compare(actual, expected)
            result = (
                self._by_op(graph, actual, None, by_layer=False)[0]
                if found_apart
                else Validation((), "", ())
            )
            method = f"compared bit for bit with {name}; {independent}"
        else:
            result, unlike = self._by_op(graph, actual, unquantized, by_layer=by_layer)
            if not _sizes_moved(graph, actual.output, expected.output):
                found_apart += differences("output", actual.output, expected.output, True)
            found_apart += unlike
            if (
                self._onnx
                and not graph.eager_faults
                and (whole := self._onnx.whole(graph, self._inputs))
            ):
                reference = _Reference(whole[0], whole[1], not whole[2])
            reference = reference or _Reference(expected.output, name, False)
            agreement = signal_to_noise(actual.output, reference.output)
            whole_way = f"end to end, {agreement:.1f} dB from {reference.name}"
            if _sizes_moved(graph, actual.output, reference.output):
                reference = replace(reference, is_trusted=False)
                whole_way = f"not compared end to end, as {reference.name} rounds to other sizes"
            method = f"{result.method}; {independent}; {whole_way}"
            if reference.is_trusted and not (mistranslated or result.differences or found_apart):
                found_apart += self._gross_difference(graph, actual, reference)
        everything = (*mistranslated, *result.differences, *found_apart)
        return replace(result, differences=everything, method=method, notes=tuple(self._notes))

    def _note_overflow(self, captured: Captured) -> None:
        captured = self._as_taken(captured)
        self._notes += filter(
            None, [first_overflow(Results(captured.graph), self._evaluation(captured))]
        )

    def _translations(self) -> tuple[list[str], str]:
        """The ops that were translated wrongly, and a phrase for the method."""
        framework: Framework = self._onnx or Eager()
        try:
            recorded = (
                self._capture()
                if self._onnx
                else fx.capture(self._eager, self._inputs, records=True)
            )
        except UnsupportedError:
            return [], f"no op could be compared with {framework.name}"
        found = check_translations(recorded.calls, self._evaluation(recorded), framework)
        return (
            found.differences,
            f"compared {found.checked} of {found.total} source ops with {framework.name}",
        )

    def _by_op(
        self, graph: Captured, actual: Outcome, unquantized: Captured | None, *, by_layer: bool
    ) -> tuple[Validation, list[str]]:
        """Also gives what keeps the probe from standing for the compiled model."""
        model = self._compiled if isinstance(self._compiled, CompiledModel) else None
        own = model and model.source.captured
        graph = self._as_taken(graph)
        source = self._as_taken(own) if own else graph
        probe = Probe(source, find_target(model.target if model else "cpu"))
        probed = self._sandbox.run(probe, _state(source))
        unlike = compare(actual, probed)
        if unlike and own:
            rebuilt = api.compile_captured(own, [probe.target])
            if stale := compare(actual, self._sandbox.run(rebuilt, _state(own))):
                return self._located(graph, probe, unquantized, by_layer), [
                    f"its weights changed after compiling: {x}" for x in stale
                ]
        # Storing more tensors can change the order of a float sum, and so the last bits.
        ours, theirs = (
            (x.output, [x.tensors[name] for name in sorted(actual.changed & probed.changed)])
            for x in (actual, probed)
        )
        if (
            unlike
            and not is_exact(source)
            and self._is_within(source, ours, theirs, _NOISE_MARGIN, 0)
        ):
            unlike = []
        cause = "a fused kernel is at fault" if own else "not what compiling this reference gives"
        return self._located(graph, probe, unquantized, by_layer), [f"{cause}: {x}" for x in unlike]

    def _located(
        self, graph: Captured, probe: Probe, unquantized: Captured | None, by_layer: bool
    ) -> Validation:
        results, evaluation = Results(graph.graph), partial(self._evaluation, graph)
        found = probe.divergences(results, evaluation())
        measured: tuple[Layer, ...] = ()
        if by_layer:
            floats = (
                (Results(unquantized.graph), self._evaluation(unquantized)) if unquantized else None
            )
            measured = measure(probe, (results, evaluation()), floats)
        return Validation(
            tuple(x.text for x in found),
            f"checked {len(results.cuts)} results op by op, on equal inputs",
            (),
            measured,
            (lambda path: reproducer.save(path, probe, found[0])) if found else None,
        )

    def _is_within(self, captured: Captured, a: Any, b: Any, margin: float, share: float) -> bool:
        """Whether two results are no further apart than rounding, or a share of `b`, explains."""
        distance, signal = distances(a, b)
        if distance <= share * signal:
            return True
        errors = rounding_errors(self._evaluation(captured), captured.graph.outputs)
        return distance <= margin * math.sqrt(sum(np.square(x).sum() for x in errors))

    def _gross_difference(
        self, graph: Captured, actual: Outcome, reference: _Reference
    ) -> list[str]:
        """For a fault between the ops, which no single op shows."""
        nodes = list(graph.graph.all_nodes())
        if any(not is_float(x.dtype) and x.dtype.itemsize != 1 for x in graph.graph.outputs):
            return []  # positions may be far apart where the values are close
        is_coarse = any(
            (x.dtype not in (F32, F64) or isinstance(x.op, ops.RoundInBlocks))
            and x.inputs
            and is_float(x.inputs[0].dtype)
            for x in nodes
        )
        # On a GPU, eager's float32 convolutions round their operands to 11 bits by default.
        is_coarse |= self._is_on_gpu() and any(x.accuracy is Accuracy.PRODUCT for x in nodes)
        if self._is_within(
            graph, actual.output, reference.output, _GROSS_MARGIN, _GROSS_SHARES[is_coarse]
        ):
            return []
        return [f"output: every op is right alone, but the whole is far from {reference.name}"]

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


def _sizes_moved(captured: Captured, actual: Any, expected: Any) -> bool:
    return has_inexact_sizes(captured.graph) and differ_only_in_sizes(actual, expected)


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
