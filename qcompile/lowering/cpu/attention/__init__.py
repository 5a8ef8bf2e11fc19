"""Attention on a CPU. Many rows run in `tiles`, and a few by `splits` of their keys."""

from __future__ import annotations

from qcompile.ir import build, ops
from qcompile.ir.arithmetic import choose
from qcompile.ir.graph import Graph, Node
from qcompile.ir.views import without_reshapes
from qcompile.lowering.attention.heads import read_through
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.cpu.attention.operands import (
    FEWEST_LANES,
    Operands,
    SplitAttention,
    whole_vectors,
)
from qcompile.lowering.cpu.attention.paged import SplitPagedAttention
from qcompile.lowering.cpu.attention.splits import Splits, merge
from qcompile.lowering.cpu.attention.tiles import Tiles
from qcompile.lowering.cpu.attention.unit_tiles import UnitTiles, suits_unit
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.planning.fusion import is_given
from qcompile.lowering.products.geometry import padded


def prepare_attention(model: Graph, isa: InstructionSet) -> Graph:
    """Pads the queries to whole vectors, and adds the memory for partial results."""
    lanes = max(isa.floats.n, FEWEST_LANES)

    def restated(_: Node, node: Node) -> Node:
        if type(node.op) is ops.PagedAttention:
            others, rest = node.op.split(node.inputs)
            length = whole_vectors(node.op.length, int(str(node.inputs[1].shape[3])))  # blocks
            others = [padded(x, 4, length) if x.shape[4:] > (1,) else x for x in others]
            op = SplitPagedAttention(**vars(node.op))
            return build.results(op(*node.inputs[:5], *others, *rest))[0]
        if type(node.op) is not ops.Attention:
            return node
        queries = padded(node.inputs[0], 4, whole_vectors(node.inputs[0].shape[4], lanes))
        both = SplitAttention(**vars(node.op), lanes=lanes)(queries, *node.inputs[1:])
        return build.take_slice(build.results(both)[0], 4, 0, node.shape[4])

    return model.map_graphs(lambda graph: graph.map_nodes(restated))


def stored_operands(model: Graph) -> set[Node]:
    nodes = [node for node in model.all_nodes() if isinstance(node.op, ops.Attention)]
    found = {without_reshapes(read_through(x)[-1]) for node in nodes for x in node.inputs[:3]}
    # New keys are scattered one element at a time, so they are first computed in vectors.
    pools = (x.inputs[1] for x in nodes if isinstance(x.op, ops.PagedAttention))
    keys = (x.inputs[1] for x in pools if isinstance(x.op, ops.Write))
    found |= set(map(_before_moves, keys))
    return {x for x in found if not is_given(x)}


def _before_moves(x: Node) -> Node:
    while isinstance(x.op, ops.Reindex):
        x = x.inputs[0]
    return x


def lower_attention(isa: InstructionSet, builder: KernelBuilder, node: Node) -> None:
    assert isinstance(node.op, SplitAttention)
    rows, size = node.inputs[0].shape[3], builder.kernel.results[0].type.size
    # Each call runs one of the two, so the other has no work.
    many, few = choose(rows - node.op.lanes, size, 0), choose(rows - node.op.lanes, 0, size)
    if many != 0:
        operands = Operands(isa, builder, node)
        is_for_unit = suits_unit(operands, isa, node, builder.typical)
        tiles = UnitTiles(operands, isa, node) if is_for_unit else Tiles(operands, isa)
        builder.add(tiles.launch(many), tiles.name)
    if few != 0:
        builder.add(Splits(Operands(isa, builder, node)).launch(few), "attention in splits of keys")
        builder.add(merge(Operands(isa, builder, node), few))
