"""Runs one test in the simulator, and on a GPU where there is one."""

import pytest
import torch
from torch.utils import _pytree as pytree

import qcompile

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_both = pytest.mark.parametrize("target", ["cuda-sim", pytest.param("cuda", marks=needs_gpu)])


class OnDevice:
    """Takes and gives CPU tensors, whatever the target."""

    def __init__(self, model, inputs, target, shapes=None):
        self.compiled = qcompile.compile(model, inputs, target, shapes)
        self.report, self.device = self.compiled.report, "cuda" if target == "cuda" else "cpu"

    def __call__(self, *inputs):
        result = self.compiled(*(x.to(self.device) for x in inputs))
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
