"""What a kernel computes for one element: an expression of its loop coordinates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, interval, is_nonnegative, recombine
from qcompile.ir.graph import Node
from qcompile.ir.ops.elementwise import APPROXIMATE
from qcompile.ir.ops.reduction import Reducer
from qcompile.ir.polynomial import Atom, Dim, Substitution, Symbol, atoms_of, short_key, symbols_of
from qcompile.ir.types import I64, Array, DType, name_of


class Scalar:
    """Expressions with equal keys are equal."""

    def __init__(
        self,
        dtype: DType,
        label: str,
        children: tuple[Scalar, ...] = (),
        dims: tuple[Dim, ...] = (),
    ) -> None:
        self.dtype, self.children, self.dims = dtype, children, dims
        self.key: str = short_key(
            f"{label}({', '.join([*(c.key for c in children), *map(str, dims)])})"
        )

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(c.symbols for c in self.children), *map(symbols_of, self.dims))

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return self


class Literal(Scalar):
    def __init__(self, value: Array) -> None:
        super().__init__(value.dtype, f"{name_of(value.dtype)}:{value.tobytes().hex()}")
        self.value = value.reshape(())


class Coordinate(Scalar):
    def __init__(self, dim: Dim) -> None:
        super().__init__(I64, "at", dims=(dim,))

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return Coordinate(rewrite(self.dims[0]))


class Provided(Scalar):
    """A value that the schedule hands to the emitter. It changes wherever `place` does."""

    def __init__(self, dtype: DType, place: Dim) -> None:
        super().__init__(dtype, "provided", dims=(place,))


class Load(Scalar):
    """An element of a node that is in memory. `name` stands for the node in keys."""

    def __init__(self, buffer: Node, name: str, offset: Dim) -> None:
        super().__init__(buffer.dtype, name, dims=(offset,))
        self.buffer, self.name, self.offset = buffer, name, offset

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return Load(self.buffer, self.name, recombine(rewrite(self.offset)))


class Apply(Scalar):
    def __init__(self, op: ops.Elementwise, *operands: Scalar) -> None:
        super().__init__(op.result_dtype(*(x.dtype for x in operands)), repr(op), operands)
        self.op = op

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return Apply(self.op, *map(rewrite.scalar, self.children))


class Checked(Scalar):
    """An index, wrapped if `check` says so and then forced into range.

    Where `reports` is set, an index out of range also fails the call. Where it is not, another
    function has looked at every index already.
    """

    def __init__(self, check: Node, name: str, index: Scalar, reports: bool) -> None:
        assert isinstance(check.op, ops.CheckIndex)
        super().__init__(I64, f"{name}:{reports}", (index,), (check.op.size,))
        self.check, self.name, self.reports, self.wrap = check, name, reports, check.op.wrap

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return Checked(self.check, self.name, rewrite.scalar(self.children[0]), self.reports)


class Branch(Scalar):
    """The first child where `test >= 0`, else the second. The other one may be out of bounds."""

    def __init__(self, test: Dim, then: Scalar, otherwise: Scalar) -> None:
        super().__init__(then.dtype, "branch", (then, otherwise), (test,))
        self.test = test

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        test = rewrite(self.test)
        known = rewrite.facts.get(self.test, truth(test))
        if known is None:
            return Branch(test, *map(rewrite.scalar, self.children))
        return rewrite.scalar(self.children[0 if known else 1])


class Reduction(Scalar):
    """The body, combined over its own loops."""

    def __init__(self, function: Reducer, loops: tuple[Loop, ...], body: Scalar) -> None:
        super().__init__(
            body.dtype, f"{function}{loops}", (body,), tuple(loop.extent for loop in loops)
        )
        self.function, self.loops, self.body = function, loops, body

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.body.symbols.union(*map(symbols_of, self.dims)) - set(self.loops)

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return Reduction(self.function, self.loops, rewrite.scalar(self.body))


class Segment(Scalar):
    """The sum of the body over its loop, from one coordinate up to another."""

    def __init__(self, loop: Loop, start: Scalar, stop: Scalar, body: Scalar) -> None:
        super().__init__(body.dtype, f"segment({loop})", (start, stop, body), (loop.extent,))
        self.loop = loop

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.loop.extent).union(*(x.symbols for x in self.children)) - {self.loop}

    def rebuilt(self, rewrite: Rewrite) -> Scalar:
        return Segment(self.loop, *map(rewrite.scalar, self.children))


class Fetched(Atom):
    """A coordinate that comes from data. It lies in `range(size)`."""

    varies = True

    def __init__(self, scalar: Scalar, size: Dim) -> None:
        self.scalar, self.size = scalar, size
        self.key = short_key(f"<{scalar.key} of {size}>")
        self.interval = (0, max(interval(size)[1] - 1, 0))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.scalar.symbols

    @cached_property
    def bounds(self) -> tuple[Dim | None, Dim | None]:
        return 0, self.size - 1

    def rebuilt(self, substitution: Substitution) -> Dim:
        assert isinstance(substitution, Rewrite)
        return as_coordinate(substitution.scalar(self.scalar), self.size)


def as_coordinate(index: Scalar, size: Dim) -> Dim:
    if isinstance(index, Literal):
        return int(index.value)
    return index.dims[0] if isinstance(index, Coordinate) else Fetched(index, size).value


def truth(test: Dim) -> bool | None:
    return True if is_nonnegative(test) else False if is_nonnegative(-1 - test) else None


class Rewrite(Substitution):
    """A substitution that reaches into scalars too."""

    def __init__(self, values: Mapping[Atom, Dim], facts: Mapping[Dim, bool] | None = None) -> None:
        super().__init__(values, facts)
        self._scalars: dict[str, Scalar] = {}

    def _may_change(self, scalar: Scalar) -> bool:
        return bool(self.facts) or not self._replaced.isdisjoint(scalar.symbols)

    def scalar(self, scalar: Scalar) -> Scalar:
        if not self._may_change(scalar):
            return scalar
        if scalar.key not in self._scalars:
            self._scalars[scalar.key] = scalar.rebuilt(self)
        return self._scalars[scalar.key]


class Replacing(Rewrite):
    """Puts other scalars in the places of those with these keys."""

    def __init__(self, scalars: Mapping[str, Scalar]) -> None:
        super().__init__({})
        self._scalars.update(scalars)

    def _may_change(self, scalar: Scalar) -> bool:
        return True


def walk(*roots: Scalar | Dim) -> Iterator[Scalar | Atom]:
    """Every scalar and atom under the roots, each once, outer ones first."""
    seen: set[str] = set()
    pending: list[Scalar | Atom | Dim] = list(reversed(roots))
    while pending:
        item = pending.pop()
        if not isinstance(item, Scalar | Atom):
            pending.extend(atoms_of(item))
        elif item.key not in seen:
            seen.add(item.key)
            yield item
            if isinstance(item, Scalar):
                pending.extend([*reversed(item.children), *item.dims])
            else:
                pending.extend([item.scalar] if isinstance(item, Fetched) else item.operands)


def dims_under(*roots: Scalar | Dim) -> list[Dim]:
    dims = [root for root in roots if not isinstance(root, Scalar)]
    for item in walk(*roots):
        dims += item.dims if isinstance(item, Scalar) else item.operands
    return dims


def long_formulas(value: Scalar, loop: Loop) -> int:
    """How many functions such as `exp` each step of the loop computes."""
    steps = (x.op for x in walk(value) if isinstance(x, Apply) and loop in x.symbols)
    return sum(isinstance(op, ops.Math) and op.function in APPROXIMATE for op in steps)
