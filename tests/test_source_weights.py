import gc
import shutil
import tempfile

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import qcompile
from qcompile import source_weights
from qcompile.ir import ops
from qcompile.testing import snapshots
from tests.support.graphs import assert_same

X = torch.randn(3, 512, generator=torch.Generator().manual_seed(0))


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(512, 301), torch.nn.Linear(301, 512)).eval()


@pytest.fixture(autouse=True)
def _any_size_counts(monkeypatch):
    monkeypatch.setattr(source_weights, "_FEWEST_BYTES", 1)
    with torch.no_grad():
        yield


def is_in_file(array):
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)


def weights_of(compiled):
    nodes = compiled.source.captured.graph.nodes
    return [x.op.value for x in nodes if isinstance(x.op, ops.Constant) and x.type.size > 512]


@pytest.mark.parametrize("is_exported", [False, True])
def test_weights_go_with_their_source_and_the_graph_stays(is_exported):
    source = torch.export.export(layers(), (X,)) if is_exported else layers()
    named = source.state_dict if is_exported else source.state_dict()
    memory = StorageWeakRef(named["0.weight"].untyped_storage())
    compiled = qcompile.compile(source, (X,))
    result, snapshot = compiled(X), snapshots.snapshot_text(compiled)
    assert not any(map(is_in_file, weights_of(compiled)))
    del source, named
    gc.collect(), gc.collect()
    assert memory.expired() and [is_in_file(x) for x in weights_of(compiled)] == [True, True]
    assert snapshots.snapshot_text(compiled) == snapshot
    assert_same(compiled(X), result)
    assert qcompile.validate(compiled, layers(), (X,)).ok
    other = layers()
    other[1].weight[3] += 1
    assert "linear" in qcompile.validate(compiled, other, (X,)).differences[0]


def test_a_files_weights_move_at_once_unless_the_disk_is_full(tmp_path, monkeypatch):
    torch.export.save(torch.export.export(layers(), (X,)), path := tmp_path / "model.pt2")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    moved = qcompile.compile(path)
    assert all(map(is_in_file, weights_of(moved))) and list(tmp_path.iterdir()) == [path]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    kept = weights_of(qcompile.compile(path))
    assert not any(map(is_in_file, kept))
    assert [x.tolist() for x in kept] == [x.tolist() for x in weights_of(moved)] != []
