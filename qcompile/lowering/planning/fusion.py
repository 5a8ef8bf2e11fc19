"""Decides which nodes are stored in memory. Every other node is computed where it is read."""

from __future__ import annotations

from collections.abc import Iterable

from qcompile.ir import ops
from qcompile.ir.graph import Fusion, Graph, Node
from qcompile.ir.ops.elementwise import APPROXIMATE
from qcompile.ir.polynomial import Dim, Substitution, exact_quotient, product
from qcompile.ir.types import BOOL, I64, is_float
from qcompile.ir.views import without_reshapes
from qcompile.lowering.planning.margins import Margins
from qcompile.lowering.planning.reduced_moves import breaking_vectors

# Past these, a chain continues in another kernel.
MOST_FUSED_DEPTH = 48
_MOST_FUSED_NODES = 400
MOST_SYMBOLIC_BRANCHES = 16
_MOST_REPEATED_OPS = 24
# In units of one cheap vector operation.
_WORTH_RECOMPUTING = 4
_EXPENSIVE = 12


def is_given(node: Node) -> bool:
    return isinstance(node.op, ops.Input | ops.Constant)


def stored_nodes(graph: Graph, required: Iterable[Node], typical: Substitution) -> set[Node]:
    stored = {without_reshapes(node) for node in (*graph.roots, *required)}
    stored |= {node for node in graph.nodes if node.op.fusion is Fusion.ALONE}
    stored |= {without_reshapes(x) for node in graph.nodes if node.op.regions for x in node.inputs}
    stored = {node for node in stored if not is_given(node)}
    inside = _store_after_accumulations(graph, stored)
    _store_what_is_reused(graph, stored, inside, typical)
    stored |= breaking_vectors(graph, stored, typical)
    _store_what_is_expanded_often(graph, stored, inside)
    _limit_kernel_size(graph, stored, inside)
    return stored


def _store_after_accumulations(graph: Graph, stored: set[Node]) -> set[Node]:
    """Gives each product and reduction its epilogue, and returns the nodes within epilogues."""
    position = {node: at for at, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    inside: set[Node] = set()
    products = [node for node in reversed(graph.nodes) if node.op.fusion is Fusion.PRODUCT]
    # Of two products that meet, store the one that is quantized first.
    products.sort(key=_quantized_alone(graph).__contains__)
    for anchor in [
        *products,
        *(x for x in graph.nodes if x.op.fusion is Fusion.REDUCTION),
    ]:
        if anchor not in taken:
            region = _epilogue(anchor, graph, stored, taken, position)
            if anchor.op.fusion is Fusion.PRODUCT:
                region += _padding(region[-1], anchor.shape[-1], graph, stored)
            *within, last = region
            stored.add(last)
            taken.update(within, [last])
            inside.update(within)
    return inside


def _quantized_alone(graph: Graph) -> set[Node]:
    """The nodes that lead only to a quantize, and meet no tensor of their size on the way."""
    found: set[Node] = set()
    alone: set[Node] = set()  # those of them that have one operand of their own size
    for node in reversed(graph.nodes):
        users = graph.users[node]
        if isinstance(node.op, ops.Quantize) or (len(users) == 1 and users[0] in alone):
            found.add(node)
            if sum(x.type.size == node.type.size for x in node.inputs) == 1:
                alone.add(node)
    return found


def _epilogue(
    anchor: Node, graph: Graph, stored: set[Node], taken: set[Node], position: dict[Node, int]
) -> list[Node]:
    """The anchor and the nodes after it that nothing else needs, up to the narrowest result.

    After a reduction along rows, these may also span the rows and reduce them again, as layer norm
    and softmax do: each row is then finished while it is in cache.
    """
    operand = anchor.inputs[0]
    by_rows = isinstance(anchor.op, ops.Reduce) and anchor.op.axes == tuple(
        range(anchor.op.axes[0], anchor.rank)
    )
    by_rows = by_rows and anchor.type.size != 1

    def joins(node: Node) -> bool:
        if isinstance(node.op, ops.Reduce):
            return by_rows and (node.shape, node.inputs[0].shape) == (anchor.shape, operand.shape)
        sizes = (anchor.type.size, operand.type.size) if by_rows else (anchor.type.size,)
        return isinstance(node.op, ops.Elementwise | ops.Reshape) and node.type.size in sizes

    region, best = [anchor], 1
    waiting = set(graph.users[anchor])
    while waiting and region[-1] not in stored:
        node = min(waiting, key=position.__getitem__)
        if node in taken or not joins(node) or node.op.may_fail:
            break
        region.append(node)
        waiting.remove(node)
        is_only_way_out = not waiting
        waiting.update(graph.users[node])
        end = region[best - 1]
        is_no_wider = node.dtype.itemsize <= end.dtype.itemsize or end.dtype.itemsize >= 4
        is_no_wider |= node.type.size == anchor.type.size != end.type.size
        if (
            is_only_way_out
            and not isinstance(node.op, ops.Reshape)
            and (is_no_wider or node in stored)
        ):
            best = len(region)
    return region[:best]


def _padding(node: Node, columns: Dim, graph: Graph, stored: set[Node]) -> list[Node]:
    """The margins around the node, if only the padded tensor is needed, and that is stored.

    An epilogue stores runs of a product's columns, so no margin may lie within one.
    """
    found: list[Node] = []
    while node not in stored:
        node, *others = graph.users[inner := node]
        if others or not isinstance(op := node.op, Margins) or node.inputs[op.inside] is not inner:
            return []
        if exact_quotient(product(node.shape[op.axis + 1 :]), columns) is None:
            return []
        found.append(node)
    return found


def _own_cost(node: Node) -> int:
    if isinstance(node.op, ops.Math):
        return _EXPENSIVE if node.op.function in APPROXIMATE else 1
    if isinstance(node.op, ops.Cast) and node.inputs[0].dtype == I64 and is_float(node.dtype):
        return _EXPENSIVE  # one lane at a time
    return 2 if isinstance(node.op, ops.Quantize) else 0


def _store_what_is_reused(
    graph: Graph, stored: set[Node], inside: set[Node], typical: Substitution
) -> None:
    """Moves and rescales cost nothing here, so a chain of them is never cut."""
    cost: dict[Node, int] = {}
    positional: set[Node] = set()  # arithmetic on coordinates, such as a causal mask
    crossed: set[Node] = set()  # masks of rows by keys, far larger than all that they are made of
    for node in graph.nodes:
        if not is_float(node.dtype) and not node.op.may_fail and node.op.fusion is Fusion.INLINE:
            is_derived = bool(node.inputs) and positional.issuperset(node.inputs)
            is_source = isinstance(node.op, ops.Iota | ops.Size) or (
                is_given(node) and not node.rank
            )
            positional.update([node] * (is_derived or is_source))
        if node.dtype == BOOL and node.inputs and node.op.fusion is Fusion.INLINE:
            sizes = (typical.integer(x.type.size) for x in node.inputs if x not in crossed)
            crossed.update([node] * all(4 * x <= typical.integer(node.type.size) for x in sizes))
        inlined = (cost[operand] for operand in set(node.inputs) if operand not in stored)
        is_free = node in positional or node in crossed
        cost[node] = 0 if is_free else min(_own_cost(node) + sum(inlined), _EXPENSIVE)
    kernels: dict[Node, set[Node]] = {}
    for node in reversed(graph.nodes):
        readers = set().union(*(kernels[user] for user in graph.users[node]))
        if _own_cost(node) and node not in stored and node not in inside and node.rank:
            size = typical.integer(node.type.size)
            spread = any(typical.integer(reader.type.size) >= 4 * size for reader in readers)
            shared = len(readers) > 1
            if (shared and cost[node] > _WORTH_RECOMPUTING) or (
                spread and cost[node] >= _EXPENSIVE
            ):
                stored.add(node)
        kernels[node] = {node} if node in stored else readers


def _is_float_arithmetic(node: Node) -> bool:
    is_arithmetic = isinstance(node.op, ops.Math | ops.Where) and is_float(node.dtype)
    return is_arithmetic and node.type.size != 1


def _store_what_is_expanded_often(graph: Graph, stored: set[Node], inside: set[Node]) -> None:
    """Each kernel that reads a node repeats its code, and so does each move on the way to it."""
    arithmetic: dict[Node, frozenset[Node]] = {}
    for node in graph.nodes:
        below = frozenset().union(*(arithmetic[x] for x in node.inputs if x not in stored))
        is_counted = _is_float_arithmetic(node)
        arithmetic[node] = (
            below | {node} if is_counted and len(below) < _MOST_REPEATED_OPS else below
        )
    ways: dict[Node, set[object]] = {}
    for node in reversed(graph.nodes):
        own: set[object] = set()
        for user in graph.users[node]:
            is_in_place = isinstance(user.op, ops.Elementwise | ops.Reshape)
            own.update(way if is_in_place else (way, user) for way in ways[user])
            own.update([user] * user.op.may_fail)  # a check may need a pass of its own
        is_costly = (len(own) - 1) * len(arithmetic[node]) >= _MOST_REPEATED_OPS
        if is_costly and _is_float_arithmetic(node) and node not in inside:
            stored.add(node)
        ways[node] = (
            {node}
            if node in stored
            else own
            if len(own) <= _MOST_REPEATED_OPS
            else {(node, at) for at in range(_MOST_REPEATED_OPS)}
        )


def symbolic_branches(node: Node) -> int:
    """How often its own index map branches, along an axis whose size is symbolic."""
    op = node.op
    if not isinstance(op, ops.Concat | ops.Pad | ops.Roll) or isinstance(node.shape[op.axis], int):
        return 0
    return len(node.inputs) - 1 if isinstance(op, ops.Concat) else 1 + isinstance(op, ops.Pad)


def _limit_kernel_size(graph: Graph, stored: set[Node], inside: set[Node]) -> None:
    depth: dict[Node, int] = {}
    size: dict[Node, int] = {}
    branches: dict[Node, int] = {}

    def measure(node: Node) -> None:
        inlined = [operand for operand in node.inputs if operand not in stored]
        depths = [0 if x in stored or is_given(x) else depth[x] for x in node.inputs]
        depth[node] = 1 + max((depth[operand] for operand in inlined), default=0)
        if isinstance(node.op, ops.Gather):  # the indices end up within the data's index map
            depth[node] = max(depth[node], 1 + depths[0] + max(depths[1:]))
        size[node] = 1 + sum(size[operand] for operand in inlined)
        branches[node] = symbolic_branches(node) + sum(branches[operand] for operand in inlined)

    for node in graph.nodes:
        measure(node)
        if depth[node] > MOST_FUSED_DEPTH:
            stored.update(x for x in node.inputs if not is_given(x))
            measure(node)
        if branches[node] > MOST_SYMBOLIC_BRANCHES and isinstance(node.op, ops.Move | ops.Concat):
            stored.update(x for x in node.inputs if branches[x])
            measure(node)
        if depth[node] >= MOST_FUSED_DEPTH or (
            size[node] >= _MOST_FUSED_NODES and node not in inside
        ):
            stored.add(node)
