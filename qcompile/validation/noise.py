"""How far float rounding alone can move a result.

Where terms cancel, or a quantize meets a tie, that is far more than any fixed tolerance. So the
graph is evaluated again with its sums and functions nudged by a few units in the last place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from qcompile.ir import ops
from qcompile.ir.evaluate import Interceptor
from qcompile.ir.graph import Node
from qcompile.ir.types import BF16, BOOL, F16, F32, F64, Array
from qcompile.validation.compare import TOLERANCES
from qcompile.validation.references.as_written import Evaluation
from qcompile.validation.results import formulas, is_arithmetic, is_inexact

_LAST_PLACES = 8
# Each pattern of nudges is also tried reversed, so a value beside a tie surely crosses it.
_PATTERNS = ((0, 1), (0, -1), (1, 1), (2, 1))
_HALF_ROUNDING = {F16: 2**-11, BF16: 2**-8}
# Each is x / 2 * (1 + y). Below zero the sum cancels, and y's last place is much of the result.
_GELUS = ops.Math("gelu"), ops.Math("gelu_tanh")


def _nudging(
    seed: int, sign: int, applies: Callable[[Node], bool], share: float = 0
) -> Interceptor:
    """Moves floats by that share of themselves, or by their last places if that is more."""
    random = np.random.default_rng(seed)

    def nudged(x: Any) -> Any:
        if getattr(x, "dtype", BOOL) not in (F32, F64):
            return x
        step = x.dtype.type(sign * max(share, _LAST_PLACES * np.finfo(x.dtype).eps))
        return np.asarray(
            x * np.where(random.integers(2, size=x.shape, dtype=bool), 1 + step, 1 - step)
        )

    def intercept(node: Node, compute: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if node.op.regions or not applies(node):
            return compute(*operands)
        if isinstance(node.op, ops.Quantize):
            return compute(nudged(operands[0]), *operands[1:])
        result = nudged(compute(*map(nudged, operands)))
        if share and node.op in _GELUS and result.dtype in (F32, F64):
            last_place = sign * np.finfo(result.dtype).eps
            result = np.asarray(
                result + np.nan_to_num(operands[0], posinf=0, neginf=0) * (last_place / 2)
            )
        return result

    return intercept


def nudges(nodes: Sequence[Node]) -> Iterator[Interceptor]:
    """For a run of many ops: the ways in which a right kernel may round, slightest first."""
    several, dtypes, data = formulas(nodes), {x.dtype for x in nodes}, set[Node]()
    for node in nodes:
        if isinstance(node.op, ops.Input) or data.intersection(node.inputs):
            data.add(node)

    def applies(node: Node) -> bool:
        is_widening = isinstance(node.op, ops.Cast) and node.inputs[0].dtype in _HALF_ROUNDING
        in_formula = node.origin in several and is_arithmetic(node)
        may_differ = isinstance(node.op, ops.Quantize) or is_widening or in_formula
        return is_inexact(node) or (may_differ and node in data)

    promised = TOLERANCES[F32 if F32 in dtypes else F64][0]
    for share in 0, max([promised, *(_HALF_ROUNDING.get(x, 0) for x in dtypes)]):
        yield from (_nudging(seed, sign, applies, share) for seed, sign in _PATTERNS)


def rounding_errors(evaluation: Evaluation, nodes: Sequence[Node]) -> list[Array]:
    """For each element of each node, the furthest that it moved."""
    plain = [x.astype(F64) for x in evaluation.values(nodes)]
    errors = [np.zeros(x.shape) for x in plain]
    for seed, sign in _PATTERNS:
        with (
            suppress(IndexError, ValueError),
            np.errstate(all="ignore"),
        ):  # an index or a size moved
            moved = evaluation.values(nodes, _nudging(seed, sign, is_inexact))
            gaps = (
                np.nan_to_num(np.abs(a.astype(F64) - b), posinf=0)
                for a, b in zip(moved, plain, strict=True)
            )
            errors = list(map(np.maximum, errors, gaps))
    return errors
