"""Ops that stand in a traced decoder until its cache is added and its layers are repeated."""

from __future__ import annotations

from dataclasses import dataclass

from qcompile.exporter.fx.registry import Call, translates
from qcompile.ir.graph import Node, Op
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import TensorType, expect, replaced


@dataclass(frozen=True)
class Cached(Op):
    """All the keys (role 0) or values (role 1) of a layer, given the new ones."""

    past: Dim
    role: int

    def infer(self, *operands: TensorType) -> TensorType:
        (new,) = operands
        expect(new.rank == 4 and new.shape[0] == 1, f"a cache cannot hold {new}")
        return TensorType(new.dtype, replaced(new.shape, 2, self.past + new.shape[2]))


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
    return Cached(past, role)(new)


@translates("qcompile::layer_edge")
def layer_edge(call: Call, hidden: Node, layer: int, kind: str) -> Node:
    return Edge(layer, kind)(hidden)
