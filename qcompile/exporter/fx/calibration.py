"""What is wrong with the statistics of a prepared model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from qcompile.exporter.fx.restated.observers import is_on, kind_of
from qcompile.exporter.fx.source_lines import place_of


def _layer(model: torch.nn.Module, name: str) -> str:
    """A graph's observers are only numbered, so say what each one follows."""
    nodes = model.graph.nodes if isinstance(model, torch.fx.GraphModule) else ()
    node = next(
        (x for x in nodes if x.op == "call_module" and x.target == name.split(".")[0]), None
    )
    if node is None:
        return name
    (observed,) = node.all_input_nodes
    is_named = observed.op in ("call_module", "get_attr", "placeholder")
    return f"{name}, on {observed.target if is_named else place_of(observed)[1] or observed.name},"


def problems(model: torch.nn.Module, *, will_observe: bool) -> Iterator[str]:
    """With `will_observe`, an observer that is switched on may be yet to run."""
    modules: dict[str, Any] = dict(model.named_modules())
    for name, module in modules.items():
        if not kind_of(module) or not hasattr(module, "min_val"):
            continue
        switch = getattr(modules[name.rpartition(".")[0]], "observer_enabled", None)
        extremes = torch.cat([module.min_val.flatten(), module.max_val.flatten()])
        has_run = extremes.numel() and not (module.min_val > module.max_val).any()
        if extremes.isnan().any():
            yield f"the observer {_layer(model, name)} saw NaN"
        elif has_run and extremes.isinf().any():
            yield f"the observer {_layer(model, name)} saw an infinite value"
        elif not has_run and not (will_observe and (switch is None or is_on(switch))):
            yield f"the observer {_layer(model, name)} never ran"
