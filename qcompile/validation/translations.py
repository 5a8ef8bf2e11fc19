"""Checks what the exporter made of each op against the op's own framework, on equal inputs.

The other checks start from the captured graph, so they cannot see a fault in it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np

from qcompile.exporter.captured import Captured, SourceCall
from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, Origin, topological
from qcompile.ir.types import Array
from qcompile.runtime import seeds
from qcompile.validation.compare import array_difference, has_numbers
from qcompile.validation.distance import distances, free_share, unexplained
from qcompile.validation.judging import judged
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.references.interface import Reference
from qcompile.validation.results import promises_bits


@dataclass
class Translations:
    differences: list[str] = field(default_factory=list)
    checked: int = 0
    unchecked: list[Origin] = field(default_factory=list)  # which no reference runs
    departures: list[str] = field(default_factory=list)  # where two references disagree
    has_rounded_constants: bool = False  # whether any that was worked out differs in its last bits
    saw_data: bool = False  # whether a checked op gave numbers that depend on the inputs

    def method(self, reference: str) -> str:
        if not (total := self.checked + len(self.unchecked)):
            return f"no op alone could be compared with {reference}"
        return f"compared {self.checked} of {total} source ops with {reference}"


def check_translations(
    captured: Captured, calls: Sequence[SourceCall], evaluation: Evaluation, reference: Reference
) -> Translations:
    """`evaluation` is used up."""
    found, known, from_data = Translations(), evaluation.known, set(captured.graph.inputs)
    entropy = captured.graph.inputs[-1] if seeds.SPEC in captured.signature.state else None
    for call in calls:
        if any(bool(evaluation.values([choice])[0]) != holds for choice, holds in call.path):
            continue
        results = [node for value in call.results for node in reference.buffers(value)]
        given = list(map(reference.buffers, call.operands))
        try:
            operands = list(map(evaluation.values, given))
            for nodes, values in zip(given, operands, strict=True):
                if from_data.intersection(_edge(topological(nodes, known), known)):
                    from_data.update(nodes)
                known.update(zip(nodes, values, strict=True))
            alone = _Alone(results, {x for nodes in given for x in nodes}, evaluation, captured)
        except (IndexError, KeyError, ValueError):  # it is in a loop's body, or never runs
            continue
        from_data.update(results if from_data.intersection(alone.edge) else ())
        if entropy not in alone.edge and _compared(call, alone, operands, reference, found):
            found.saw_data |= bool(from_data.intersection(results)) and has_numbers(alone.values)
        known.update(zip(results, alone.values, strict=True))
    return found


def _edge(steps: Sequence[Node], known: Container[Node]) -> list[Node]:
    return list(dict.fromkeys(x for step in steps for x in step.inputs if x in known))


class _Alone:
    """One op's translation, cut off from the rest of the graph and evaluated."""

    def __init__(
        self, results: list[Node], operands: set[Node], evaluation: Evaluation, captured: Captured
    ) -> None:
        # The results are known already if they are also those of a group of ops.
        known = evaluation.known.keys() - (set(results) - operands - set(captured.graph.inputs))
        steps = topological(results, known)
        self.edge = [*_edge(steps, known), *(x for x in results if x in known)]
        made = {x: ops.Input(at, x.type)() for at, x in enumerate(self.edge)}
        self.evaluation = evaluation.knowing({made[x]: evaluation.known[x] for x in made})
        for step in steps:
            made[step] = step.with_inputs(*(made[x] for x in step.inputs))
        graph = Graph(tuple(self.evaluation.known), tuple(made[x] for x in results))
        self.graph = captured.finish(graph) if captured.finish else graph
        self.values = self.evaluation.values(self.graph.outputs)

    def fault(
        self, op: str, theirs: list[Array], found: Translations, *, is_group: bool
    ) -> str | None:
        if len(self.values) != len(theirs):
            return f"it gives {len(self.values)} tensors, and the reference {len(theirs)}"
        for node, a, b in zip(self.graph.outputs, self.values, theirs, strict=True):
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                return array_difference(a, b, exact=True)
            if np.array_equal(a, b):
                continue
            if is_group:
                return self._fault_of_group(theirs, found)
            steps = topological([node], self.evaluation.known)
            exact = promises_bits(op, steps)
            # Frameworks do not promise the sign of a zero.
            if text := judged(node, a, np.where(a == b, a, b), self.evaluation, exact=exact):
                return text
            found.has_rounded_constants |= isinstance(node.op, ops.Constant)
        return None

    def _fault_of_group(self, theirs: list[Array], found: Translations) -> str | None:
        def named(arrays: list[Array]) -> dict[str, Array]:
            return {f"result {at}": x for at, x in enumerate(arrays)}

        nodes = list(self.graph.all_nodes())
        share = free_share(nodes, has_rounded_constants=found.has_rounded_constants)
        far = [x for x in distances(named(self.values), named(theirs)) if x.exceeds(share)]
        left = unexplained(
            far, nodes, lambda x: named(self.evaluation.values(self.graph.outputs, x))
        )
        return f"{left[0].name} differs {left[0]}" if left else None


def _compared(
    call: SourceCall,
    alone: _Alone,
    operands: list[list[Array]],
    reference: Reference,
    found: Translations,
) -> bool:
    """Whether a reference ran the op. Adds to `found` what that showed."""
    faults: list[tuple[str, str]] = []
    for answer in reference.answers(call, operands):
        fault = alone.fault(
            call.origin.op, answer.buffers, found, is_group=reference.is_group(call)
        )
        if fault is None:
            found.departures += (
                f"{call.origin} follows {answer.name}, from which {name} departs: {text}"
                for name, text in faults
            )
            break
        faults.append((answer.name, fault))
    else:
        if not faults:
            found.unchecked.append(call.origin)
            return False
        name, text = faults[0]
        found.differences.append(f"{call.origin}: its translation differs from {name}: {text}")
    found.checked += 1
    return True
