"""A file is what its name says, and nothing that is in use depends on it staying so."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import qcompile
from qcompile.cli import main
from qcompile.files import kind_of
from tests.support.onnx_graphs import lookup_model
from tests.support.processes import run_without_compiler

ROWS = np.int64([3, -1])


@pytest.fixture(scope="module")
def compiled():
    return qcompile.compile(lookup_model())


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["model.onnx", "model.ONNX", "model.bin", "model"])
def test_only_a_qcm_name_lets_a_session_or_a_command_run_native_code(compiled, name, capsys):
    compiled.save(name)
    for opens in qcompile.InferenceSession, qcompile.compile:
        with pytest.raises(qcompile.InputError, match="qcompile artifact"):
            opens(name)
    assert main(["bench", name]) == 2 and "qcompile artifact" in capsys.readouterr().err
    if "." in name and name != "model.bin":
        with pytest.raises(qcompile.ArtifactError, match="named as ONNX"):
            qcompile.load(name)


def test_bytes_are_native_code_only_if_the_caller_says_so(compiled):
    compiled.save("m.qcm")
    with pytest.raises(qcompile.InputError, match="native_code=True"):
        qcompile.InferenceSession(data := Path("m.qcm").read_bytes())
    session = qcompile.InferenceSession(data, native_code=True)
    assert np.array_equal(session.run(None, {"rows": ROWS})[0], compiled(ROWS))
    assert session.get_session_options().intra_op_num_threads == 0


def test_only_a_pt2_name_is_unpickled():
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "m.pt2")
    with pytest.raises(qcompile.InputError, match="zip archive"):
        qcompile.compile(Path("m.pt2").rename("m.bin"))


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda file: None, "empty"),
        (lambda file: file.write(b"GGUF\3\0\0\0"), "GGUF"),
        (lambda file: file.write(safetensors.numpy.save({"w": ROWS})), "safetensors"),
        (lambda file: np.savez(file, w=ROWS), r"\.npz"),
        (lambda file: np.save(file, ROWS), r"\.npy"),
        (lambda file: torch.save({"w": torch.ones(2)}, file), "state_dict"),
        (lambda file: pickle.dump([1], file), "pickle"),
        (lambda file: file.write(gzip.compress(b"a")), "gzip"),
        (lambda file: file.write(b"\n<!DOCTYPE html>"), "web page"),
        (lambda file: file.write(b'{\n "error": 404}'), "JSON"),
        (lambda file: onnx.save(lookup_model(), file), "ONNX"),
    ],
)
def test_a_file_of_another_kind_is_named_as_what_it_is(write, kind):
    with open("m.qcm", "wb") as file:
        write(file)
    with pytest.raises(qcompile.ArtifactError, match=kind):
        qcompile.load("m.qcm")
    assert kind_of(lookup_model().SerializeToString()) is None


def test_an_oversized_artifact_is_refused_unread(compiled):
    compiled.save("m.qcm")
    with open("m.qcm", "r+b") as file:
        file.truncate(1 << 40)
    with pytest.raises(qcompile.ArtifactError, match="1,099,511,627,776 bytes"):
        qcompile.load("m.qcm")


def test_a_loaded_model_outlives_its_file_and_only_a_mapped_one_needs_it(compiled):
    compiled.save("m.qcm")
    script = """
import numpy as np, qcompile
model, session, rows = qcompile.load("m.qcm"), qcompile.InferenceSession("m.qcm"), np.int64([3, -1])
is_mapped = lambda: "m.qcm" in open("/proc/self/maps").read()
assert not is_mapped()
expected = (shared := qcompile.load("m.qcm", mapped=True))(rows)
assert is_mapped()
open("m.qcm", "wb").close()
assert (model(rows) == expected).all() and (session.run(None, {"rows": rows})[0] == expected).all()
"""
    run_without_compiler(script)


@pytest.mark.parametrize(
    "line",
    [
        "compile m.onnx -o weights",
        "compile m.onnx -o link",
        "run m.onnx --inputs rows.npy -o weights",
        "explain m.qcm --reference m.onnx --html weights",
        "explain m.onnx --inputs kernels.txt --dump .",
    ],
)
def test_no_command_replaces_a_file_that_it_reads(compiled, line, capsys):
    onnx.save(lookup_model(), "m.onnx", save_as_external_data=True, location="weights")
    compiled.save("m.qcm"), np.save("rows.npy", ROWS), Path("link").symlink_to("weights")
    Path("kernels.txt").write_bytes(Path("rows.npy").read_bytes())
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(line.split()) == 2 and "being read" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
