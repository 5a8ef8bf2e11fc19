"""Finds where a model's values stop being finite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qcompile.ir.graph import Node, Origin
from qcompile.ir.types import BOOL, is_float
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import Results


def first_overflow(results: Results, evaluation: Evaluation) -> str | None:
    """The first op that turns finite values into infinity or NaN. A mask's constant is not that."""
    causes, found = set[Origin](), list[str]()

    def is_finite(x: Any) -> bool:
        return not is_float(getattr(x, "dtype", BOOL)) or bool(np.isfinite(x).all())

    def watch(node: Node, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
        value = compute(*operands)
        if not found and node.inputs and not is_finite(value):
            causes.update([node.origin] if all(map(is_finite, operands)) else ())
            if node.origin in causes and node in results.keys:
                kind = "NaN" if np.isnan(value).any() else "infinity"
                share = f"{np.size(value) - np.isfinite(value).sum():,} of {np.size(value):,}"
                found.append(f"{node.origin} turns finite values into {kind}, in {share} elements")
        return value

    evaluation.values(results.graph.outputs, watch)
    return found[0] if found else None
