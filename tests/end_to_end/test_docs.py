import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from docs import supported_ops
from qcompile.cli import main
from tests.support.onnx_graphs import as_written, lookup_model, model_of

ROOT = Path(__file__).parents[2]


def test_the_list_of_ops_is_current():
    assert supported_ops.PAGE.read_text() == supported_ops.text(), "run docs/supported_ops.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_links_and_example_files_exist():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for path, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)", text):
            assert anchor in anchors(page.parent / path if path else page), (page.name, path)
        named = [ROOT / x for x in re.findall(r"\b(?:examples|tests)/[\w/]+(?:\.\w+)?", text)]
        linked = [page.parent / path for path in re.findall(r"\]\(([\w./-]+)", text)]
        assert [path for path in (*named, *linked) if not path.exists()] == []


def test_the_traced_chain_is_real_output(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    (source,), (command,), quoted = (
        re.findall(f"```{x}\n(.*?)```", page, re.S) for x in ("python", "sh", "text")
    )
    monkeypatch.chdir(tmp_path)
    exec(source, {"__name__": "rows"})
    assert main(command.split()[1:]) == 0
    dumped = "".join(path.read_text() for path in Path("dump").iterdir())
    assert len(quoted) > 5 and [x for x in "".join(quoted).splitlines() if x not in dumped] == []


def follow(guide, names):
    """Runs the page's Python and its commands, in order."""
    text = (ROOT / "docs" / guide).read_text()
    for language, block in re.findall("```(python|sh)\n(.*?)```", text, re.S):
        if language == "python":
            exec(block, names)
        else:
            assert not any(main(line.split()[1:]) for line in block.splitlines())
    return names


@pytest.mark.slow
def test_the_guide_from_pytorch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("from-pytorch.md", {})
    assert "100.0% of the multiplies run in integers" in capsys.readouterr().out


def test_the_guide_from_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(source := lookup_model(), "model.onnx")
    names = follow("from-onnx-runtime.md", {"feeds": {"rows": (rows := np.int64([4, 2]))}})
    assert np.array_equal(names["outputs"][0], as_written(source, rows))


@pytest.mark.slow
def test_the_guide_to_quantizations(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    text = "(float[8,64] x) => (float[8,32] y) { y = MatMul(x, w) }"
    onnx.save(model_of(text, w=weights), "float.onnx")
    follow("choosing-quantization.md", {})
    assert "100.0% of the multiplies run in integers" in capsys.readouterr().out
