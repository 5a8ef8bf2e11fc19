"""Ops that copy elements without changing them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from qcompile.ir.arithmetic import (
    choose,
    flat_index,
    floor_divide,
    minimum,
    remainder,
    running_totals,
    split_index,
)
from qcompile.ir.graph import Condition, Fusion, Op, at_most, same_size
from qcompile.ir.polynomial import Dim, Shape, Substitution, product
from qcompile.ir.types import (
    BOOL,
    F32,
    F64,
    I64,
    Array,
    TensorType,
    broadcast_shapes,
    expect,
    is_integer,
    replaced,
)

Combiner = Literal["add", "mul", "max", "min"]
_COMBINERS: dict[Combiner, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@dataclass(frozen=True)
class Move(Op):
    """Takes every element from the first operand."""


@dataclass(frozen=True)
class Reindex(Move):
    """A move whose index map depends on sizes alone."""

    def source(self, coordinates: Shape, operand: Shape) -> Shape:
        """Where in an operand of this shape the result's element at `coordinates` comes from."""
        raise NotImplementedError


def reshape_groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The smallest runs of axes that hold the same elements in both shapes."""
    groups = []
    start = (0, 0)
    for stop in range(1, len(old)):
        size = product(old[start[0] : stop])
        candidates = range(start[1] + 1, len(new))
        match = next((end for end in candidates if product(new[start[1] : end]) == size), None)
        if match is not None and size != 0:
            groups.append((range(start[0], stop), range(start[1], match)))
            start = (stop, match)
        elif size == 1:
            groups.append((range(start[0], stop), range(start[1], start[1])))
            start = (stop, start[1])
    return [*groups, (range(start[0], len(old)), range(start[1], len(new)))]


@dataclass(frozen=True)
class Reshape(Reindex):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        difference = operands[0].size - product(self.shape)
        expect(
            difference == 0 or not isinstance(difference, int),
            f"cannot reshape {operands[0]} to {self.shape}",
        )
        return TensorType(operands[0].dtype, self.shape)

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        (x,) = operands
        changed = [(a, b) for a, b in zip(x.shape, self.shape, strict=False) if a != b]
        if x.rank == len(self.shape) and len(changed) == 1 and x.size != product(self.shape):
            before, after = changed[0]
            if not isinstance(before - after, int):  # one size in two forms, even if x is empty
                return same_size(before, after)
        return same_size(x.size, product(self.shape))

    def source(self, coordinates: Shape, operand: Shape) -> Shape:
        result: Shape = ()
        for old, new in reshape_groups(operand, self.shape):
            flat = flat_index(coordinates[new.start : new.stop], self.shape[new.start : new.stop])
            result += split_index(flat, operand[old.start : old.stop])
        return result

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return operands[0].reshape([sizes.integer(dim) for dim in self.shape])


@dataclass(frozen=True)
class Permute(Reindex):
    order: tuple[int, ...]

    @property
    def inverse(self) -> Permute:
        return Permute(tuple(self.order.index(axis) for axis in range(len(self.order))))

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(sorted(self.order) == list(range(x.rank)), f"cannot permute {x} by {self.order}")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def source(self, coordinates: Shape, operand: Shape) -> Shape:
        return tuple(coordinates[axis] for axis in self.inverse.order)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return operands[0].transpose(self.order)


@dataclass(frozen=True)
class Broadcast(Reindex):
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        fits = broadcast_shapes([x.shape, self.shape]) == self.shape
        expect(fits, f"cannot broadcast {x} to {self.shape}")
        return TensorType(x.dtype, self.shape)

    def source(self, coordinates: Shape, operand: Shape) -> Shape:
        return tuple(0 if dim == 1 else at for at, dim in zip(coordinates, operand, strict=False))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], [sizes.integer(dim) for dim in self.shape])


@dataclass(frozen=True)
class AxisMove(Reindex):
    """Rearranges one axis and leaves the others alone."""

    axis: int

    def length(self, size: Dim) -> Dim:
        raise NotImplementedError

    def position(self, at: Dim, size: Dim) -> Dim:
        raise NotImplementedError

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.length(x.shape[self.axis])))

    def source(self, coordinates: Shape, operand: Shape) -> Shape:
        position = self.position(coordinates[self.axis], operand[self.axis])
        return replaced(coordinates, self.axis, position)


@dataclass(frozen=True)
class Slice(AxisMove):
    """`count` elements, `step` apart. A negative step flips."""

    start: Dim
    step: int
    count: Dim

    def length(self, size: Dim) -> Dim:
        return self.count

    def position(self, at: Dim, size: Dim) -> Dim:
        return self.start + at * self.step

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        size = operands[0].shape[self.axis]
        ends = (self.start, self.position(self.count - 1, size))
        first, last = ends if self.step > 0 else ends[::-1]
        for condition in (at_most(0, first), at_most(last + 1, size)):
            yield Condition(choose(self.count - 1, condition.margin, 0), condition.text)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        positions = sizes.integer(self.start) + self.step * np.arange(sizes.integer(self.count))
        return operands[0].take(positions, self.axis)


@dataclass(frozen=True)
class Tile(AxisMove):
    """The whole axis, several times over: a b a b."""

    times: Dim

    def length(self, size: Dim) -> Dim:
        return size * self.times

    def position(self, at: Dim, size: Dim) -> Dim:
        return remainder(at, size)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        times = [1] * operands[0].ndim
        times[self.axis] = sizes.integer(self.times)
        return np.tile(operands[0], times)


@dataclass(frozen=True)
class Repeat(AxisMove):
    """Each element of the axis, several times over: a a b b."""

    times: Dim

    def length(self, size: Dim) -> Dim:
        return size * self.times

    def position(self, at: Dim, size: Dim) -> Dim:
        return floor_divide(at, self.times)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.repeat(operands[0], sizes.integer(self.times), self.axis)


@dataclass(frozen=True)
class Roll(AxisMove):
    shift: Dim

    def length(self, size: Dim) -> Dim:
        return size

    def position(self, at: Dim, size: Dim) -> Dim:
        moved = at - remainder(self.shift, size)
        return choose(moved, moved, moved + size)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.roll(operands[0], sizes.integer(self.shift), self.axis)


@dataclass(frozen=True)
class Pad(AxisMove):
    """Padding with the operand's own elements. Padding with a value is a `Concat`."""

    before: Dim
    after: Dim
    mode: Literal["reflect", "edge", "wrap"]

    def length(self, size: Dim) -> Dim:
        return size + self.before + self.after

    def position(self, at: Dim, size: Dim) -> Dim:
        inside = at - self.before
        early, late = {
            "reflect": (-inside, 2 * (size - 1) - inside),
            "edge": (0, size - 1),
            "wrap": (inside + size, inside - size),
        }[self.mode]
        return choose(inside, choose(inside - size, late, inside), early)

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        size = operands[0].shape[self.axis]
        for width in (self.before, self.after):
            needed = {"reflect": width + 1, "edge": minimum(width, 1), "wrap": width}[self.mode]
            yield at_most(needed, size)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        before, after = sizes.integer(self.before), sizes.integer(self.after)
        size = operands[0].shape[self.axis]
        positions = np.pad(np.arange(size), (max(before, 0), max(after, 0)), self.mode)
        kept = positions[max(-before, 0) : len(positions) - max(-after, 0)]
        return operands[0].take(kept, self.axis)


def indexed_shape(x: TensorType, axis: int, indices: tuple[TensorType, ...]) -> Shape:
    expect(indices and 0 <= axis <= x.rank - len(indices), f"cannot index {x} at axis {axis}")
    expect(all(index.dtype == I64 for index in indices), "indices must be int64")
    picked = broadcast_shapes(index.shape for index in indices)
    return (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :])


@dataclass(frozen=True)
class Gather(Move):
    """Operands: data, then one index per axis from `axis` on. The indices are in range."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, indexed_shape(operands[0], self.axis, operands[1:]))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.asarray(operands[0][(slice(None),) * self.axis + operands[1:]])


@dataclass(frozen=True)
class Scatter(Op):
    """Operands: data, values, then indices as for `Gather`. Of equal indices, the last wins."""

    fusion = Fusion.ALONE
    lowering = "scatter"

    axis: int
    accumulate: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        data, values, *indices = operands
        expected = TensorType(data.dtype, indexed_shape(data, self.axis, tuple(indices)))
        expect(values == expected, f"scatter needs values of type {expected}, not {values}")
        adds = is_integer(data.dtype) or data.dtype in (F32, F64)
        expect(adds or not self.accumulate, f"cannot accumulate {data.dtype.name}")
        return data

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        data, values, *indices = operands
        flat = np.arange(data.size).reshape(data.shape)[(slice(None),) * self.axis + (*indices,)]
        result = data.flatten()
        if self.accumulate:
            _COMBINERS[combiner_of(self)].at(result, flat.ravel(), values.ravel())
        else:
            np.put(result, flat.ravel(), values.ravel())
        return result.reshape(data.shape)


@dataclass(frozen=True)
class CombiningScatter(Scatter):
    """A scatter that accumulates by another function than addition."""

    accumulate: bool = field(default=True, init=False)
    function: Combiner = field(kw_only=True)


def combiner_of(op: Op) -> Combiner:
    """The function by which a scatter or a write accumulates."""
    return op.function if isinstance(op, CombiningScatter) else "add"


@dataclass(frozen=True)
class LastWriter(Scatter):
    """A scatter of the writes' own numbers: for each place, which write reaches it last."""


@dataclass(frozen=True)
class Write(Op):
    """A scatter into the memory of its first operand, which is an input or another write.

    It has an index for every axis. No rule may move it.
    """

    fusion = Fusion.ALONE
    lowering = "scatter"

    accumulate: bool

    def infer(self, *operands: TensorType) -> TensorType:
        return Scatter(0, self.accumulate).infer(*operands)

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return Scatter(0, self.accumulate).evaluate(sizes, *operands)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        expect(operands and all(self.axis < x.rank for x in operands), "concat has no such axis")
        others = {(x.dtype, replaced(x.shape, self.axis, 1)) for x in operands}
        expect(len(others) == 1, f"cannot concatenate {', '.join(map(str, operands))}")
        length = running_totals(x.shape[self.axis] for x in operands)[-1]
        return TensorType(operands[0].dtype, replaced(operands[0].shape, self.axis, length))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class ConcatInTurn(Concat):
    """Writes its parts one after another, so that its code does not branch on their lengths."""

    fusion = Fusion.ALONE
    lowering = "concat"

    @property
    def name(self) -> str:
        return "concat"


@dataclass(frozen=True)
class Positions(Op):
    """Each position of a vector, as often as the vector says: the set bits of a mask, say."""

    fusion = Fusion.ALONE
    lowering = "positions"

    count: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(x.rank == 1 and (x.dtype == BOOL or is_integer(x.dtype)), f"no positions in {x}")
        return TensorType(I64, (self.count,))

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return np.repeat(np.arange(operands[0].size, dtype=I64), operands[0].astype(I64))
