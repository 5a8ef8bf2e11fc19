"""`quantize(f(dequantize(x)))` becomes nothing, a table or a rescale, whichever is proved."""

from __future__ import annotations

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import Functions, evaluate_nodes
from qcompile.ir.graph import Node, topological
from qcompile.ir.types import U8, Array, DType, broadcast_shapes, limits
from qcompile.passes.folding.analysis import from_codes, source

_MOST_PROOF_EVALUATIONS = 1 << 24
_PLAIN = ops.Math | ops.Cast | ops.Where | ops.Dequantize


def fold_requantize(node: Node, functions: Functions) -> Node | None:
    if not isinstance(node.op, ops.Quantize):
        return None
    dequantize = source(node.inputs[0])
    if not isinstance(dequantize.op, ops.Dequantize):
        return None
    codes = dequantize.inputs[0]
    steps = _steps(node, dequantize)
    operands = [codes, *(x for step in steps for x in step.inputs if x not in steps)]
    operands = list(dict.fromkeys(operands))
    if codes not in dequantize.inputs[1:] and all(
        build.value_of(x) is not None for x in operands[1:]
    ):
        shape = broadcast_shapes(x.shape for x in operands[1:])
        channels = int(np.prod(np.array(shape, dtype=object)))

        def on(samples: Array) -> Array:
            spread = samples.reshape(-1, *(1,) * len(shape))
            (result,) = evaluate_nodes([node], {codes: spread}, functions=functions)
            return result.reshape(len(samples), channels)

        def keeps(samples: Array) -> bool:
            return bool((on(samples) == samples[:, None]).all())

        provable = codes.dtype == node.dtype and channels << 8 * codes.dtype.itemsize
        if 0 < provable <= _MOST_PROOF_EVALUATIONS:
            extremes = np.array(limits(codes.dtype), codes.dtype)
            if keeps(extremes) and keeps(_all_codes(codes.dtype)):
                return codes
        if channels == 1 and codes.dtype.itemsize == node.dtype.itemsize == 1:
            return ops.Lookup(on(_all_codes(codes.dtype)).tobytes(), node.dtype)(codes)
    position = {value: index for index, value in enumerate([*operands, *steps])}
    body = [(step.op, tuple(position[x] for x in step.inputs)) for step in steps]
    return ops.Rescale(tuple((op, at) for op, at in body if isinstance(op, ops.Elementwise)))(
        *operands
    )


def _steps(quantize: Node, dequantize: Node) -> list[Node]:
    """The nodes from the dequantize to the quantize, in order."""
    inside = {dequantize}
    pending = [quantize.inputs[0]]
    while pending:
        if (node := pending.pop()) not in inside and (node.rank or from_codes(node)):
            inside.add(node)
            pending.extend(node.inputs)
    outside = {x for node in inside for x in node.inputs} - inside
    return [*topological([quantize.inputs[0]], outside), quantize]


def _all_codes(dtype: DType) -> Array:
    """In the order of their bit patterns."""
    return np.arange(1 << 8 * dtype.itemsize).astype(dtype)


def join_branches(node: Node, functions: Functions) -> Node | None:
    """A quantizer rounds each step of SiLU or GELU. All of them together are still one table."""
    if not isinstance(node.op, ops.Quantize) or node.dtype.itemsize != 1:
        return None
    codes = _only_codes(node)
    if codes is None or codes.shape != node.shape or codes.dtype.itemsize != 1:
        return None
    (table,) = evaluate_nodes([node], {codes: _all_codes(codes.dtype)}, functions=functions)
    return ops.Lookup(table.tobytes(), node.dtype)(codes)


def _only_codes(quantize: Node) -> Node | None:
    """The codes of which the node is an elementwise function, given some constant numbers."""
    found: set[Node] = set()
    pending, seen = [quantize], {quantize}
    while pending and len(found) < 2:
        node = pending.pop()
        operands = node.inputs
        if isinstance(node.op, ops.Dequantize) and operands[0].depends_on_input:
            codes, operands = operands[0], operands[1:]
            found.add(codes.inputs[0] if isinstance(codes.op, ops.Lookup) else codes)
        elif isinstance(node.op, ops.Constant):
            if node.type.size != 1:
                return None
        elif node is not quantize and (node.op.may_fail or not isinstance(node.op, _PLAIN)):
            return None
        pending += (x for x in operands if x not in seen)
        seen.update(operands)
    return found.pop() if len(found) == 1 else None


def merge_tables(node: Node) -> Node | None:
    """Two tables with only moves between them are one."""
    if not isinstance(node.op, ops.Lookup):
        return None
    moves = [node.inputs[0]]
    while isinstance(moves[-1].op, ops.Move):
        moves.append(moves[-1].inputs[0])
    first = moves.pop()
    if not isinstance(first.op, ops.Lookup):
        return None
    (result,) = first.inputs
    table = np.frombuffer(node.op.table, U8)[np.frombuffer(first.op.table, U8)].tobytes()
    if table != bytes(range(256)) or result.dtype != node.dtype:
        result = ops.Lookup(table, node.dtype)(result)
    for move in reversed(moves):
        result = move.with_inputs(result, *move.inputs[1:])
    return result
