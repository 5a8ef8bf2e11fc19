"""The immutable SSA graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

from qcompile.errors import UnsupportedError
from qcompile.ir.polynomial import Atom, Dim, Expr, Shape, Substitution, Symbol
from qcompile.ir.types import Array, DType, TensorType, TupleType


@dataclass(frozen=True)
class Origin:
    """The op of the source model that a node came from."""

    name: str = ""  # unique within the model
    op: str = ""
    location: str = ""
    module: str = ""

    def __str__(self) -> str:
        place = ", ".join(part for part in (self.module, self.location) if part)
        return f"{self.op} ({place})" if place else self.op


_serials = count()
_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin:
    return _origin.get() or Origin()


class coming_from:  # a generator would take a tenth of each pass's time
    """Nodes made inside the block get this origin."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _origin.set(self._origin)

    def __exit__(self, *_: object) -> None:
        _origin.reset(self._token)


@dataclass(frozen=True)
class Condition:
    """The sizes of a call must make `margin >= 0`."""

    margin: Dim
    text: str


@dataclass(frozen=True)
class SizeSource:
    """Where a caller gives a size: along an axis of an input, or as an integer input."""

    input: str
    axis: int | None = None

    def __str__(self) -> str:
        return f"{'' if self.axis is None else f'dimension {self.axis} of '}input {self.input!r}"


def at_most(small: Dim, large: Dim) -> Condition:
    return Condition(large - small, f"{small} <= {large}")


def same_size(a: Dim, b: Dim) -> list[Condition]:
    return [Condition(a - b, f"{a} == {b}"), Condition(b - a, f"{a} == {b}")]


class Fusion(Enum):
    """How an op takes part in kernels."""

    INLINE = auto()  # computed wherever it is read
    REDUCTION = auto()  # anchors a kernel: the elementwise ops after it join its loops
    PRODUCT = auto()  # anchors a kernel with a schedule of its own, and an epilogue
    ALONE = auto()  # anchors a kernel that nothing after it can join


class Accuracy(IntEnum):
    """The classes of `docs/accuracy.md`, strictest first."""

    EXACT = auto()
    APPROXIMATE = auto()  # functions such as `exp`
    FLOAT_SUM = auto()
    PRODUCT = auto()


@dataclass(frozen=True)
class Op:
    """An operation with its attributes. Calling it on nodes makes a node."""

    fusion: ClassVar[Fusion] = Fusion.INLINE
    # The key, in a back end's table, of the function that writes the op's kernel.
    lowering: ClassVar[str] = "loops"
    # Whether it can fail a call, and so must run before the call changes any tensor.
    may_fail: ClassVar[bool] = False
    is_input: ClassVar[bool] = False

    @property
    def name(self) -> str:
        words = "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)
        return words.lstrip("_")

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    def with_regions(self, *regions: Graph) -> Op:
        raise NotImplementedError

    def accuracy(self, *operands: TensorType) -> Accuracy:
        return Accuracy.EXACT

    def infer(self, *operands: TensorType) -> TensorType:
        raise NotImplementedError

    def evaluate(self, sizes: Substitution, *operands: Array) -> Any:
        """An array, or a tuple of them if the op has several results."""
        raise NotImplementedError

    def conditions(self, *operands: TensorType) -> Iterable[Condition]:
        """What symbolic sizes must satisfy for every access to stay in bounds."""
        return ()

    def __call__(self, *inputs: Node) -> Node:
        result = self.infer(*(node.type for node in inputs))
        return Node(self, inputs, result, current_origin())


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[Node, ...]
    type: TensorType
    origin: Origin
    serial: int = field(default_factory=_serials.__next__)  # above those of its operands
    depends_on_input: bool = field(init=False)

    def __post_init__(self) -> None:
        depends = self.op.is_input or any(x.depends_on_input for x in self.inputs)
        object.__setattr__(self, "depends_on_input", depends)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.type, TupleType)

    @property
    def accuracy(self) -> Accuracy:
        return self.op.accuracy(*(operand.type for operand in self.inputs))

    @property
    def symbols(self) -> frozenset[Symbol]:
        """Those in its shape and in its op's sizes."""
        attributes = (getattr(self.op, each.name) for each in fields(self.op))
        dims = (x for x in (*self.shape, *attributes) if isinstance(x, Expr))
        return frozenset().union(*(dim.symbols for dim in dims))

    def with_inputs(self, *inputs: Node) -> Node:
        if inputs == self.inputs:
            return self
        if [x.type for x in inputs] == [x.type for x in self.inputs]:
            return Node(self.op, inputs, self.type, self.origin)
        with coming_from(self.origin):
            return self.op(*inputs)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


class NotConstantError(UnsupportedError):
    """An op must know these tensors or sizes when it is compiled."""

    def __init__(self, message: str, *unknown: Node | Dim) -> None:
        super().__init__(message)
        self.unknown = unknown


def next_serial() -> int:
    """Above that of every node made so far."""
    return next(_serials)


@dataclass(frozen=True)
class MadeBefore:
    """The nodes that are older than a serial number, and any others that are named."""

    serial: int
    others: Container[Node] = ()

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (node.serial < self.serial or node in self.others)


@dataclass(frozen=True)
class State:
    """An input that a sequence owns from call to call, and that `Graph.updates` writes.

    It starts as zeros. Position n along `token_axis` belongs to token n, so a sequence copies only
    the part in use, and forgets tokens by writing over them. In a graph with `block_tokens`, it is
    a block instead, of a pool that all sequences share.
    """

    input: int
    token_axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A model, or a region: a branch or a body of an op in another graph.

    A region is closed, so tensors reach it only as its inputs. It shares the model's symbolic
    sizes, and sets only `inputs`, `outputs` and `conditions`.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # Each symbolic size that the caller supplies, in call order.
    given_sizes: tuple[tuple[Dim, SizeSource], ...] = ()
    # Sizes that depend on data, in program order, each with the scalar that holds its value.
    measured_sizes: tuple[tuple[Symbol, Node], ...] = ()
    size_outputs: tuple[Dim, ...] = ()
    conditions: tuple[Condition, ...] = ()
    # Typical values of the symbols. They steer tuning and reports, never results.
    hints: Mapping[Atom, int] = field(default_factory=dict)
    # The position of each output that is the new value of an input, and of that input.
    updates: tuple[tuple[int, int], ...] = ()
    state: tuple[State, ...] = ()
    # If set, rows of many sequences share a call, and none may get other bits for its company.
    block_tokens: int = 0

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*(node for _, node in self.measured_sizes), *self.outputs)

    def needed_by_checks(self) -> list[Node]:
        """None may write in place, as a call that fails must leave its tensors as they were."""
        checks = [node for node in self.nodes if node.op.may_fail]
        return topological([*checks, *(node for _, node in self.measured_sizes)])

    @cached_property
    def nodes(self) -> list[Node]:
        """Operands first. Those within regions belong to the regions."""
        return topological(self.roots)

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def map_roots(self, function: Callable[[Node], Node]) -> Graph:
        measured = tuple((symbol, function(node)) for symbol, node in self.measured_sizes)
        outputs = tuple(map(function, self.outputs))
        if (measured, outputs) == (self.measured_sizes, self.outputs):
            return self  # which keeps its order of nodes
        return replace(self, measured_sizes=measured, outputs=outputs)

    def map_nodes(self, function: Callable[[Node, Node], Node]) -> Graph:
        """Replaces each node by `function(node, the node on its new operands)`."""
        done: dict[Node, Node] = {}
        for node in self.nodes:
            with coming_from(node.origin):
                done[node] = function(node, node.with_inputs(*(done[x] for x in node.inputs)))
        # An input is renewed only by an equal node; anything else is computed from it.
        inputs = tuple(done[x] if x in done and done[x].op == x.op else x for x in self.inputs)
        mapped = self.map_roots(done.__getitem__)
        return mapped if inputs == self.inputs else replace(mapped, inputs=inputs)

    def graphs(self) -> Iterator[Graph]:
        """This graph, and its regions at any depth."""
        yield self
        for node in self.nodes:
            for region in node.op.regions:
                yield from region.graphs()

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs() for node in graph.nodes)

    def map_graphs(self, function: Callable[[Graph], Graph]) -> Graph:
        """Applies the function to every region, innermost first, and then to this graph."""

        def within(_: Node, node: Node) -> Node:
            regions = tuple(region.map_graphs(function) for region in node.op.regions)
            is_same = regions == node.op.regions
            return node if is_same else node.op.with_regions(*regions)(*node.inputs)

        has_regions = any(node.op.regions for node in self.nodes)
        return function(self.map_nodes(within) if has_regions else self)


def topological(
    roots: Iterable[Node],
    stop: Container[Node] = (),
    earlier: Mapping[Node, Sequence[Node]] | None = None,
) -> list[Node]:
    """The roots and what they need, operands first, short of the nodes in `stop`.

    `earlier` names further nodes that some must follow.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in stop:
            seen.add(node)
            stack.append((node, True))
            for operand in node.inputs[::-1]:
                if operand not in seen:
                    stack.append((operand, False))
            if earlier and node in earlier:
                stack.extend((other, False) for other in reversed(earlier[node]))
    return order


def substituted(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """`root`, computed from other nodes. Only what was made after them is searched."""
    done = dict(replacements)
    oldest = min(node.serial for node in replacements)

    for node in topological([root], MadeBefore(oldest, done)):
        done[node] = node.with_inputs(*(done.get(operand, operand) for operand in node.inputs))
    return done.get(root, root)
