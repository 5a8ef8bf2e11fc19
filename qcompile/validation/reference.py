"""The reference where eager has none: the captured graph, unoptimised, evaluated in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from qcompile.exporter.captured import Captured
from qcompile.exporter.fx.tensors import TORCH_DTYPES, array_of
from qcompile.ir.evaluate import evaluate
from qcompile.ir.types import Array
from qcompile.runtime.calls import Arguments


def run_as_written(captured: Captured, inputs: Sequence[Any]) -> Any:
    arguments = Arguments(captured.signature, inputs, {}, captured.state)
    arrays = [array_of(x) if isinstance(x, torch.Tensor) else x for x in arguments.buffers]
    outputs, sizes = evaluate(captured.graph, arrays, arguments.given_sizes, captured.functions)
    return arguments.finish(list(map(_tensor_of, outputs)), sizes)


def _tensor_of(array: Array) -> torch.Tensor:
    tensor = torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype])
    array_of(tensor)[...] = array
    return tensor
