"""What every exporter hands to the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.ir.evaluate import Functions
from qcompile.ir.graph import Graph, Node, Origin
from qcompile.report import printable
from qcompile.runtime import seeds
from qcompile.signature import Signature

MOST_NODES = 100_000
MOST_AXES = 32
MOST_ELEMENTS = 2**48
RANDOM = "the source draws other random numbers"
_MOST_REASONS = 3


@dataclass(frozen=True)
class SourceCall:
    """One op of the source model, with the nodes that its translator took and gave."""

    origin: Origin
    op: Any  # in the source framework's own terms
    operands: tuple[Any, ...]
    results: tuple[Any, ...]
    path: tuple[tuple[Node, bool], ...] = ()  # it runs only if these choices come out so


@dataclass(frozen=True)
class Captured:
    graph: Graph
    signature: Signature
    state: tuple[Any, ...] = ()  # the source's own tensors, one for each of `signature.state`
    functions: Functions = field(default_factory=dict)
    # Why running the source eagerly is no reference for this model's values, if it is not.
    eager_faults: tuple[str, ...] = ()
    # For each position in `state` whose tensor gets its size at the first call, its value then.
    unsized: Mapping[int, Any] = field(default_factory=dict)
    diagnostics: tuple[str, ...] = ()
    joined: tuple[tuple[Node, Node], ...] = ()  # parameters that a native cat expects to be equal
    calls: tuple[SourceCall, ...] = ()  # for validation, which runs each in its own framework
    # Also for validation: what each named tensor of an ONNX graph became, whatever its nodes were
    # converted to, and what was then done to the whole graph.
    tensors: Mapping[str, Any] = field(default_factory=dict)
    finish: Callable[[Graph], Graph] | None = None

    def with_seeds(self, node: Node) -> Captured:
        """For a graph with random ops, which read this further input."""
        return replace(
            self,
            graph=replace(self.graph, inputs=(*self.graph.inputs, node)),
            signature=replace(self.signature, state=(*self.signature.state, seeds.SPEC)),
            state=(*self.state, seeds.blank()),
            eager_faults=tuple(dict.fromkeys([RANDOM, *self.eager_faults])),
        )

    @property
    def source_folders(self) -> set[str]:
        """Those of the model's source files, each with its last slash."""
        places = (node.origin.location for node in self.graph.all_nodes())
        return {os.path.dirname(x) + "/" for x in places if x.startswith("/")} - {"//"}


def unsupported(problems: Sequence[tuple[Origin, str]]) -> UnsupportedError:
    """One line for each op, with its first layer."""
    groups: dict[str, list[tuple[Origin, str]]] = {}
    for origin, why in problems:
        groups.setdefault(origin.op, []).append((origin, why))
    lines = ["qcompile cannot compile these ops:"]
    for group in groups.values():
        reasons = list(dict.fromkeys(why for _, why in group))[:_MOST_REASONS]
        others = f", the first of {len(group):,}" * (len(group) > 1)
        lines.append(printable(f"  {group[0][0]}{others}: {'; '.join(reasons)}"))
    return UnsupportedError("\n".join(lines))
