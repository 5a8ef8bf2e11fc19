"""Files that releases wrote must keep opening. Never write them again; add new ones."""

import copy
import pickle
import platform
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile import targets
from qcompile.host import processor
from qcompile.testing import snapshots
from tests.support.graphs import assert_same, dq, q

HERE = Path(__file__).parent
TABLE = (torch.arange(20 * 16).view(20, 16) * 37 % 256).to(torch.uint8)
WEIGHTS = (torch.arange(8 * 16).view(8, 16) * 29 % 256 - 128).to(torch.int8)
LARGE = (torch.arange(20 * 1024).view(20, 1024) % 251).to(torch.uint8)


class Stored(torch.nn.Module):
    """Weights, state, a symbolic size, a checked index and a nested result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows_seen", torch.tensor([5]))

    def forward(self, ids):
        self.rows_seen.add_(ids.shape[0])
        rows = q(dq(TABLE, 0.5, 3)[ids], 0.25, 7)
        sums = F.linear(dq(rows, 1.0, 7), dq(WEIGHTS, 1.0, 0))
        return {"rows": rows, "more": (sums, self.rows_seen + 0)}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")
@pytest.mark.parametrize("version", [1, 3])
def test_an_artifact_opens_whole(version):
    loaded, model = qcompile.load(HERE / f"version-{version}.qcm"), Stored()
    for ids in (torch.tensor([19, -20, 4]), torch.arange(20)):
        assert_same(loaded(ids), model(ids))
    assert len(loaded.report.folded) == 1 and loaded.report.kernels
    with pytest.raises(IndexError, match="index 20 is out of range"):
        loaded(torch.tensor([0, 20]))
    with pytest.raises(qcompile.InputError, match="64"):
        loaded(torch.zeros(65, dtype=torch.int64))


class Fleet(Stored):
    """Adds a table that is large enough for its targets to share."""

    def forward(self, ids):
        return super().forward(ids), LARGE[ids]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")
@pytest.mark.parametrize("target", ["x86-avx2", "generic"])
def test_a_version_2_artifact_opens_on_each_of_its_targets(target, monkeypatch):
    if targets.find_target(target).missing_here():
        pytest.skip(f"needs {target}")
    flags = targets.find_target(target).flags
    monkeypatch.setattr(processor, "features", lambda: flags)
    loaded, model, ids = qcompile.load(HERE / "version-2.qcm"), Fleet(), torch.tensor([19, -20, 4])
    assert loaded.target == target
    assert_same([loaded(ids), loaded(ids)], [model(ids), model(ids)])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")
@pytest.mark.parametrize("convert", [torch.clone, lambda x: x.numpy().copy()])
def test_a_version_1_cuda_artifact_runs(convert):
    """It sets `cache[rows] = values`, and returns the rows' sums times the sum of `rows`."""
    loaded = qcompile.load(HERE / "version-1-cuda-sim.qcm")
    cache, values = convert(torch.zeros(6, 4).long()), convert(torch.ones(2, 4).long())
    good, bad = convert(torch.tensor([1, 4])), convert(torch.tensor([0, 6]))
    for _ in range(2):
        assert loaded(cache, good, values).tolist() == [0, 20, 0, 0, 20, 0]
        with pytest.raises(IndexError, match="index 6 is out of range"):
            loaded(cache, bad, values)
    loaded.defer_index_errors = True
    with pytest.raises(IndexError, match="index 6 is out of range"):
        loaded(cache, bad, values)
        loaded.check_indices()
    assert loaded(cache, good, values + 1).tolist() == [0, 40, 0, 0, 40, 0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")
def test_a_pickled_decoder_of_version_1_generates_and_is_saved_anew(tmp_path):
    """A random Llama of one layer, whose tokens in transformers were these."""
    decoder = pickle.loads((HERE / "version-1-decoder.pickle").read_bytes())
    decoder.save(tmp_path / "again.qcm")
    for each in decoder, qcompile.load(tmp_path / "again.qcm"):
        assert list(each.generate([1, 5, 9], 5)) == [3, 10, 26, 3, 3]
        each.reset(3)
        assert copy.copy(each)([3, 10]).argmax() == 26


@pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")
def test_a_decoder_of_version_3_shares_its_steps():
    """Likewise. The second prompt takes two blocks of the cache."""
    decoder = qcompile.load(HERE / "version-3-decoder.qcm")
    answers = decoder.generate_batch([[1, 5, 9], [x % 31 for x in range(70)]], 5)
    assert decoder.decoding.block and answers == [[20, 27, 4, 10, 31], [24, 13, 4, 10, 9]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="holds x86-64 code")
def test_decoders_of_version_4_with_recurrent_layers_and_with_an_encoder():
    """A random Qwen3.5 and a random T5, whose results in transformers were these."""
    hybrid, t5 = (qcompile.load(HERE / f"version-4-{x}.qcm") for x in ("recurrent", "encoder"))
    assert list(hybrid.generate([1, 5, 9], 5)) == [25, 12, 9, 10, 14]
    logits = t5.sequence({"input_ids": [4, 5, 9]})([1, 7])
    assert logits[:3].tolist() == pytest.approx([-5.9580, -3.9633, -4.9480], abs=1e-3)


def chain(scale):
    return qcompile.compile(lambda x: q(dq(x, 0.5, 3).flip(0), scale, 7), (TABLE,))


def test_a_version_1_snapshot_still_compares():
    snapshots.check(chain(0.25), HERE / "version-1.txt", update=False)
    with pytest.raises(AssertionError, match="the graph changed"):
        snapshots.check(chain(0.26), HERE / "version-1.txt", update=False)


class Attending(torch.nn.Module):
    def forward(self, x):
        real = dq(x, 0.5, 3).tanh()
        return (real @ real.mT).softmax(-1) @ real


def as_block(module, x):
    return qcompile.compile(torch.nn.Sequential(OrderedDict(block=module)), (x,))


def test_a_version_1_snapshot_of_a_graph_that_is_not_compiled_fails_until_updated(tmp_path):
    compiled = as_block(Attending(), TABLE.view(1, 2, 10, 16))
    path = Path(shutil.copy(HERE / "version-1-attention.txt", tmp_path))
    with pytest.raises(AssertionError, match=r"(?s)--qcompile-update.*\n\+%attention0"):
        snapshots.check(compiled, path, update=False)
    snapshots.check(compiled, path, update=True)
    assert path.read_text().startswith("qcompile graph snapshot, version 2\n")
    snapshots.check(compiled, path, update=False)


class Flipping(torch.nn.Module):
    def forward(self, x):
        return q(dq(x, 0.5, 3).flip(0), 0.25, 7)


def test_a_version_2_snapshot_compares():
    snapshots.check(as_block(Flipping(), TABLE), HERE / "version-2.txt", update=False)
    with pytest.raises(AssertionError, match="\n-block: dequantize: scale"):
        snapshots.check(chain(0.25), HERE / "version-2.txt", update=False)
