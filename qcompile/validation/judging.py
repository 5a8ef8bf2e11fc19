"""Holds one result to the accuracy class of the ops that computed it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from qcompile.ir.graph import Accuracy, Node, topological
from qcompile.ir.types import F64, Array, is_float
from qcompile.validation.compare import TOLERANCES, array_difference
from qcompile.validation.noise import rounding_errors
from qcompile.validation.references.as_written import Evaluation

_FUNCTION_ERROR = 1e-6
_ROUNDING_MARGIN = 3


def judged(
    node: Node,
    actual: Array,
    expected: Array,
    evaluation: Evaluation,
    *,
    exact: bool,
    step: Callable[[], float | None] = lambda: None,
) -> str | None:
    """What is wrong with `actual`, if anything. The node's operands are known to `evaluation`."""
    steps = topological([node], evaluation.known)
    # A result is only as precise as what it was computed from.
    floats = [x.dtype for x in (*steps, node) if x.dtype in TOLERANCES]
    precision = max(floats, key=TOLERANCES.__getitem__, default=F64)
    slack = _FUNCTION_ERROR * (
        precision != F64 and any(x.accuracy is Accuracy.APPROXIMATE for x in steps)
    )
    differ = partial(array_difference, actual, expected, exact=exact, precision=precision)
    if differ(slack=slack) is None:
        return None
    if not exact:
        (errors,) = rounding_errors(evaluation, [node])
        slack = (
            max(slack, _ROUNDING_MARGIN * float(errors.max(initial=0)))
            if is_float(node.dtype)
            else 0
        )
    return differ(slack=slack, step=step())
