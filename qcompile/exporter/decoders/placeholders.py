"""Ops that stand in a traced decoder until its cache is added and its layers are repeated."""

from __future__ import annotations

from dataclasses import dataclass

from qcompile.exporter.fx.registry import Call, translates
from qcompile.ir import ops
from qcompile.ir.graph import Node, Op
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import TensorType


@dataclass(frozen=True)
class Edge(Op):
    """The hidden state as it enters or leaves a traced layer, or passes one that was skipped."""

    layer: int
    kind: str

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@dataclass(frozen=True)
class Weight(Op):
    """A tensor of a traced layer. Nothing can read its values, so the trace suits equal layers."""

    layer: int
    number: int
    type: TensorType

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@translates("qcompile::cached")
def cached(call: Call, new: Node, past: Dim, role: int) -> Node:
    return ops.History(past, role)(new)


@translates("qcompile::source_cached")
def source_cached(call: Call, x: Node) -> Node:
    return ops.FromSource()(x)


@translates("qcompile::recent")
def recent(call: Call, rows: Node, length: int) -> Node:
    return ops.Recent(length)(rows)


@translates("qcompile::scan")
def scan(call: Call, operands: list[Node]) -> Node:
    return ops.Scan(corrects=len(operands) > 4)(*operands)


@translates("qcompile::is_long")
def is_long(call: Call, positions: Node, switch: int) -> Node:
    return ops.IsLong(switch)(positions)


@translates("qcompile::layer_edge")
def layer_edge(call: Call, hidden: Node, layer: int, kind: str) -> Node:
    return Edge(layer, kind)(hidden)
