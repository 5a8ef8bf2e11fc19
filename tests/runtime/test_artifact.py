"""Saving, loading and pickling."""

import collections
import concurrent.futures
import json
import multiprocessing
import os
import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import qcompile
from qcompile.host import libraries
from qcompile.targets import find_target
from tests.support import c_runner, programs
from tests.support.graphs import assert_same, codes, dq, native, q
from tests.support.onnx_graphs import as_written, lookup_model
from tests.support.processes import run_without_compiler

ROWS = np.arange(-50, 50).repeat(9)
Pair = collections.namedtuple("Pair", "low high")


@pytest.fixture(scope="module")
def lookup():
    return qcompile.compile(lookup_model(), dynamic_shapes={"count": (1, 5000)})


@pytest.fixture
def path(tmp_path, lookup):
    lookup.save(tmp_path / "model.qcm")
    return tmp_path / "model.qcm"


def reloaded(compiled, tmp_path):
    compiled.save(tmp_path / "other.qcm")
    return qcompile.load(tmp_path / "other.qcm")


def test_a_loaded_model_is_the_same_model(lookup, path):
    loaded = qcompile.load(path)
    assert np.array_equal(loaded(ROWS), as_written(lookup_model(), ROWS))
    assert (loaded.report, loaded.entry.signature) == (lookup.report, lookup.entry.signature)
    before = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == before and np.array_equal(loaded(ROWS), lookup(ROWS))
    with pytest.raises(IndexError, match="index 50 is out of range"):
        loaded(np.int64([50]))


def test_the_manifest_is_plain_json_where_the_header_says(path):
    data = path.read_bytes()
    magic, version, checksum, start, size = struct.unpack_from("<8sII16xQQ", data)
    assert (magic, version, checksum) == (
        b"\x89QCM\r\n\x1a\n",
        4,
        zlib.crc32(data[:12] + data[16:]),
    )
    manifest = json.loads(data[start : start + size])
    assert manifest["format_version"] == 4
    assert manifest["target"]["features"] == list(find_target("cpu").flags)
    assert manifest["signature"]["bounds"] == [
        {"name": "count", "least": 1, "greatest": 5000, "typical": 1}
    ]
    assert manifest["signature"]["parameters"] == [
        {
            "tensor": "picked",
            "scales": [float(np.float32(0.02))],
            "zero_points": [100],
            "axis": None,
        }
    ]


def test_damage_to_any_byte_is_found_before_code_is_loaded(path, monkeypatch):
    monkeypatch.setattr(libraries, "load", lambda _: pytest.fail("the code was loaded"))
    data = path.read_bytes()
    flipped = (
        data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        for at in [*range(130), *range(130, len(data), 397)]
    )
    for damaged in (*flipped, b"", data[:9], data[:-1], data + b"\0", data.replace(b"\r\n", b"\n")):
        path.write_bytes(damaged)
        with pytest.raises(qcompile.ArtifactError, match=r"damaged|truncated|format version"):
            qcompile.load(path)


def test_a_newer_format_or_no_file_is_named(path):
    path.write_bytes(path.read_bytes()[:8] + struct.pack("<I", 99) + bytes(200))
    with pytest.raises(qcompile.ArtifactError, match=r"format version 99.*upgrade"):
        qcompile.load(path)
    with pytest.raises(qcompile.ArtifactError, match="no file"):
        qcompile.load(path.with_name("absent.qcm"))


@pytest.mark.parametrize(
    "target",
    [
        "generic",
        "x86-avx2",
        "x86-avxvnni",
        "x86-avx512vnni",
        "x86-avx512vbmi",
        "x86-amx",
        "arm-dotprod",
    ],
)
def test_any_target_is_saved_and_only_a_fitting_one_loads(target, tmp_path):
    if target.startswith("arm"):
        programs.require(*programs.ARM)
    compiled = qcompile.compile(lookup_model(), target=target)
    if missing := find_target(target).missing_here():
        with pytest.raises(qcompile.ArtifactError, match=f"{target}.*lacks {missing[0]}"):
            reloaded(compiled, tmp_path)
        assert missing[0] in c_runner.call(tmp_path / "other.qcm").stderr
    else:
        assert np.array_equal(reloaded(compiled, tmp_path)(ROWS), as_written(lookup_model(), ROWS))
    if not missing or target.startswith("arm"):
        assert np.array_equal(c_runner.run(compiled, ROWS), as_written(lookup_model(), ROWS))


def test_the_c_example_runs_stages_and_refuses_damage(path):
    x = codes(40, 3)
    compiled = qcompile.compile(lambda x: x[x > 99], (x,))
    assert torch.equal(c_runner.run(compiled, x), x[x > 99])
    path.write_bytes(path.read_bytes()[:-1])
    assert "is damaged" in c_runner.call(path).stderr


def test_a_failed_save_leaves_the_old_file_and_nothing_else(lookup, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(qcompile.InputError, match="No space left"):
        lookup.save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_structures_and_python_values_survive(tmp_path):
    def model(x, options):
        return {"pair": Pair(x.amin(), x.amax()), 3: [x * options["gain"], None, float("inf")]}

    inputs = torch.arange(4.0), {"gain": 2.5, "mode": "a"}
    result = pickle.loads(
        pickle.dumps(reloaded(qcompile.compile(model, inputs), tmp_path)(*inputs))
    )
    assert (result["pair"].low, result["pair"][1]) == (0, 3)
    assert_same(result[3], model(*inputs)[3])


def test_native_parameters_may_change_after_loading(tmp_path):
    loaded = reloaded(qcompile.compile(lambda x: x[[1, 0]].repeat(1, 2), (native(2, 9),)), tmp_path)
    x = native(2, 9, scale=0.7, zero=40)
    assert_same(loaded(x), x[[1, 0]].repeat(1, 2))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(6.0).view(2, 3).T)

    def forward(self, x):
        return self.total.add_(x).sum(0)


def test_each_loaded_model_starts_from_the_saved_state(tmp_path):
    source, x = Counter(), torch.ones(3, 2)
    compiled = qcompile.compile(source, (x,))
    compiled(x)
    first, second = reloaded(compiled, tmp_path), reloaded(compiled, tmp_path)
    assert [first(x).tolist(), first(x.numpy()).tolist(), second(x).tolist()] == [
        [9, 18],
        [12, 21],
        [9, 18],
    ]
    assert source.total.sum() == 21


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_workers_share_a_batch_job(lookup, method):
    expected, context = lookup(ROWS), multiprocessing.get_context(method)
    with concurrent.futures.ProcessPoolExecutor(2, context) as pool:
        assert np.array_equal(np.concatenate(list(pool.map(lookup, np.split(ROWS, 2)))), expected)


THREADED = """
import os, sys, threading, numpy as np, qcompile
x, models = np.load(sys.argv[2]), [qcompile.load(sys.argv[1]) for _ in range(3)]
expected = np.load(sys.argv[3])
def check():
    return all(np.array_equal(model(x), expected) for model in models for _ in range(20))
def tasks():
    return len(os.listdir("/proc/self/task"))
before = tasks()
assert check() and tasks() == before + 2
del models[0]
results = []
callers = [threading.Thread(target=lambda: results.append(check())) for _ in range(3)]
[caller.start() for caller in callers], [caller.join() for caller in callers]
assert results == [True] * 3
if os.fork() == 0:
    os._exit(not (check() and tasks() == 3))
assert os.wait()[1] == 0
"""


def test_without_torch_models_share_one_pool_that_survives_a_fork(tmp_path):
    w, x = codes(200, 300, dtype=torch.int8), codes(90, 300)
    compiled = qcompile.compile(lambda x: q(F.linear(dq(x), dq(w, 0.001, 0))), (x,))
    files = [tmp_path / name for name in ("model.qcm", "x.npy", "y.npy")]
    compiled.save(files[0]), np.save(files[1], x), np.save(files[2], compiled(x))
    run_without_compiler(THREADED, *files, OMP_NUM_THREADS="3")


def test_importing_is_lazy():
    check = "import sys, qcompile; qcompile.load\n"
    check += "assert not {'torch', 'onnx', 'tvm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
