"""Compiles a PyTorch model again, for sizes at which its first trace does not hold.

A trace takes one way through the model's Python, and one formula for each shape. `x[:2]` has two
rows in it, which is wrong for a call with one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch.export import Dim

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.capture import capture
from qcompile.exporter.fx.dynamic_shapes import request_for
from qcompile.exporter.fx.examples import as_tensors
from qcompile.host.forks import BuildLock
from qcompile.ir.digest import digest
from qcompile.runtime.model import CompiledModel

_MOST_VARIANTS = 16


class Variants:
    def __init__(
        self,
        source: Any,
        examples: Sequence[Any],
        dynamic_shapes: Any,
        captured: Captured,
        build: Callable[[Captured], CompiledModel],
    ) -> None:
        self._source, self._examples, self._build = source, as_tensors(examples), build
        self._request = request_for(source, self._examples, dynamic_shapes)
        self._digest = digest(captured.graph)
        self._models: list[CompiledModel] = []
        self._lock = BuildLock()

    def __call__(self, inputs: tuple[Any, ...]) -> CompiledModel | None:
        """None if the caller ruled these sizes out, or the model cannot take them."""
        if known := self._known(inputs):
            return known
        examples = as_tensors(inputs)
        with self._lock.held(), suppress(UnsupportedError, IndexError):
            if known := self._known(inputs):  # another thread has just built it
                return known
            if len(self._models) < _MOST_VARIANTS and self._request.admits(examples):
                captured = capture(self._source, examples, self._request.loosened(Dim.AUTO))
                first = capture(self._source, self._examples, self._request.shapes)
                if digest(first.graph) != self._digest:
                    raise InputError(
                        "these sizes need another trace, but the model has changed since compiling"
                    )
                if (model := self._build(captured)).takes(inputs):
                    self._models.append(model)
                    return model
        return None

    def _known(self, inputs: tuple[Any, ...]) -> CompiledModel | None:
        return next((model for model in self._models if model.takes(inputs)), None)
