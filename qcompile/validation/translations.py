"""Checks what the exporter made of each op against the op's own framework, on equal inputs.

The other checks start from the captured graph, so they cannot see a fault in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from qcompile.exporter.captured import SourceCall
from qcompile.ir.graph import Node, topological
from qcompile.ir.types import Array
from qcompile.validation.judging import judged
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import is_formula, is_inexact


class Framework(Protocol):
    name: str

    def buffers(self, value: Any) -> list[Node]:
        """The nodes that hold an operand or a result."""

    def answers(self, call: SourceCall, operands: list[list[Array]]) -> Iterator[list[Array]]:
        """The buffers of the call's results, from each implementation that can be trusted on it."""


@dataclass(frozen=True)
class Translations:
    differences: list[str]
    checked: int
    total: int


def check_translations(
    calls: Sequence[SourceCall], evaluation: Evaluation, framework: Framework
) -> Translations:
    """`evaluation` is used up."""
    differences, checked, total = list[str](), 0, 0

    def kept(nodes: Sequence[Node], values: Sequence[Array]) -> list[Array]:
        evaluation.known.update(zip(nodes, values, strict=True))
        return list(values)

    for call in calls:
        if any(bool(evaluation.values([choice])[0]) != holds for choice, holds in call.path):
            continue
        total += 1
        results = [node for value in call.results for node in framework.buffers(value)]
        try:
            operands = [
                kept(nodes, evaluation.values(nodes))
                for nodes in map(framework.buffers, call.operands)
            ]
            ours = evaluation.values(results)
        except (IndexError, KeyError, ValueError):  # nothing uses its results, so it never runs
            continue
        faults = []
        for theirs in framework.answers(call, operands):
            faults.append(_fault(results, ours, theirs, evaluation))
            if faults[-1] is None:
                break
        checked += bool(faults)
        if faults and faults[-1] is not None:
            differences.append(
                f"{call.origin}: its translation differs from {framework.name}: {faults[0]}"
            )
        kept(results, ours)
    return Translations(differences, checked, total)


def _fault(
    nodes: list[Node], ours: list[Array], theirs: list[Array], evaluation: Evaluation
) -> str | None:
    if len(ours) != len(theirs):
        return f"it gives {len(ours)} tensors, and the reference {len(theirs)}"
    for node, a, b in zip(nodes, ours, theirs, strict=True):
        if (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(a, b):
            continue
        steps = topological([node], evaluation.known)
        exact = not any(map(is_inexact, steps)) and not is_formula(steps)
        # Frameworks do not promise the sign of a zero.
        signed = np.where(a == b, a, b) if (a.dtype, a.shape) == (b.dtype, b.shape) else b
        if text := judged(node, a, signed, evaluation, exact=exact):
            return text
    return None
