"""Stores the tables whose rows are looked up, such as embeddings, at their own width."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.formats import Integers
from qcompile.ir.graph import Graph, Node
from qcompile.ir.types import I8, U8, Array, is_same_array
from qcompile.lowering.weights.layout import planes_of

# A matrix that a route has packed, and a way to read it from its packed form.
Packed = tuple[Node, Callable[[], Node]]

_SMALLEST_BYTES = 1 << 16
_WIDEST_BITS = 6
_VECTOR = 32


def narrow_lookups(graph: Graph, packed: Sequence[Packed]) -> dict[Node, Callable[[Node], Node]]:
    """For each gather that can read fewer bytes, a function from its index to its result.

    A table that is also a product's weights is read from their packed form, and so stored once.
    """
    found: dict[Node, Callable[[Node], Node]] = {}
    stated = {x for y in graph.nodes if isinstance(y.op, ops.DecodeWeights) for x in y.inputs}
    for node in graph.nodes:
        if node.op != ops.Gather(0) or len(node.inputs) != 2 or node.inputs[0].rank != 2:
            continue
        table, values = node.inputs[0], build.value_of(node.inputs[0])
        if node not in stated and (values is None or values.nbytes < _SMALLEST_BYTES):
            continue
        if read := next((read for matrix, read in packed if _is_same(matrix, table)), None):
            found[node] = partial(node.op, read())
        elif values is not None and (number := _narrow_number(values, node in stated)):
            found[node] = partial(_rows, _in_planes(values, number), number, table)
    return found


def _is_same(matrix: Node, table: Node) -> bool:
    if matrix is table or matrix.type != table.type:
        return matrix is table
    if isinstance(matrix.op, ops.Unpack):
        return matrix.op == table.op and _is_same(*matrix.inputs, *table.inputs)
    a, b = known_value(matrix), known_value(table)
    return a is not None and b is not None and is_same_array(a, b)


def _narrow_number(table: Array, is_stated: bool) -> Integers | None:
    """Unless a format states its width, a table is narrowed only as far as vectors can read it."""
    if table.dtype not in (U8, I8) or not table.size:
        return None
    least = Integers.spanning(table)
    for bits in range(least.bits, 8 if is_stated else _WIDEST_BITS + 1):
        if is_stated or table.shape[1] % (8 // planes_of(bits)[-1][1] * _VECTOR) == 0:
            return Integers(bits, least.low)
    return None


def _in_planes(table: Array, number: Integers) -> list[Array]:
    """A row is cut into runs, of which the first goes in the lowest bits of the bytes."""
    planes, codes = [], table.view(U8) - np.uint8(number.low % 256)
    for low, width in planes_of(number.bits):
        count = 8 // width
        filled = np.pad(codes, ((0, 0), (0, rest))) if (rest := -codes.shape[1] % count) else codes
        runs = np.split(filled, count, 1)
        bits = ((run >> low & 2**width - 1) << at * width for at, run in enumerate(runs))
        planes.append(reduce(np.bitwise_or, bits))
    return planes


def _rows(planes: Sequence[Array], number: Integers, table: Node, index: Node) -> Node:
    parts = []
    for plane, (low, width) in zip(planes, planes_of(number.bits), strict=True):
        rows = ops.Gather(0)(build.constant(plane), index)
        shifted = (build.math("shift_right", rows, at) if at else rows for at in range(0, 8, width))
        runs = build.concat([build.math("and", x, 2**width - 1) for x in shifted], index.rank)
        runs = build.take_slice(runs, index.rank, 0, table.shape[1])
        parts.append(build.math("shift_left", runs, low) if low else runs)
    codes = build.cast(reduce(partial(build.math, "or"), parts), table.dtype)
    return build.math("add", codes, number.low) if number.low else codes
