"""Finds scales that no calibration should have given."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qcompile.ir import ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Graph, Node
from qcompile.ir.types import Array


def layer_of(graph: Graph, node: Node) -> str:
    """A quantizer's own ops belong to no module, so this gives that of the nearest op that does."""
    near = [node]
    for x in near:
        if x.origin.module or len(near) > 16:
            return x.origin.module
        near += (
            [*x.inputs[:1], *graph.users[x]]
            if isinstance(x.op, ops.Quantize | ops.Dequantize | ops.Move)
            else []
        )
    return ""


def _scales(node: Node) -> Iterator[Array]:
    """Those that are known."""
    op = node.op
    if isinstance(op, ops.DecodeWeights):
        for part, held in zip(op.form.scales, op.form.roles(node.inputs)[2], strict=True):
            if (known := known_value(held)) is not None:
                yield part.number.values(known)
    elif (
        isinstance(op, ops.Quantize | ops.Dequantize)
        and (known := known_value(node.inputs[1])) is not None
    ):
        yield known


def scale_problems(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        for scales in _scales(node):
            for kind, found in (
                ("zero", scales == 0),
                ("NaN", np.isnan(scales)),
                ("infinite", np.isinf(scales)),
            ):
                # Zero is the usual scale for a group of weights that are all zero.
                is_harmless = (
                    kind == "zero" and not isinstance(node.op, ops.Quantize) and not found.all()
                )
                if found.any() and not is_harmless:
                    which = (
                        "its scale is"
                        if scales.size == 1
                        else f"{found.sum()} of its {scales.size} scales are"
                    )
                    layer = "" if node.origin.module else layer_of(graph, node)
                    yield f"{node.origin}{layer and f' at {layer}'}: {which} {kind}"
