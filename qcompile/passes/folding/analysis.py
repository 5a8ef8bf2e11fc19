"""Questions about a node that several rules ask."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from qcompile.ir import ops
from qcompile.ir.graph import Node, topological
from qcompile.ir.types import BOOL, is_float

Answer = TypeVar("Answer")


def _per_node(question: Callable[[Node], Answer]) -> Callable[[Node], Answer]:
    """Remembers answers, and finds those of operands first so that recursion stays shallow."""
    answers: WeakKeyDictionary[Node, Answer] = WeakKeyDictionary()

    @wraps(question)
    def answer(node: Node) -> Answer:
        for pending in () if node in answers else topological([node], answers):
            answers[pending] = question(pending)
        return answers[node]

    return answer


def moved_operands(node: Node) -> tuple[Node, ...]:
    """The operands whose elements the node copies; none if it computes."""
    if isinstance(node.op, ops.Move):
        return node.inputs[:1]
    if isinstance(node.op, ops.Concat):
        return node.inputs
    if isinstance(node.op, ops.Scatter) and not node.op.accumulate:
        return node.inputs[:2]
    if isinstance(node.op, ops.Where) and source(node) is node:
        return node.inputs[1:]
    return ()


@_per_node
def from_codes(node: Node) -> bool:
    """Whether dequantized values reach the node through moves and elementwise ops alone."""
    if isinstance(node.op, ops.Dequantize):
        return True
    passes_on = isinstance(node.op, ops.Elementwise | ops.Move | ops.Concat | ops.Scatter)
    real = is_float(node.dtype) or node.dtype == BOOL
    return passes_on and real and any(map(from_codes, node.inputs))


@_per_node
def from_accumulation(node: Node) -> bool:
    """Whether sums or extremes reach the node through moves and elementwise ops alone."""
    if isinstance(node.op, ops.Contraction | ops.Reduce):
        return True
    operands = node.inputs if isinstance(node.op, ops.Elementwise) else moved_operands(node)
    return any(from_accumulation(x) for x in operands if x.rank)


@_per_node
def from_contraction(node: Node) -> bool:
    """Whether the node is a float that a product's epilogue could have quantized."""
    if isinstance(node.op, ops.Contraction):
        return True
    operands = node.inputs if isinstance(node.op, ops.Math | ops.Cast) else moved_operands(node)
    return is_float(node.dtype) and any(from_contraction(x) for x in operands if x.rank)


@_per_node
def _earlier_source(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Math | ops.Cast | ops.Where):
        return None
    sources = {source(x) for x in node.inputs if x.rank or from_codes(x)}
    return sources.pop() if len(sources) == 1 else None


def source(node: Node) -> Node:
    """The earliest tensor of which the node is an elementwise function, given some scalars."""
    return _earlier_source(node) or node


@_per_node
def is_moved_codes(node: Node) -> bool:
    """Whether the node moves dequantized values, which it could have moved as codes."""
    sources = map(source, moved_operands(node)) if is_float(node.dtype) else ()
    return any(isinstance(x.op, ops.Dequantize) or is_moved_codes(x) for x in sources)
