"""Inner loops keep their sums in registers, however long they are."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.lowering.cpu.machine_code import assembly
from tests.support.graphs import codes, dq

PRODUCTS = {
    "short layer": lambda: (nn.Linear(512, 96), torch.randn(48, 512)),
    "long layer": lambda: (nn.Linear(1536, 384), torch.randn(48, 1536)),
    "two inputs": lambda: (lambda a, b: a @ b, torch.randn(48, 1536), torch.randn(1536, 96)),
    "pointwise": lambda: (nn.Conv2d(1024, 128, 1), torch.randn(1, 1024, 12, 12)),
    "3 x 3": lambda: (nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 24, 24)),
    "dilated": lambda: (nn.Conv1d(128, 128, 7, dilation=3), torch.randn(1, 128, 258)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_no_vector_is_spilled_with_sixteen_registers(name):
    model, *inputs = PRODUCTS[name]()
    text = assembly(model, inputs)
    loops = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\tj\w+\t\1$", text, re.M | re.S)
    tiles = [body.splitlines() for _, body in loops if body.count("vfmadd") >= 12]
    assert tiles
    assert not [line for body in tiles for line in body if "%ymm" in line and "(%rsp)" in line]


def test_layers_call_one_routine_for_their_sums():
    w = torch.randint(-127, 128, (64, 128), dtype=torch.int8)
    text = assembly(lambda x: F.linear(dq(x), dq(w, 0.1, 0)), (codes(30, 128),))
    kernel, routine = text.split("qcompile_clipped_bytes_3:")
    assert "qcompile_clipped_bytes_3" in kernel and "vpmaddubsw" not in kernel
    assert "vpmaddubsw" in routine
