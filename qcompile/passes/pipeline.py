"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from qcompile.ir.evaluate import Functions
from qcompile.ir.graph import Graph
from qcompile.ir.verify import verify
from qcompile.passes import control_flow, simplify
from qcompile.passes.attention.fusing import fuse_attention
from qcompile.passes.driver import Rule, rewrite
from qcompile.passes.folding import (
    hoist,
    layout,
    merges,
    pooling,
    recognise,
    rescale,
    selection,
    sink,
)
from qcompile.passes.folding.chains import describe_chains
from qcompile.passes.in_place import write_in_place
from qcompile.passes.products import (
    centring,
    contractions,
    epilogues,
    heads,
    long_sums,
    reductions,
    weights,
)
from qcompile.passes.unread_rows import skip_unread_rows
from qcompile.report import Chain

# Is told the name of each pass, and the graph after it.
Observer = Callable[[str, Graph], None]


def optimize(
    graph: Graph, functions: Functions, observer: Observer | None = None
) -> tuple[Graph, list[Chain]]:
    """`functions` fill tables and fold constants with the source framework's own last bits."""
    observe = observer or (lambda *_: None)
    constants = partial(simplify.fold_constants, functions=functions)
    tidy: list[Rule] = [constants, simplify.merge_moves, simplify.regular_gather]

    def run(graph: Graph, passes: Mapping[str, list[Rule]], always: list[Rule]) -> Graph:
        for name, rules in passes.items():
            graph = rewrite(graph, [*always, *rules])
            observe(name, graph)
        return graph

    verify(graph)
    observe("captured", graph)
    graph = write_in_place(graph.map_graphs(simplify.with_reshape_conditions))
    observe("in-place", graph)
    if any(node.op.regions for node in graph.nodes):
        graph = run(graph, {"branches": [control_flow.pull_into_regions]}, [])
    recognising: list[Rule] = [
        recognise.skip_exact_rounding,
        recognise.plain_dequantize,
        recognise.uniform_zero_point,
        recognise.widen_last,
        contractions.round_in_blocks,
    ]
    original = run(graph, {"recognise": recognising}, [constants])
    is_long = long_sums.is_long_in(graph)
    folding: dict[str, list[Rule]] = {
        "layout": [layout.delay_permute, layout.reshape_first, layout.rename_sizes_first],
        "pooling": [simplify.permute_of_units, pooling.average_of_codes],
        "hoist": [hoist.hoist_quantize],
        "sink": [
            sink.sink_dequantize,
            sink.sink_through_concat,
            pooling.extreme_of_codes,
            selection.top_codes,
        ],
        "rescale": [
            partial(rescale.fold_requantize, functions=functions),
            partial(rescale.join_branches, functions=functions),
            rescale.merge_tables,
        ],
        "products": [
            merges.read_through_scatter,
            partial(contractions.integer_contraction, is_long=is_long),
        ],
    }
    folded = run(original, folding, tidy)
    tuning: dict[str, list[Rule]] = {
        "attention": [fuse_attention],
        "zero-points": [
            centring.centre_last,
            partial(long_sums.split_long_sum, is_long=is_long),
            contractions.multiply_codes,
        ],
        "epilogues": [
            epilogues.multiply_once,
            partial(reductions.extreme_by_rows, both=reductions.wanting_both_extremes(folded)),
            reductions.normalise_after_product,
            reductions.largest_size,
        ],
        "weights": [
            heads.share_repeated_weights,
            weights.move_rows_first,
            weights.share_zero_point,
            weights.state_weight_format,
        ],
    }
    tuned = run(folded, tuning, tidy)
    if (narrowed := skip_unread_rows(tuned)) is not tuned:
        tuned = run(narrowed, {"unread-rows": []}, tidy)
    verify(tuned)
    return tuned, describe_chains(original, folded)
