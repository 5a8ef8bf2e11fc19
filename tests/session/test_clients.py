"""Programs that were written for ONNX Runtime, with that one class swapped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qcompile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ROOT = Path(__file__).parents[2]


def on_both(monkeypatch, owner, client):
    """The client's answers on ONNX Runtime, and then on qcompile."""
    calls = []

    class Counted(qcompile.InferenceSession):
        def run(self, *arguments, **named):
            calls.append(self)
            return super().run(*arguments, **named)

    theirs = client()
    monkeypatch.setattr(f"{owner}.InferenceSession", Counted)
    ours = client()
    return ours, theirs, len(set(calls))


def test_magika(monkeypatch):
    magika = pytest.importorskip("magika")
    files = [ROOT / x for x in ("pyproject.toml", "run", "qcompile/api.py", "docs/usage.md")]

    def client():
        return [(x.output.label, x.score) for x in magika.Magika().identify_paths(files)]

    ours, theirs, sessions = on_both(monkeypatch, "onnxruntime", client)
    assert [label for label, _ in ours] == ["toml", "shell", "python", "markdown"]
    assert ours == [(label, pytest.approx(score, abs=1e-4)) for label, score in theirs]
    assert sessions == 1


@pytest.mark.slow
def test_rapidocr_finds_its_alphabet_in_the_metadata(monkeypatch):
    rapidocr = pytest.importorskip("rapidocr")
    from PIL import Image, ImageDraw

    lines, page = ["Exact and fast", "Invoice 20417"], Image.new("RGB", (420, 160), "white")
    ImageDraw.Draw(page).multiline_text(
        (20, 20), "\n".join(lines), "black", font_size=40, spacing=25
    )
    shipped = Path(rapidocr.__file__).with_name("models")  # named, so that nothing is downloaded
    paths = {
        f"{part}.model_path": str(next(shipped.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    ours, theirs, sessions = on_both(
        monkeypatch,
        "rapidocr.inference_engine.onnxruntime.main",
        lambda: rapidocr.RapidOCR(params=paths)(np.array(page)),
    )
    assert list(ours.txts) == list(theirs.txts) == lines and sessions == 3
    np.testing.assert_array_equal(ours.boxes, theirs.boxes)
    np.testing.assert_allclose(ours.scores, theirs.scores, atol=1e-4)


@pytest.mark.slow
def test_fastembed(monkeypatch, tmp_path):
    fastembed = pytest.importorskip("fastembed")
    from huggingface_hub import hf_hub_download

    names = ["config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    for name in ("onnx/model.onnx", *(f"{x}.json" for x in names)):
        (tmp_path / Path(name).name).symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", name))

    def client():
        model = fastembed.TextEmbedding(
            "sentence-transformers/all-MiniLM-L6-v2",
            cache_dir=str(tmp_path),
            specific_model_path=str(tmp_path),
            threads=2,
        )
        return np.stack(list(model.embed(["A cat.", "Kernels are exact, and fast.", ""], 2)))

    ours, theirs, sessions = on_both(monkeypatch, "onnxruntime", client)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert ours.shape == (3, 384) and sessions == 1


OPTIMUM = "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6"
OPTIMUM += " huggingface_hub==0.36.2 tokenizers==0.22.2"


@pytest.mark.slow
def test_optimum_with_and_without_bindings_and_its_export_as_a_decoder(tmp_path):
    packages, program = tmp_path / "packages", Path(__file__).with_name("optimum_client.py")
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", packages]
    subprocess.run([sys.executable, *install, *OPTIMUM.split()], check=True)
    paths = {"PYTHONPATH": os.pathsep.join([str(packages), str(ROOT)])}
    subprocess.run([sys.executable, program, tmp_path], env=os.environ | paths, check=True)
    theirs, *ours = json.loads((tmp_path / "answers.json").read_text())
    for each in ours:
        assert each["session"].startswith("qcompile") and each["texts"] == theirs["texts"]
        assert each["features"] == pytest.approx(theirs["features"], abs=1e-4)
    decoder, ((text,), _) = qcompile.compile_decoder(tmp_path / "llama", 32), theirs["texts"]
    qcompile.testing.assert_kernels(decoder, {"attention in spans of blocks": 2})
    assert decoder.model.inputs[-1].shape[1] == 2  # heads still share their keys
    assert list(decoder.generate(text[:4], 6)) == text[4:]
