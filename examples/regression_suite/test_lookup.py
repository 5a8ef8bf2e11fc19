"""A regression suite, as a user would write one. Run it with pytest."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed ops

from qcompile import testing

ops = torch.ops.quantized_decomposed


class Lookup(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("codes", (torch.arange(100 * 64) % 251).byte().view(100, 64))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        table = ops.dequantize_per_tensor(self.codes, 0.02, 120, 0, 255, torch.uint8)
        return ops.quantize_per_tensor(table[tokens].repeat(4, 1), 0.015, 99, 0, 255, torch.uint8)


@pytest.fixture(scope="module")
def compiled() -> Any:
    model = torch.nn.Sequential(OrderedDict(embedding=Lookup()))
    return testing.assert_matches_eager(model, (torch.tensor([3, 99, -1]),))


def test_nothing_is_left_in_float(compiled: Any) -> None:
    testing.assert_fully_folded(compiled)
    testing.assert_ops(compiled, {"dequantize": 0, "gather": 1})


def test_it_is_one_kernel(compiled: Any) -> None:
    testing.assert_kernels(compiled, ["gather+tile"])


def test_the_graph_is_unchanged(compiled: Any, graph_snapshot: Callable[[Any], None]) -> None:
    graph_snapshot(compiled)
