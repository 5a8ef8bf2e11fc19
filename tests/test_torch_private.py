import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile import torch_private
from tests.support.graphs import assert_same, codes, dq

PACKAGE = Path(qcompile.__file__).parent


@pytest.mark.slow
def test_no_other_module_names_anything_private_of_pytorch():
    """A private attribute is ours only if the package defines it."""
    trees = {
        x: ast.parse(x.read_text()) for x in PACKAGE.rglob("*.py") if x.stem != "torch_private"
    }
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {"_handle", "_fields", "_replace"}  # those of ctypes and of named tuples
    for _, node in nodes:
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        ours |= {getattr(node, key, "") for key in (("attr", "id") if is_stored else ("name",))}
    found = []
    for path, node in nodes:
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            found += [] if node.attr in ours or node.attr.endswith("__") else [(path, node.attr)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = (f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names)
            found += [
                (path, x) for x in names if (x.startswith("torch") and "._" in x) or "mock" in x
            ]
    assert found == []


@pytest.mark.parametrize("name", torch_private.PATHS)
def test_the_installed_pytorch_has_it(name):
    if "_cuda_" in torch_private.PATHS[name] and torch.version.cuda is None:
        pytest.skip("only a build for CUDA has it")
    assert torch_private.optional(name) is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "tracing_context",
        "is_copy_on_write",
        "lazy_clone",
        "TensorGuards",
        "empty_strided",
        "library_file",
    ],
)
def test_without_an_optional_name_the_results_are_the_same(name, monkeypatch, request):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", codes(64, 64, dtype=torch.int8))

        def forward(self, x):
            return F.linear(dq(x, 1.0, 3), dq(self.w, 1.0, 0))

    monkeypatch.setitem(torch_private.PATHS, name, "torch:_removed")
    torch_private.optional.cache_clear()
    request.addfinalizer(torch_private.optional.cache_clear)
    model, x = Model(), codes(200, 64)
    fast = torch.compile(model, backend="qcompile", options={"strict": True})
    for _ in range(2):
        assert_same([fast(x), fast(x)], [model(x)] * 2)
        model.w.data.neg_()


@pytest.mark.slow
def test_without_a_needed_name_the_error_says_which():
    program = """
import torch, qcompile, qcompile.torch_private
qcompile.torch_private.PATHS["FakeTensor"] = "torch._moved:FakeTensor"
try:
    qcompile.compile(torch.neg, (torch.ones(2),))
except qcompile.UnsupportedError as error:
    print(error)
"""
    assert "lacks torch._moved.FakeTensor" in subprocess.check_output(
        [sys.executable, "-c", program], text=True
    )
