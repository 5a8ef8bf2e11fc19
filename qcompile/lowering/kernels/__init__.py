"""The lowerings that every back end shares, written against its interface."""

from qcompile.lowering.backend import Lowering
from qcompile.lowering.kernels.bisect import lower_bisect
from qcompile.lowering.kernels.loops import lower_concat, lower_loops, lower_scatter
from qcompile.lowering.kernels.positions import lower_positions
from qcompile.lowering.kernels.running import lower_running
from qcompile.lowering.kernels.top_k import lower_top_k
from qcompile.lowering.products.route import lower_routed

LOWERINGS: dict[str, Lowering] = {
    "loops": lower_loops,
    "concat": lower_concat,
    "scatter": lower_scatter,
    "positions": lower_positions,
    "running": lower_running,
    "top-k": lower_top_k,
    "bisect": lower_bisect,
    "route": lower_routed,
}
