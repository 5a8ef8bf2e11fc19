"""Ops with subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx

from qcompile.exporter.layers.control.branches import conditional
from qcompile.exporter.layers.control.loops import ENDLESS, Turn, flipped, repeated, row_of
from qcompile.exporter.onnx.deciding import UnlikeBranchesError
from qcompile.exporter.onnx.registry import Call, axis_of, translates
from qcompile.exporter.onnx.values import Value, moved, node_of, typed
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import BOOL, I64, DType, GraphError


@translates("If")
def if_(
    call: Call, condition: Node, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value]:
    if (known := call.sizes.decided(condition)) is not None:
        return call.inline(then_branch if known.item() else else_branch)
    dtypes: list[DType] = []

    def translated(branch: onnx.GraphProto) -> list[Node]:
        values = call.inline(branch)
        dtypes[:] = (value.dtype for value in values)
        return list(map(node_of, values))

    branches = [partial(translated, branch) for branch in (then_branch, else_branch)]
    try:
        results = conditional(call.sizes, condition, branches, lambda x: call.sizes.dims(x)[0])
    except GraphError as error:
        raise UnlikeBranchesError(str(error), condition) from None
    return list(map(typed, results, dtypes))


def _as_declared(scalar: Node, declared: onnx.ValueInfoProto) -> Node:
    return build.reshape(scalar, (1,) * len(declared.type.tensor_type.shape.dim))


@translates("Loop", narrow=True)
def loop(
    call: Call,
    count: Node | None = None,
    starts: Node | None = None,
    *first: Value,
    body: onnx.GraphProto,
) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even if the op was given none."""
    dtypes: list[DType] = []
    is_size = count is not None and (not call.sizes.steps or call.sizes.is_derived(count))
    limit = call.sizes.dims(count)[0] if count is not None and is_size else ENDLESS
    limit = min(limit, ENDLESS) if isinstance(limit, int) else limit

    def allowed(step: Dim, truth: Node | None) -> Node | None:
        if count is None or is_size:
            return truth and call.sizes.settled(truth)
        is_below = build.math("lt", step, build.reshape(count, ()))
        return is_below if truth is None else build.math("and", is_below, truth)

    def turn(step: Dim, states: list[Node]) -> Turn:
        own = map(_as_declared, (build.scalar(step, I64), build.scalar(1, BOOL)), body.input)
        goes_on, *values = call.inline(body, *own, *map(typed, states, (x.dtype for x in first)))
        dtypes[:] = (value.dtype for value in values)
        nodes = list(map(node_of, values))
        return Turn(nodes[: len(first)], nodes[len(first) :], allowed(step + 1, node_of(goes_on)))

    last, stacks = repeated(call.sizes, limit, list(map(node_of, first)), turn, allowed(0, starts))
    return list(map(typed, (*last, *stacks), dtypes))


@translates("Scan", narrow=True)
def scan(
    call: Call,
    *operands: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    first, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    given = zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    axes = [axis_of(axis, node_of(x).rank) for x, axis in given]
    count, *others = (node_of(x).shape[axis] for x, axis in zip(scanned, axes, strict=True))
    for other in others:
        call.sizes.require_equal(count, other)
    dtypes: list[DType] = []

    def turn(step: Dim, states: list[Node]) -> Turn:
        places = (count - 1 - step if x else step for x in scan_input_directions or [0] * len(axes))
        rows = (
            moved(x, partial(row_of, at=at, axis=axis))
            for x, at, axis in zip(scanned, places, axes, strict=True)
        )
        values = call.inline(body, *map(typed, states, (x.dtype for x in first)), *rows)
        dtypes[:] = (value.dtype for value in values)
        nodes = list(map(node_of, values))
        return Turn(nodes[: len(first)], nodes[len(first) :])

    last, stacks = repeated(call.sizes, count, list(map(node_of, first)), turn)
    for at, is_reversed in enumerate(scan_output_directions):
        stacks[at] = flipped(stacks[at]) if is_reversed else stacks[at]
    for at, place in enumerate(scan_output_axes):
        order = list(range(1, stacks[at].rank))
        order.insert(axis_of(place, stacks[at].rank), 0)
        stacks[at] = build.permute(stacks[at], order)
    return list(map(typed, (*last, *stacks), dtypes))
