"""One artifact for several processors."""

import json
import pickle
import re
import struct
import subprocess

import numpy as np
import onnx
import pytest

import qcompile
from qcompile import targets
from qcompile.cli import main
from qcompile.host import processor
from tests.support import programs
from tests.support.onnx_graphs import model_of

pytestmark = pytest.mark.skipif(
    bool(targets.find_target("x86-avx2").missing_here()), reason="runs x86-avx2 code"
)
NAMES = ["x86-avx512vnni", "x86-avx2", "generic"]
RANDOM = np.random.default_rng(0)
TABLE, W = (
    RANDOM.integers(0, 256, (8000, 256), np.uint8),
    RANDOM.integers(-128, 128, (256, 96), np.int8),
)
ROWS = np.int64([7999, 0, 31])
EXPECTED = TABLE[ROWS].astype(np.int32) @ W


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    text = "(int64[n] i) => (int32[n,96] y) { a = Gather(t, i) y = MatMulInteger(a, w) }"
    onnx.save(model_of(text, t=TABLE, w=W), folder / "m.onnx")
    flags = [f"--target={name}" for name in NAMES]
    assert main(["compile", str(folder / "m.onnx"), "-o", str(folder / "m.qcm"), *flags]) == 0
    return folder / "m.qcm"


def pretend(monkeypatch, name):
    flags = targets.find_target(name).flags
    monkeypatch.setattr(processor, "features", lambda: flags)


def test_equal_weights_are_stored_once(path, capsys):
    assert TABLE.size < path.stat().st_size < TABLE.size * 1.25
    main(["explain", str(path), "--json"])
    described = json.loads(capsys.readouterr().out)
    assert described["targets"] == NAMES and described["weight_bytes"] > TABLE.size


def test_each_machine_takes_its_first_target_also_from_a_pickle(path, monkeypatch):
    pickled = pickle.dumps(qcompile.load(path))
    for name in NAMES[bool(targets.find_target(NAMES[0]).missing_here()) :]:
        pretend(monkeypatch, name)
        for model in qcompile.load(path), pickle.loads(pickled):
            assert model.target == name and np.array_equal(model(ROWS), EXPECTED)
        assert np.array_equal(qcompile.InferenceSession(path).run(None, {"i": ROWS})[0], EXPECTED)
        model.save(again := path.with_name("again.qcm"))
        assert again.read_bytes() == path.read_bytes()


def test_a_machine_that_runs_none_is_told_what_each_needs(path, monkeypatch):
    monkeypatch.setattr(processor, "machine", lambda: "aarch64")
    with pytest.raises(qcompile.ArtifactError, match=r"none of.*x86-avx2 needs x86_64; generic"):
        qcompile.load(path)


def test_damage_is_found(path, tmp_path):
    data = path.read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(8, 400, 7))
    for damaged in (*flipped, data[:-1], data[:120], data + b"\0"):
        (tmp_path / "m.qcm").write_bytes(damaged)
        with pytest.raises(qcompile.ArtifactError, match=r"damaged|truncated|format version"):
            qcompile.load(tmp_path / "m.qcm")


def test_one_target_has_the_same_version_and_bad_lists_are_refused(path, tmp_path):
    source = model_of("(float[2] x) => (float[2] y) { y = Neg(x) }")
    qcompile.compile(source, target=["generic", "generic"]).save(single := tmp_path / "one.qcm")
    starts = [struct.unpack_from("<I4xQ", x.read_bytes(), 8) for x in (single, path)]
    assert starts == [(4, 1), (4, 3)]
    for names, message in ([], "empty"), (["cuda", "generic"], "only CPU"), (["x"], "no target"):
        with pytest.raises(qcompile.InputError, match=message):
            qcompile.compile(source, target=names)


def test_the_code_asks_for_no_glibc_past_2_28(tmp_path):
    text = "(double[n] x) => (double[n] y) { a = Exp(x) b = Pow(a, x) y = Mod<fmod=1>(b, a) }"
    compiled, x = qcompile.compile(model_of(text)), np.float64([0.5, 2])
    np.testing.assert_allclose(compiled(x), np.fmod(np.exp(x) ** x, np.exp(x)), rtol=1e-13)
    (tmp_path / "m.so").write_bytes(compiled.entry.program.library)
    programs.require("objdump")
    listing = subprocess.check_output(["objdump", "-pT", tmp_path / "m.so"], text=True)
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", listing)), default=0) <= 28
    assert "pthread_create" in listing
    assert re.findall(r"NEEDED +(\S+)", listing) == ["libm.so.6", "libpthread.so.0", "libc.so.6"]
