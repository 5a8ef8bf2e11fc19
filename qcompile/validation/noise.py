"""How far float rounding alone can move a result.

Where terms cancel, or a quantize meets a tie, that is far more than any fixed tolerance. So the
graph is evaluated again with its sums and functions nudged by a few units in the last place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from qcompile.ir.evaluate import Interceptor
from qcompile.ir.graph import Node
from qcompile.ir.types import BOOL, F32, F64, Array
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import is_inexact

_LAST_PLACES = 8
# Each pattern of nudges is also tried reversed, so a value beside a tie surely crosses it.
_NUDGES = ((0, 1), (0, -1), (1, 1), (2, 1))


def _nudging(seed: int, sign: int) -> Interceptor:
    random = np.random.default_rng(seed)

    def nudged(x: Any) -> Any:
        if getattr(x, "dtype", BOOL) not in (F32, F64):
            return x
        step = x.dtype.type(sign * _LAST_PLACES * np.finfo(x.dtype).eps)
        return np.asarray(
            x * np.where(random.integers(2, size=x.shape, dtype=bool), 1 + step, 1 - step)
        )

    def intercept(node: Node, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if not is_inexact(node) or node.op.regions:
            return compute(*operands)
        return nudged(compute(*map(nudged, operands)))

    return intercept


def rounding_errors(evaluation: Evaluation, nodes: Sequence[Node]) -> list[Array]:
    """For each element of each node, the furthest that it moved."""
    plain = [x.astype(F64) for x in evaluation.values(nodes)]
    errors = [np.zeros(x.shape) for x in plain]
    for seed, sign in _NUDGES:
        with (
            suppress(IndexError, ValueError),
            np.errstate(all="ignore"),
        ):  # an index or a size moved
            moved = evaluation.values(nodes, _nudging(seed, sign))
            gaps = (
                np.nan_to_num(np.abs(a.astype(F64) - b), posinf=0)
                for a, b in zip(moved, plain, strict=True)
            )
            errors = list(map(np.maximum, errors, gaps))
    return errors
