import re
from pathlib import Path

from docs import supported_ops

ROOT = Path(__file__).parent.parent


def test_the_list_of_ops_is_current():
    assert supported_ops.PAGE.read_text() == supported_ops.text(), "run docs/supported_ops.py"


def test_links_and_example_files_exist():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        named = [ROOT / path for path in re.findall(r"\bexamples/[\w/]+(?:\.\w+)?", text)]
        linked = [page.parent / path for path in re.findall(r"\]\(([\w./-]+)", text)]
        assert [path for path in (*named, *linked) if not path.exists()] == []
