"""Judges one call of a compiled model: by three links that together span it, and end to end.

The source's ops are compared with their translations, the translations with a probe that shows
every layer's result, and the probe with the model itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import RANDOM, Captured
from qcompile.torch_private import pytree
from qcompile.validation.against_float.model import Closeness, FloatModel
from qcompile.validation.blame import REFERENCE, blaming
from qcompile.validation.compare import differences, has_numbers
from qcompile.validation.end_to_end import compare_ends, sizes_moved
from qcompile.validation.outcome import Outcome, compare, compare_writes
from qcompile.validation.overflow import first_overflow
from qcompile.validation.probing.kernels import Kernels
from qcompile.validation.references.eager import Eager
from qcompile.validation.references.interface import Whole
from qcompile.validation.references.onnx_runtime import OnnxRuntimes
from qcompile.validation.results import Results, divides_by_scalar, formulas, is_exact
from qcompile.validation.translations import Translations, check_translations
from qcompile.validation.trial import Trial, graph_of, state_of
from qcompile.validation.verdict import NOTHING_COMPARED, Findings, Validation


class Comparison:
    def __init__(
        self,
        compiled: Callable[..., Any],
        eager: Callable[..., Any] | None,
        capture: Callable[[], Captured],
        inputs: Sequence[Any],
        onnx: Any = None,
    ) -> None:
        """Runs the model. The reference is `eager`, or else the ONNX model or file."""
        self._compiled, self._capture, self._trial = compiled, capture, Trial(inputs, eager)
        self._actual = self._trial.outcome(compiled)
        self._reference = OnnxRuntimes(onnx) if eager is None else Eager(eager, self._trial)
        diagnostics = getattr(getattr(compiled, "report", None), "diagnostics", ())
        self._found = Findings(notes=list(diagnostics))
        self._translations = Translations()
        self._kernels: Kernels | None = None

    def validation(self) -> Validation:
        """Stops at once if the bits are equal."""
        if self._is_equal_to_eager():
            self._found.method.append("equal to eager, bit for bit")
        else:
            self._compare_in_depth()
        return self._verdict()

    def thorough(self, float_model: FloatModel | None) -> Validation:
        """Also measures the layers, and fails if there was nothing to compare."""
        graph, found, actual = self._graph, self._found, self._actual
        is_sized = bool(graph and graph.graph.measured_sizes)
        ratios = float_model.outputs(self._compiled, actual.output, is_sized) if float_model else {}
        has_data = _has_data(actual)
        if has_data and self._is_equal_to_eager():
            found.method.append("equal to eager, bit for bit")
            if graph:
                self._note_overflow(graph)
                self._kernels = None if is_exact(graph) else self._probed(graph)
        else:
            self._compare_in_depth()
        self._require_substance(has_data)
        closeness = Closeness({}, [])
        if float_model and self._kernels:
            probe = self._kernels.probe
            closeness = float_model.compared(ratios, (probe.results, probe.evaluation))
        elif float_model:
            graph = graph and self._trial.as_taken(graph)
            ours = (Results(graph.graph), self._trial.evaluation(graph)) if graph else None
            closeness = float_model.compared(ratios, ours)
        found.notes[:0] = (x.text for x in closeness.ruins)
        return replace(
            self._verdict(),
            layers=self._kernels.layers(closeness.layers) if self._kernels else (),
            warning=closeness.ruins[0].headline if closeness.ruins else "",
        )

    def _verdict(self) -> Validation:
        found, reproduce = self._found, self._kernels.reproduce if self._kernels else None
        method = "; ".join(found.method)
        return Validation((*found.differences,), method, (*found.notes,), _reproduce=reproduce)

    @cached_property
    def _whole(self) -> Whole | None:
        if isinstance(self._reference, Eager):
            whole = self._reference.whole(state_of(self._compiled))
            self._found.notes += self._reference.notes
            return whole
        assert self._graph is not None
        return self._reference.whole(self._graph, self._trial.inputs)

    @cached_property
    def _graph(self) -> Captured | None:
        """The reference's. None if only eager can run that."""
        if isinstance(self._reference, Eager) and self._whole:
            with suppress(UnsupportedError, InputError, IndexError):
                return self._capture()
            return None
        with blaming(REFERENCE, "cannot be used on these inputs"):
            graph = self._capture()
            self._trial.evaluation(graph)
        return graph

    def _is_on_gpu(self) -> bool:
        tensors = pytree.tree_leaves((self._trial.inputs, state_of(self._compiled)))
        return any(getattr(x, "is_cuda", False) for x in tensors)

    def _is_equal_to_eager(self) -> bool:
        if not isinstance(self._reference, Eager) or self._whole is None:
            return False
        expected = self._whole.outcome
        return self._actual.changed == expected.changed and not compare(self._actual, expected)

    def _probed(self, graph: Captured) -> Kernels:
        return Kernels(self._compiled, graph, self._actual, self._trial)

    def _compare_in_depth(self) -> None:
        actual, whole, found = self._actual, self._whole, self._found
        if graph := self._graph:
            expected = self._expected(graph)
            self._check_translations(graph)
        else:
            # The compiled model's own graph then tells what it promises.
            assert whole is not None
            graph, expected = graph_of(self._compiled), whole
        apart = compare_writes(actual, expected.outcome, _writers(graph) if graph else {})
        if is_bitwise := graph is None or self._promises_bits(graph, expected):
            apart += compare(actual, expected.outcome)
            found.method.append(f"compared bit for bit with {expected.name}")
        elif graph and not sizes_moved(graph, actual.output, expected.outcome.output):
            apart += differences("output", actual.output, expected.outcome.output, True)
        if graph and (apart or not is_bitwise):
            self._kernels = self._probed(graph)
            found.differences += self._kernels.differences()
            found.method += [self._kernels.method] * (not is_bitwise)
        found.differences += apart
        found.method.append(self._translations.method(self._reference.name))
        if graph:
            self._note_overflow(graph)
            far_end = self._far_end(graph, expected)
            if not is_bitwise or far_end is not expected:
                compare_ends(
                    actual,
                    far_end,
                    graph,
                    self._trial,
                    found,
                    on_gpu=self._is_on_gpu(),
                    has_rounded_constants=self._translations.has_rounded_constants,
                )

    def _expected(self, graph: Captured) -> Whole:
        """What has the bits that the model promises, if it promises any."""
        if not isinstance(self._reference, Eager):
            name = "the ONNX graph as written, evaluated in NumPy"
        elif self._whole is None:
            name = f"the same ops on the codes, as eager refuses it ({self._reference.refusal})"
        elif graph.eager_faults:
            name = f"the same ops on the codes, as {graph.eager_faults[0]}"
        else:
            return self._whole
        with blaming(REFERENCE):
            return Whole(name, self._trial.as_written(graph))

    def _promises_bits(self, graph: Captured, expected: Whole) -> bool:
        """A formula of several roundings does not, unless it is our own evaluation."""
        return is_exact(graph) and (
            expected is not self._whole
            or not (
                formulas(graph.graph.all_nodes())
                or (self._is_on_gpu() and divides_by_scalar(graph))
            )
        )

    def _far_end(self, graph: Captured, expected: Whole) -> Whole:
        whole = self._whole
        if whole is None or RANDOM in graph.eager_faults:
            return expected
        if isinstance(self._reference, Eager) and graph.eager_faults:
            return expected if self._reference.has_undefined_elements else whole
        if self._translations.departures:
            return replace(whole, excuse=whole.excuse or "it departs from the standard")
        return whole

    def _check_translations(self, graph: Captured) -> None:
        try:
            captured, calls = self._reference.ops(graph)
        except (UnsupportedError, IndexError):
            return
        evaluation = self._trial.evaluation(captured)
        self._translations = check_translations(captured, calls, evaluation, self._reference)
        self._found.differences += self._translations.differences
        self._found.notes += self._translations.departures

    def _require_substance(self, has_data: bool) -> None:
        found, translations = self._found, self._translations
        if not (has_data or translations.saw_data or found.differences):
            found.differences.append(f"{NOTHING_COMPARED}: every result is empty or NaN")
        elif self._whole is None and translations.unchecked:
            first, *others = translations.unchecked
            text = f"{self._reference.name} runs neither the model on these inputs, nor {first}"
            text += f" and {len(others)} more of its ops" * bool(others)
            # Where eager refuses a move of native tensors, the promise is our own evaluation.
            if translations.saw_data or isinstance(self._reference, Eager):
                found.notes.append(f"{text}, so that translation is not checked")
            else:
                found.differences.append(f"{NOTHING_COMPARED}: {text}")

    def _note_overflow(self, captured: Captured) -> None:
        captured = self._trial.as_taken(captured)
        overflow = first_overflow(Results(captured.graph), self._trial.evaluation(captured))
        self._found.notes += filter(None, [overflow])


def _has_data(actual: Outcome) -> bool:
    """An empty result is an answer too, unless an input was empty."""
    results = actual.arrays(actual.changed).values()
    is_fed = all(0 not in getattr(x, "shape", ()) for x in actual.tensors.values())
    return has_numbers(results) or (is_fed and any(x.size == 0 for x in results))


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
