"""The order of the passes."""

from __future__ import annotations

from functools import partial

from qcompile.ir.evaluate import Functions
from qcompile.ir.graph import Graph
from qcompile.ir.verify import verify
from qcompile.passes import (
    contractions,
    epilogues,
    heads,
    hoist,
    layout,
    merges,
    pooling,
    recognise,
    reductions,
    rescale,
    simplify,
    sink,
    tables,
)
from qcompile.passes.chains import describe_chains
from qcompile.passes.driver import Rule, rewrite
from qcompile.passes.in_place import write_in_place
from qcompile.report import Chain


def optimize(graph: Graph, functions: Functions) -> tuple[Graph, list[Chain]]:
    """`functions` fill tables and fold constants with the source framework's own last bits."""
    tidy: list[Rule] = [
        partial(simplify.fold_constants, functions=functions),
        simplify.merge_moves,
        simplify.regular_gather,
    ]
    recognising: list[Rule] = [
        recognise.skip_exact_rounding,
        recognise.plain_dequantize,
        recognise.uniform_zero_point,
        recognise.widen_last,
    ]
    folding: list[list[Rule]] = [
        [layout.delay_permute],
        [simplify.permute_of_units, pooling.average_of_codes],
        [hoist.hoist_quantize],
        [sink.sink_dequantize, sink.sink_through_concat, pooling.extreme_of_codes],
        [partial(rescale.fold_requantize, functions=functions), rescale.merge_tables],
        [merges.read_through_scatter, contractions.integer_contraction],
    ]

    def run(graph: Graph, passes: list[list[Rule]]) -> Graph:
        for rules in passes:
            graph = rewrite(graph, [*tidy, *rules])
        return graph

    verify(graph)
    original = rewrite(write_in_place(graph), [tidy[0], *recognising])
    folded = run(original, folding)
    tuning: list[list[Rule]] = [
        [contractions.centre_last, contractions.multiply_codes],
        [
            epilogues.multiply_once,
            partial(reductions.extreme_by_rows, both=reductions.wanting_both_extremes(folded)),
            reductions.normalise_after_product,
        ],
        [heads.share_repeated_weights, tables.pack_table],
    ]
    tuned = run(folded, tuning)
    verify(tuned)
    return tuned, describe_chains(original, folded)
