import json
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import qcompile
from qcompile.cli import main
from tests.support import c_runner
from tests.support.graphs import codes, dq, q
from tests.support.onnx_graphs import as_written, decibels, lookup_model, model_of
from tests.support.processes import run_without_compiler

ROWS = np.int64([7, -1, 0])


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Gives what a command printed, after checking its exit code."""
    monkeypatch.chdir(tmp_path)
    onnx.save(lookup_model(), "model.onnx")
    np.save("rows.npy", ROWS)

    def run(line, status=0):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        return json.loads(out) if "--json" in line else out + err

    return run


def test_from_onnx_to_results(cli):
    assert cli("compile model.onnx --dim count=1:99 --json")["output"] == "model.qcm"
    expected = as_written(lookup_model(), ROWS)
    assert "picked: uint8[3, 300]" in cli("run model.qcm --inputs rows.npy -o out.npz")
    cli("run model.onnx --inputs rows.npy -o out.npy")
    assert np.array_equal(np.load("out.npz")["picked"], expected) and np.array_equal(
        np.load("out.npy"), expected
    )
    assert (
        cli("run model.qcm --inputs rows.npy --json")["outputs"][0]["values"] == expected.tolist()
    )
    verdict = cli("validate model.qcm --reference model.onnx --json")
    assert verdict["ok"] and verdict["headline"].startswith("ok")
    text = cli("explain model.qcm")
    assert "int64[count]" in text and "zero point 100" in text and "folded" in text
    assert cli("explain model.qcm --json")["signature"]["bounds"][0]["greatest"] == 99
    timing = cli("bench model.qcm --dim count=50 --seconds 0 --json")
    assert [kernel["name"] for kernel in timing["kernels"]] == ["gather"] and timing["kernels"][0][
        "seconds"
    ] > 0


def test_from_an_exported_program(cli):
    class Pick(torch.nn.Module):
        def forward(self, table, rows, flip):
            return {"picked": q(dq(table)[rows].flip(flip))}

    inputs = codes(9, 40), torch.tensor(ROWS), 1
    torch.export.save(
        torch.export.export(
            Pick(), inputs, dynamic_shapes=(None, {0: torch.export.Dim.AUTO}, None)
        ),
        "pick.pt2",
    )
    np.savez("named.npz", rows=ROWS, table=inputs[0]), np.savez("ordered.npz", *inputs[:2])
    cli("compile pick.pt2 -o pick.qcm --dim s0=:3 --target generic")
    for name in ("named", "ordered"):
        cli(f"run pick.qcm --inputs {name}.npz -o out.npy")
        assert np.array_equal(np.load("out.npy"), Pick()(*inputs)["picked"])
    assert "ok: equal to eager" in cli("validate pick.qcm --reference pick.pt2 --inputs named.npz")
    np.savez("long.npz", inputs[0], ROWS.repeat(2))
    assert "rows has 6 on axis 0; the model takes at most 3" in cli(
        "run pick.qcm --inputs long.npz", 2
    )


def test_narrow_arrays_and_odd_output_names(cli):
    model = model_of("(int4[2] x) => (float[2] y) { y = DequantizeLinear(x, s) }", s=np.float32(2))
    model.graph.output[0].name = model.graph.node[0].output[0] = "../y"
    onnx.save(model, "narrow.onnx"), np.save("x.npy", np.array([-3, 7], ml_dtypes.int4))
    cli("run narrow.onnx --inputs x.npy -o out.npz")
    assert zipfile.ZipFile("out.npz").namelist() == ["output_0.npy"]
    assert np.load("out.npz")["output_0"].tolist() == [-6, 14]


def test_a_mismatch_exits_with_1(cli):
    other = lookup_model()
    other.graph.initializer[2].CopyFrom(onnx.numpy_helper.from_array(np.float32(0.5), "t"))
    onnx.save(other, "other.onnx")
    assert "MISMATCH" in cli("validate other.onnx --reference model.onnx --inputs rows.npy", 1)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("compile absent.onnx", 2, "there is no file"),
        ("compile model.onnx --dim width=3", 2, "symbolic ones are ['count']"),
        ("compile model.onnx --dim count=x", 2, "NAME=SIZE"),
        ("compile model.onnx --target z80", 2, "x86-avx2"),
        ("compile model.onnx -o model.onnx", 2, "would replace"),
        ("compile model.onnx -o absent/model.qcm", 2, "no such folder"),
        ("compile model.onnx -o .", 2, "not a regular file"),
        ("compile det.onnx", 3, "Det"),
        ("run model.onnx", 2, "takes the inputs ['rows']"),
        ("run model.onnx --inputs floats.npy", 2, "dtype int64, not float64"),
        ("run model.onnx --inputs far.npy", 2, "index 99 is out of range"),
        ("run model.onnx --inputs objects.npy", 2, "file of numbers"),
        ("run model.onnx --inputs det.onnx", 2, "file of numbers"),
        ("run broken.qcm --inputs rows.npy", 4, "not a qcompile artifact"),
        ("validate broken.qcm", 2, "--reference"),
    ],
)
def test_mistakes_get_a_message_and_an_exit_code(cli, line, status, cause):
    onnx.save(model_of("(float[2, 2] x) => (float y) { y = Det(x) }"), "det.onnx")
    (
        np.save("floats.npy", np.zeros(2)),
        np.save("far.npy", [99]),
        np.save("objects.npy", np.array([{}])),
    )
    Path("broken.qcm").write_text("hello")
    before = set(Path().iterdir())
    assert cause in cli(line, status)
    assert set(Path().iterdir()) == before


def test_help_and_errors_as_json(cli):
    assert "exit codes" in cli("--help") and "--seconds" in cli("bench --help")
    assert cli("explain absent.onnx --json", 2)["error"] == "InputError"


RUN = "from qcompile.cli import main; raise SystemExit(main())"


@pytest.mark.slow
def test_published_minilm_runs_at_any_size_with_numpy_alone(tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    source, model = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
        tmp_path / "model.qcm",
    )
    subprocess.run(
        [Path(sys.executable).with_name("qcompile"), "compile", source, "-o", model], check=True
    )
    assert model.stat().st_size < 1.1 * Path(source).stat().st_size
    random = np.random.default_rng(0)
    encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for shape in ((1, 1), (1, 16), (3, 37), (2, 130), (1, 512)):
        ids, mask = random.integers(1000, 9000, shape), np.ones(shape, np.int64)
        mask[1:, -5:] = 0
        inputs = {"token_type_ids": mask * 0, "attention_mask": mask, "input_ids": ids}
        np.savez(tmp_path / "in.npz", **inputs)
        run_without_compiler(
            RUN, "run", model, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npy"
        )
        # Rounding compounds through the layers, so the yardstick is the float model.
        unquantized = encoder(torch.tensor(ids), torch.tensor(mask))[0].detach().numpy()
        ours, theirs = np.load(tmp_path / "out.npy"), as_written(source, ids, mask, mask * 0)
        floor = decibels(theirs, unquantized) - 2
        assert decibels(ours, unquantized) > floor and decibels(ours, theirs) > floor > 5

    loaded = qcompile.load(model)
    assert np.array_equal(c_runner.run(loaded, ids, mask, mask * 0), np.load(tmp_path / "out.npy"))
    with pytest.raises(qcompile.InputError, match="512"):
        loaded(*[np.ones((1, 513), np.int64)] * 3)


@pytest.mark.slow
def test_the_page_explains_and_keeps_names_as_text(cli):
    model = model_of(
        """(uint8[4, 8] x, float[8, 4] d) => (uint8[4, 4] y) { a = DequantizeLinear(x, s)
             b = Transpose(a)
            c = MatMul(a, b)  e = Add(b, d)  f = QuantizeLinear(e, s)
            g = DequantizeLinear(f, s)  h = MatMul(a, g)  i = Add(c, h)
            y = QuantizeLinear(i, s) }""",
        s=np.float32(0.01),
    )
    model.graph.node[2].name = "<script>alert(1)</script>"
    onnx.save(model, "odd.onnx")
    cli("explain odd.onnx --html page.html --float-model odd.onnx")
    page = Path("page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "src=" not in page
    assert '<tr class="float">' in page and '<tr class="integer">' in page
    assert page.index("Time by kind of layer") < page.index("What to do") < page.index("Chains:")
    assert "Add combines several tensors" in page and 'class="bar noise"' in page


@pytest.mark.slow
@pytest.mark.parametrize(("target", "suffix"), [("cpu", "s"), ("cuda-sim", "cu")])
def test_a_dump_has_every_form_and_replaces_only_its_own_files(cli, target, suffix):
    folder = Path("new/dump")
    cli(f"explain model.onnx --target {target} --dump {folder}")
    for name in ("notes.txt", "function-99.s"):
        (folder / name).write_text("old")
    cli(f"explain model.onnx --target {target} --dump {folder}")
    texts = {path.name: path.read_text() for path in folder.iterdir()}
    assert texts["notes.txt"] == "old" and "function-99.s" not in texts
    first, *_, last = (texts[name] for name in sorted(texts) if name.startswith("graph"))
    assert "dequantize" in first and "dequantize" not in last and "gather" in last
    assert "prim_func" in texts["function-0.tir"] and "kernel_0" in texts[f"function-0.{suffix}"]
    assert "gather" in texts["kernels.txt"]


def test_a_dump_needs_a_graph_and_a_folder(cli):
    cli("compile model.onnx")
    assert "holds no graph" in cli("explain model.qcm --dump dump", 2)
    assert "cannot write to the folder" in cli("explain model.onnx --dump rows.npy", 2)
