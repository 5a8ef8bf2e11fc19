"""Several entry points over one copy of the weights."""

import dataclasses
import operator

import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile import api
from qcompile.runtime.format import artifact
from qcompile.runtime.model import CompiledModel
from qcompile.targets import find_targets
from tests.support import c_runner
from tests.support.graphs import assert_same, codes, dq

WEIGHTS, X = codes(512, 1024, dtype=torch.int8), codes(4, 1024)


def project(x):
    return F.linear(dq(x, 1.0, 3), dq(WEIGHTS, 1.0, 0))


def choose(x):
    return project(x).amax(1)


def executable_of(targets="cpu", **functions):
    graphs = {name: api.capture(function, (X,)) for name, function in functions.items()}
    return api.executable_of(graphs, find_targets(targets))


@pytest.fixture(scope="module")
def executable():
    return executable_of(project=project, choose=choose)


def test_entries_hold_their_weights_once_also_in_a_file(executable, tmp_path):
    CompiledModel(executable).save(path := tmp_path / "m.qcm")
    assert WEIGHTS.numel() < path.stat().st_size < 1.25 * WEIGHTS.numel()
    for each in executable, artifact.read(path).executable:
        first, second = ([x.ctypes.data for x in y.program.shared] for y in each.entries.values())
        assert first and first == second
        assert_same(CompiledModel(each, entry="project")(X), project(X))
        assert_same(CompiledModel(each, entry="choose")(X), choose(X))


def test_python_and_c_call_the_first_entry(executable, tmp_path):
    CompiledModel(executable, entry="choose").save(path := tmp_path / "m.qcm")
    assert_same(qcompile.load(path)(X), project(X))
    X.numpy().tofile(tmp_path / "in")
    c_runner.call(path, f"4x1024:{tmp_path}/in", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == project(X).numpy().tobytes()


def test_it_cannot_be_changed(executable):
    with pytest.raises(dataclasses.FrozenInstanceError):
        executable.entries = {}
    with pytest.raises(TypeError):
        operator.setitem(executable.entries, "other", executable.first)
    with pytest.raises(ValueError, match="read-only"):
        executable.first.program.shared[0][0] = 1


def test_entries_must_agree_on_their_buffers():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    with pytest.raises(qcompile.UnsupportedError, match="the same buffers"):
        executable_of(plain=torch.clone, counting=Counting())
