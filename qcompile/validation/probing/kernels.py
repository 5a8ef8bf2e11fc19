"""Checks the kernels against the translation: through a probe, and the probe against the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from qcompile import api
from qcompile.exporter.captured import Captured
from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.targets import find_target
from qcompile.validation.distance import distances, unexplained
from qcompile.validation.outcome import Outcome, compare
from qcompile.validation.probing import reproducer
from qcompile.validation.probing.layers import Layer, measure
from qcompile.validation.probing.probe import Probe
from qcompile.validation.results import Results, is_exact
from qcompile.validation.trial import Trial, graph_of, state_of


class Kernels:
    """`graph` is the reference's, and `actual` is what the compiled model did."""

    def __init__(
        self, compiled: Callable[..., Any], graph: Captured, actual: Outcome, trial: Trial
    ) -> None:
        self._own = graph_of(compiled)
        self._compiled, self._actual, self._trial = compiled, actual, trial
        self._graph = trial.as_taken(graph)
        self._source = trial.as_taken(self._own) if self._own else self._graph
        self._results = Results(self._graph.graph)
        self.probe = Probe(self._source, find_target(getattr(compiled, "target", "cpu")))
        self._probed = trial.run(self.probe, state_of(self._source))
        self.method = f"checked {len(self._results.cuts)} results op by op, on equal inputs"
        self.reproduce: Callable[[Any], None] | None = None

    def layers(self, to_float: Mapping[Node, float]) -> tuple[Layer, ...]:
        return measure(self.probe, self._results, self._trial.evaluation(self._graph), to_float)

    def differences(self) -> list[str]:
        found = self._divergences(self.probe)
        unlike = compare(self._actual, self._probed)
        if not unlike:
            return found
        if self._own:
            rebuilt = api.compile_captured(self._own, [self.probe.target])
            if stale := compare(self._actual, self._trial.run(rebuilt, state_of(self._own))):
                return [*found, *(f"its weights changed after compiling: {x}" for x in stale)]
        if not is_exact(self._source):
            probed = self._probed
            if not found and (fused := self._fused_probe()):
                probed = self._trial.run(fused, state_of(self._source))
                found = self._divergences(fused)
            unlike = self._beyond_rounding(probed)
        cause = (
            "a fused kernel is at fault" if self._own else "not what compiling this reference gives"
        )
        return [*found, *(f"{cause}: {x}" for x in unlike)]

    def _divergences(self, probe: Probe) -> list[str]:
        found = probe.divergences(self._results, self._trial.evaluation(self._graph))
        if found:
            self.reproduce = lambda path: reproducer.save(path, probe, found[0])
        return [x.text for x in found]

    def _fused_probe(self) -> Probe | None:
        """The first probe parts the layers that the model merges, as it does those of attention."""
        kernels = getattr(getattr(self._compiled, "report", None), "kernels", ())
        kept, graph = {name for kernel in kernels for name in kernel.sources}, self._source.graph
        kept |= {x.origin.name for x in graph.nodes if isinstance(x.op, ops.Quantize)}
        merged = {x for x in self.probe.results.layers if x.origin.name not in kept}
        merged -= set(graph.outputs)
        return Probe(self._source, self.probe.target, merged) if merged and self._own else None

    def _beyond_rounding(self, probed: Outcome) -> list[str]:
        """Storing more tensors can change the order of a float sum, and so the last bits."""
        written = self._actual.changed | probed.changed
        found = list(distances(self._actual.arrays(written), probed.arrays(written)))
        evaluate = partial(self._trial.as_written, self._source)
        nodes = list(self._source.graph.all_nodes())
        left = unexplained(found, nodes, lambda nudge: evaluate(nudge).arrays(written))
        return [f"{x.name} differs {x}" for x in left]
