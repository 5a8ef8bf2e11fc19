"""One set of inputs, on which each model and each graph starts afresh."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qcompile.exporter.captured import Captured
from qcompile.ir.evaluate import Interceptor
from qcompile.runtime.model import CompiledModel
from qcompile.signature import Signature
from qcompile.validation.outcome import Outcome, Sandbox
from qcompile.validation.references.as_written import Evaluation, along_taken_branches


def signature_of(model: Any) -> Signature | None:
    """What is validated may also be any function, such as one from `torch.compile`."""
    return model.entry.signature if isinstance(model, CompiledModel) else None


def graph_of(model: Any) -> Captured | None:
    """What it was compiled from. A loaded model has lost that."""
    return model.source.captured if isinstance(model, CompiledModel) else None


def state_of(model: Any) -> dict[str, Any]:
    """The tensors that a compiled model or a captured graph writes to, by name."""
    if isinstance(model, Captured):
        specs, tensors = model.signature.state, model.state
    elif isinstance(model, CompiledModel):
        specs, tensors = model.entry.signature.state, model.state
    else:
        specs, tensors = (), ()
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}


class Trial(Sandbox):
    def outcome(self, model: Callable[..., Any]) -> Outcome:
        return self.run(model, state_of(model))

    def evaluation(self, captured: Captured) -> Evaluation:
        made: list[Evaluation] = []
        self.run(lambda *inputs: made.append(Evaluation(captured, inputs)), state_of(captured))
        return made[0]

    def as_written(self, captured: Captured, intercept: Interceptor | None = None) -> Outcome:
        def evaluated(*inputs: Any) -> Any:
            evaluation = Evaluation(captured, inputs)
            return evaluation.result(evaluation.values(captured.graph.outputs, intercept))

        return self.run(evaluated, state_of(captured))

    def as_taken(self, captured: Captured) -> Captured:
        has_branches = any(node.op.regions for node in captured.graph.nodes)
        return (
            along_taken_branches(captured, self.evaluation(captured)) if has_branches else captured
        )
