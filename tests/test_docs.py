import re
from pathlib import Path

from docs import supported_ops
from qcompile.cli import main

ROOT = Path(__file__).parent.parent


def test_the_list_of_ops_is_current():
    assert supported_ops.PAGE.read_text() == supported_ops.text(), "run docs/supported_ops.py"


def test_links_and_example_files_exist():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        named = [ROOT / path for path in re.findall(r"\bexamples/[\w/]+(?:\.\w+)?", text)]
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
