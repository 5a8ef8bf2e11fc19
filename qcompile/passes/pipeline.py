"""The order of the passes."""

from __future__ import annotations

from functools import partial

from qcompile.ir.evaluate import Functions
from qcompile.ir.graph import Graph
from qcompile.ir.verify import verify
from qcompile.passes import (
    contractions,
    epilogues,
    hoist,
    layout,
    merges,
    pooling,
    reductions,
    rescale,
    simplify,
    sink,
)
from qcompile.passes.chains import describe_chains
from qcompile.passes.driver import Rule, rewrite
from qcompile.report import Chain


def optimize(graph: Graph, functions: Functions) -> tuple[Graph, list[Chain]]:
    """`functions` fill tables and fold constants with the source framework's own last bits."""
    tidy: list[Rule] = [
        partial(simplify.fold_constants, functions=functions),
        simplify.merge_moves,
        simplify.regular_gather,
    ]
    passes: list[list[Rule]] = [
        [layout.delay_permute],
        [simplify.permute_of_units, pooling.average_of_codes],
        [hoist.hoist_quantize],
        [sink.sink_dequantize, sink.sink_through_concat, pooling.extreme_of_codes],
        [partial(rescale.fold_requantize, functions=functions), rescale.merge_tables],
        [merges.read_through_scatter, contractions.integer_contraction],
        [contractions.centre_last, contractions.multiply_codes],
        [epilogues.multiply_once, reductions.extreme_by_rows, reductions.normalise_after_product],
    ]
    verify(graph)
    original = graph = rewrite(graph, tidy[:1])
    for rules in passes:
        graph = rewrite(graph, [*tidy, *rules])
    verify(graph)
    return graph, describe_chains(original, graph)
