"""Puts a step's keys and values in pools of blocks, which its attention reads through a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import replace
from functools import partial

import numpy as np

from qcompile.errors import UnsupportedError
from qcompile.ir import build, ops
from qcompile.ir.arithmetic import minimum
from qcompile.ir.evaluate import Functions
from qcompile.ir.graph import Graph, Node, SizeSource, State, topological
from qcompile.ir.polynomial import Dim, Symbol, product, single_atom
from qcompile.ir.types import BF16, F16, F32, I8, I64, Array, GraphError, TensorType
from qcompile.passes import simplify
from qcompile.passes.attention.fusing import fuse_attention
from qcompile.passes.attention.reach import within_reach
from qcompile.passes.attention.softmaxes import sink_from_gate
from qcompile.passes.driver import rewrite
from qcompile.passes.sequences.positions import at_positions, require_separate_rows
from qcompile.passes.unread_rows import new_rows

BLOCK = 64  # tokens
_WIDTHS = 16  # a head's values are stored in a multiple of this many
_LONGEST_TURN = 128
_SEQUENCES, _PAGES, _WANTED, _BLOCKS = map(Symbol, ("sequences", "pages", "rows", "blocks"))
_TYPICAL = {_SEQUENCES: 1, _PAGES: 4, _WANTED: 1, _BLOCKS: 4}


def _own_rows(x: Node, positions: Node, cached: Container[Node]) -> Node:
    """The step's own keys or values, as [row, group, term], in the type that the cache keeps.

    A layer may cache less and work them out, as latent attention does. That is done once here.
    """
    steps = topological([x], cached)
    histories = [each for each in steps if isinstance(each.op, ops.History)]
    if not histories or (new := new_rows(steps, 2, positions)) is None:
        raise UnsupportedError("a layer mixes its cached keys or values before attention")
    new = build.cast(new, histories[-1].dtype)
    return build.permute(build.reshape(new, new.shape[1:]), (1, 0, 2))


def turning_matrix(channels: int) -> Array:
    """A Hadamard matrix for runs of a head's channels. It keeps products, and spreads outliers."""
    run = min(channels & -channels, _LONGEST_TURN)
    shared_bits = np.bitwise_count(np.arange(run)[:, None] & np.arange(run))
    return (np.where(shared_bits % 2, -1, 1) / run**0.5).astype(F32)


def _turned(x: Node) -> Node:
    size = x.shape[-1]
    assert isinstance(size, int)
    matrix = turning_matrix(size)
    rows = build.reshape(x, (product(x.shape[:-1]) * (size // len(matrix)), len(matrix)))
    return build.reshape(ops.MatMul()(rows, build.constant(matrix)), x.shape)


def _places(table: Node, owners: Node, positions: Node) -> tuple[Node, Node]:
    """The block and the slot of each position. Those past the table stay in its last block."""
    pages = build.math("shift_right", positions, BLOCK.bit_length() - 1)
    pages = build.math("min", pages, _PAGES.value - 1)
    return ops.Gather(0)(table, owners, pages), build.math("and", positions, BLOCK - 1)


class _Pools:
    def __init__(self, first_input: int, blocks: Node, slots: Node, has_codes: bool) -> None:
        """Each row's token goes to a slot of a block."""
        self._first_input, self._has_codes = first_input, has_codes
        self._blocks, self._slots = blocks, slots
        self.inputs: dict[str, Node] = {}
        self.written: list[Node] = []
        self.cached: set[Node] = set()  # what the model gave its cache
        self._stored: dict[tuple[Node, int], list[Node]] = {}
        self._counts = Counter[str]()

    def _new_name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}_{self._counts[kind] - 1}"

    def _write(self, name: str, values: Node, key_axis: int) -> Node:
        """`values` is [row, group], and perhaps [term]."""
        shape: list[Dim] = [_BLOCKS.value, *values.shape[1:]]
        shape.insert(key_axis, BLOCK)
        pool = ops.Input(
            self._first_input + len(self.inputs), TensorType(values.dtype, (*shape,))
        )()
        places = [build.iota(size, axis, values.rank) for axis, size in enumerate(values.shape)]
        places[0] = build.along(self._blocks, 0, values.rank)
        places.insert(key_axis, build.along(self._slots, 0, values.rank))
        self.inputs[name] = pool
        self.written.append(ops.Write(accumulate=False)(pool, values, *places))
        return self.written[-1]

    def holding(self, every: Node, role: int, positions: Node) -> list[Node]:
        """The pool of a layer's keys (role 0) or values (role 1), and any of their scales."""
        if (key := (every, role)) not in self._stored:
            name = self._new_name(("keys", "values")[role])
            new, scales = _own_rows(every, positions, self.cached), None
            if self._has_codes:
                real = build.cast(new, F32)
                new, scales = _rounded(real if role else _turned(real))
            if role:
                assert isinstance(new.shape[2], int)
                new = build.pad_with(new, 2, 0, -new.shape[2] % _WIDTHS, build.scalar(0, new.dtype))
            self._stored[key] = [self._write(name, new, 3 - role)]
            self._stored[key] += [self._write(f"{name}_scales", scales, 2)] if scales else []
        return self._stored[key]

    def biases(self, every: Node, positions: Node, table: Node, owners: Node) -> Node | None:
        """[1, head, row, key], from a bias of [1, head, 1, key] that cached keys or values give."""
        steps = topological([every], self.cached)
        if not any(isinstance(x.op, ops.History) for x in steps):
            return None
        if every.dtype not in (F32, F16, BF16) or (new := new_rows(steps, 3, positions)) is None:
            raise UnsupportedError("a layer mixes its cached keys or values before attention")
        by_rows = build.permute(build.reshape(new, (new.shape[1], new.shape[3])), (1, 0))
        pool = self._write(self._new_name("biases"), by_rows, 1)
        places = _places(table, build.along(owners, 0, 2), build.iota(every.shape[3], 1, 2))
        found = build.permute(ops.Gather(0)(pool, *places), (2, 0, 1))
        return build.reshape(found, (1, *found.shape))


def _rounded(real: Node) -> tuple[Node, Node]:
    """Codes, with a scale for each head of each token."""
    reach, zero = build.reduce("max", build.math("abs", real), [2]), build.scalar(0, F32)
    inverse = build.where(build.math("eq", reach, 0), zero, build.math("div", 127, reach))
    rounding = ops.Quantize(I8, -127, 127, ops.Rounding.MULTIPLY)
    codes = rounding(build.math("mul", real, inverse), build.scalar(1, F32), build.scalar(0, I8))
    return codes, build.reshape(build.math("div", reach, 127), real.shape[:2])


def shared_step(
    graph: Graph, functions: Functions, length: int, has_switch: bool, has_codes: bool
) -> tuple[Graph, list[str]]:
    """From a traced step that gives every row's logits. Also gives the names of the inputs.

    It raises `UnsupportedError` if the step mixes its rows or reads its cache outside attention.
    """
    count, past = (single_atom(size) for size, _ in graph.given_sizes)
    assert isinstance(count, Symbol) and isinstance(past, Symbol)
    rows = (count.value,)
    shapes = {"positions": rows, "owners": rows, "table": (_SEQUENCES.value, _PAGES.value)}
    shapes["wanted"] = (_WANTED.value,)
    inputs = {"tokens": graph.inputs[0]}
    inputs |= {x: ops.Input(at, TensorType(I64, shapes[x]))() for at, x in enumerate(shapes, 1)}
    positions = inputs["positions"]
    is_long = build.math("le", length, positions)
    if has_switch:
        positions = build.where(is_long, build.math("sub", positions, length), positions)
    positions = build.checked(positions, minimum(length, _PAGES.value * BLOCK), wrap=False)
    owners = build.checked(inputs["owners"], _SEQUENCES.value, wrap=False)
    table = build.checked(inputs["table"], _BLOCKS.value, wrap=False)
    pools = _Pools(len(inputs), *_places(table, owners, positions), has_codes)

    def paged(_: Node, node: Node) -> Node:
        if isinstance(node.op, ops.History):
            pools.cached.add(node.inputs[0])
        is_for_keys = isinstance(node.op, ops.Broadcast) and node.shape[2:] == (*rows, length)
        if is_for_keys and node.inputs[0].shape == (1, node.shape[1], 1, length):
            return pools.biases(node.inputs[0], positions, table, owners) or node
        if type(op := node.op) is not ops.Attention:
            return node
        queries, keys, values, first, stop, *others = node.inputs
        (keys, *key_scales), (values, *value_scales) = (
            pools.holding(x, role, positions) for role, x in enumerate((keys, values))
        )
        stop = build.math("min", stop, build.along(build.math("add", positions, 1), 3, 5))
        mixed = ops.PagedAttention(**vars(op), length=length, has_scales=has_codes)(
            _turned(queries) if has_codes else queries,
            *(keys, values, first, stop),
            *within_reach(op.scoring, scored := op.without_sink(others), length),
            *others[len(scored) :],
            *(owners, table, *key_scales, *value_scales),
        )
        return build.take_slice(mixed, 4, 0, node.shape[4])

    tidy = partial(simplify.fold_constants, functions=functions), simplify.merge_moves
    try:
        graph = at_positions(graph, count, past, length, positions, is_long)
    except GraphError as error:
        raise UnsupportedError(str(error)) from error
    require_separate_rows(graph)
    graph = rewrite(graph, [*tidy, sink_from_gate])
    graph = rewrite(graph, [*tidy, simplify.permute_of_units, fuse_attention]).map_nodes(paged)
    if any(isinstance(x.op, ops.History) for x in graph.nodes):
        raise UnsupportedError("its attention has a form that no kernel takes whole")
    logits = ops.Gather(0)(graph.outputs[0], build.checked(inputs["wanted"], *rows, wrap=False))
    every = inputs | pools.inputs
    state = range(len(inputs), len(every))
    return replace(
        graph,
        inputs=tuple(every.values()),
        outputs=(logits, *pools.written),
        given_sizes=tuple(
            (size, SizeSource(name, axis))
            for name, x in every.items()
            for axis, size in enumerate(x.shape)
            if not isinstance(size, int)
        ),
        hints={x: size for x, size in graph.hints.items() if x != past} | _TYPICAL,
        updates=tuple(enumerate(state, 1)),
        state=tuple(State(at, 0) for at in state),
        block_tokens=BLOCK,
    ), list(every)
