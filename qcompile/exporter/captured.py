"""What every exporter hands to the compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.ir.evaluate import Functions
from qcompile.ir.graph import Graph, Origin
from qcompile.report import printable
from qcompile.signature import Signature

MOST_NODES = 100_000
MOST_AXES = 32
MOST_ELEMENTS = 2**48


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


def unsupported(problems: Sequence[tuple[Origin, str]]) -> UnsupportedError:
    lines = dict.fromkeys(printable(f"  {origin}: {why}") for origin, why in problems)
    return UnsupportedError("\n".join(["qcompile cannot compile these ops:", *lines]))
