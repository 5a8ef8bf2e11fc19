"""Short ways to make nodes. They broadcast as NumPy does, and skip ops that would do nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.ops.elementwise import convert
from qcompile.ir.ops.reduction import Reducer
from qcompile.ir.polynomial import Dim, Expr, Shape, atoms_of
from qcompile.ir.types import I64, Array, DType, TupleType, expect, replaced

Number = float | Dim


def constant(value: Array) -> Node:
    return ops.Constant(value)()


def scalar(value: Number, dtype: DType) -> Node:
    if isinstance(value, Expr):
        return cast(ops.Size(value)(), dtype)
    with np.errstate(all="ignore"):
        return constant(convert(np.array(value), dtype))


def full(shape: Shape, value: Number, dtype: DType) -> Node:
    return broadcast(scalar(value, dtype), shape)


def value_of(node: Node) -> Array | None:
    return node.op.value if isinstance(node.op, ops.Constant) else None


def results(node: Node) -> list[Node]:
    assert isinstance(node.type, TupleType)
    return [ops.Result(index)(node) for index in range(len(node.type.members))]


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else ops.Cast(dtype)(x)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else ops.Reshape(tuple(shape))(x)


def flatten(x: Node) -> Node:
    return reshape(x, (x.type.size,))


def permute(x: Node, order: Sequence[int]) -> Node:
    return x if list(order) == list(range(x.rank)) else ops.Permute(tuple(order))(x)


def along(x: Node, axis: int, rank: int) -> Node:
    """A vector, laid along one axis of a tensor of this rank."""
    return reshape(x, replaced((1,) * rank, axis, x.type.size))


def iota(length: Dim, axis: int = 0, rank: int = 1) -> Node:
    return along(ops.Iota(length)(), axis, rank)


def fitted(x: Node, shape: Shape) -> Node:
    """`x` at the rank of `shape`. Sizes that are equal only at run time take `shape`'s form."""
    if not x.shape:
        return x
    own = x.shape
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    expect(len(own) <= len(shape), f"cannot broadcast {x.type} to {shape}")
    own = (1,) * (len(shape) - len(own)) + own
    for have, want in zip(own, shape, strict=True):
        static = isinstance(have, int) and isinstance(want, int)
        expect(have in (1, want) or not static, f"cannot broadcast {x.type} to {shape}")
    sizes = [1 if have == 1 else want for have, want in zip(own, shape, strict=True)]
    return _with_sizes(reshape(x, own), sizes)


def _with_sizes(x: Node, shape: Sequence[Dim]) -> Node:
    """One axis at a time, since a reshape of several checks only the number of elements."""
    for axis, size in enumerate(shape):
        x = reshape(x, replaced(x.shape, axis, size))
    return x


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    x = fitted(x, tuple(shape))
    return x if x.shape == tuple(shape) else ops.Broadcast(tuple(shape))(x)


def common_shape(operands: Sequence[Node]) -> Shape:
    rank = max(x.rank for x in operands)
    columns = zip(*((1,) * (rank - x.rank) + x.shape for x in operands), strict=True)
    # Sizes that differ in form are checked to be equal at each call, so take the plainest.
    return tuple(
        min((dim for dim in dims if dim != 1), key=_intricacy, default=1) for dims in columns
    )


def _intricacy(dim: Dim) -> int:
    return sum(1 + len(atom.operands) for atom in atoms_of(dim))


def aligned(operands: Sequence[Node]) -> list[Node]:
    shape = common_shape(operands)
    return [fitted(x, shape) for x in operands]


def elementwise(op: ops.Elementwise, *operands: Node) -> Node:
    return op(*aligned(operands))


def math(function: str, *operands: Node | Number) -> Node:
    """Numbers take the dtype of the first node."""
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    nodes = (x if isinstance(x, Node) else scalar(x, dtype) for x in operands)
    return elementwise(ops.Math(function), *nodes)


def where(mask: Node, then: Node, otherwise: Node) -> Node:
    return elementwise(ops.Where(), mask, then, otherwise)


def take_slice(x: Node, axis: int, start: Dim, count: Dim, step: int = 1) -> Node:
    if (start, step, count) == (0, 1, x.shape[axis]):
        return x
    return ops.Slice(axis, start, step, count)(x)


def concat(parts: Sequence[Node], axis: int) -> Node:
    kept = [x for x in parts if x.shape[axis] != 0] or [parts[0]]
    kept = [_with_sizes(x, replaced(kept[0].shape, axis, x.shape[axis])) for x in kept]
    return kept[0] if len(kept) == 1 else ops.Concat(axis)(*kept)


def pad_with(x: Node, axis: int, before: Dim, after: Dim, value: Node) -> Node:
    """Pads one axis with a value that broadcasts. Negative widths crop."""
    start, end = (
        -width if isinstance(width, int) and width < 0 else 0 for width in (before, after)
    )
    x = take_slice(x, axis, start, x.shape[axis] - start - end)
    first, last = (
        broadcast(value, replaced(x.shape, axis, n)) for n in (before + start, after + end)
    )
    return concat([first, x, last], axis)


def checked(index: Node, size: Dim, *, wrap: bool) -> Node:
    return ops.CheckIndex(size, wrap)(index)


def gather(x: Node, axis: int, indices: Sequence[Node]) -> Node:
    return ops.Gather(axis)(x, *aligned(indices))


def count(weights: Node) -> Node:
    """The sum of a vector, as a scalar."""
    return reshape(ops.Reduce("add", (0,))(cast(weights, I64)), ())


def reduce(function: Reducer, x: Node, axes: Sequence[int]) -> Node:
    """The axes stay, with size one."""
    axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    return ops.Reduce(function, tuple(axes))(x) if axes else x


def softmax(x: Node, axis: int, *, safe: bool) -> tuple[Node, Node]:
    """The weights and the log of their sum. A safe softmax gives zeros for a row that is all
    masked.
    """
    top = reduce("max", x, [axis])
    zero = scalar(0, x.dtype)
    top = where(math("eq", top, -np.inf), zero, top) if safe else top
    powers = math("exp", math("sub", x, top))
    sums = reduce("add", powers, [axis])
    factor = math("div", 1, sums)
    factor = where(math("eq", sums, 0), zero, factor) if safe else factor
    return math("mul", powers, factor), math("add", top, math("log", sums))


def windows(x: Node, axis: int, count: Dim, size: int, stride: int, dilation: int = 1) -> Node:
    """Replaces an axis by two: the window, and the position within it."""
    covered = take_slice(x, axis, 0, (count - 1) * stride + (size - 1) * dilation + 1)
    starts, steps = math("mul", iota(count, 0, 2), stride), math("mul", iota(size, 1, 2), dilation)
    return gather(covered, axis, [math("add", starts, steps)])


def to_channels_last(x: Node) -> Node:
    return permute(x, [0, *range(2, x.rank), 1])


def to_channels_first(x: Node) -> Node:
    return permute(x, [0, x.rank - 1, *range(1, x.rank - 1)])
