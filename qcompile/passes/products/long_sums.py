"""An integer product whose sums could overflow 32 bits is taken in parts, and added in 64."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import ceil_divide, interval, maximum, minimum
from qcompile.ir.graph import Graph, Node
from qcompile.ir.ops.contraction import MOST_INTEGER_TERMS
from qcompile.ir.polynomial import Dim, Substitution, product
from qcompile.ir.types import F32, I32, I64
from qcompile.passes.products.centring import moved_first

_PART = 2**15  # terms, which fill whole steps of every kernel

IsLong = Callable[[Dim], bool]


def is_long_in(model: Graph) -> IsLong:
    """Parts cost time, so a symbolic length has them only if its example or its maximum is long."""
    typical = Substitution(model.hints)

    def is_long(terms: Dim) -> bool:
        if interval(terms)[1] <= MOST_INTEGER_TERMS:
            return False
        lengths = [typical(terms), *(x.margin + terms for x in model.conditions)]
        return any(isinstance(x, int) and x > MOST_INTEGER_TERMS for x in lengths)

    return is_long


def split_long_sum(node: Node, *, is_long: IsLong) -> Node | None:
    """For a source that asks for the 32-bit sums themselves."""
    if not isinstance(node.op, ops.Contraction) or node.dtype == F32:
        return None
    if not is_long(node.op.terms(node.inputs[1].type)):
        return None
    return build.cast(wide_sums(node), I32)


def wide_sums(node: Node) -> Node:
    """The product, exactly, in 64 bits."""
    assert isinstance(node.op, ops.Contraction)
    terms = node.op.terms(node.inputs[1].type)
    if not isinstance(terms, int):
        return _by_batches(node)
    if terms <= MOST_INTEGER_TERMS:
        return build.cast(node, I64)
    parts = _of_convolution(node) if isinstance(node.op, ops.Convolution) else _of_matmul(node)
    return reduce(partial(build.math, "add"), map(wide_sums, parts))


def _runs(length: Dim, terms: Dim) -> Iterator[tuple[int, int]]:
    """The start and the size of each part of an axis."""
    assert isinstance(length, int)
    assert isinstance(terms, int)
    size = max(_PART * length // terms, 1)
    return ((start, min(size, length - start)) for start in range(0, length, size))


def _on_codes(move: Node) -> Node:
    """So that each part can still multiply bytes."""
    return moved_first(move) or move


def _sliced(x: Node, axis: int, start: Dim, count: Dim) -> Node:
    return _on_codes(ops.Slice(axis, start, 1, count)(x))


def _of_matmul(node: Node) -> Iterator[Node]:
    a, b = node.inputs
    for run in _runs(a.shape[-1], a.shape[-1]):
        yield node.op(_sliced(a, a.rank - 1, *run), _sliced(b, b.rank - 2, *run))


def _of_convolution(node: Node) -> Iterator[Node]:
    op, (x, w) = node.op, node.inputs
    assert isinstance(op, ops.Convolution)
    axis = max(range(3), key=lambda at: (w.shape[at], at))
    for start, count in _runs(w.shape[axis], op.terms(w.type)):
        if axis == 2:
            grouped = build.reshape(x, (*x.shape[:3], op.groups, w.shape[2]))
            grouped = _sliced(_on_codes(grouped), 4, start, count)
            data = build.reshape(grouped, (*x.shape[:3], op.groups * count))
        else:
            step = op.dilations[axis]
            length = x.shape[axis + 1] - (w.shape[axis] - count) * step
            data = _sliced(x, axis + 1, start * step, length)
        yield op(data, _sliced(w, axis, start, count))


def _by_batches(node: Node) -> Node:
    """A symbolic length has a symbolic number of parts: the batches of one matmul."""
    a, b = node.inputs
    batch, (rows, terms), columns = product(a.shape[:-2]), a.shape[-2:], b.shape[-1]
    count = maximum(ceil_divide(terms, _PART), 1)
    size = minimum(ceil_divide(terms, count), _PART)
    a, b = (
        build.pad_with(x, axis, 0, count * size - terms, build.scalar(0, x.dtype))
        for x, axis in ((a, a.rank - 1), (b, b.rank - 2))
    )
    a = build.permute(build.reshape(a, (batch, rows, count, size)), (0, 2, 1, 3))
    parts = node.op(
        build.reshape(a, (batch * count, rows, size)),
        build.reshape(b, (batch * count, size, columns)),
    )
    parts = build.reshape(build.cast(parts, I64), (batch, count, rows, columns))
    return build.reshape(build.reduce("add", parts, [1]), node.shape)
