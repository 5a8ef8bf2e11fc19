"""docs/reference.md lists the public interface, and nothing that is not there."""

import inspect
import re
from pathlib import Path

import pytest

import qcompile
from qcompile import onnx_backend, testing
from qcompile.cli import main
from qcompile.cli.options import INCLUDE_DIR
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.generation.sequence import Sequence
from qcompile.runtime.generation.text import Tokenizer
from qcompile.runtime.model import CompiledModel
from qcompile.validation.verdict import Validation

PACKAGE = Path(qcompile.__file__).parent
PAGE = (PACKAGE.parent / "docs" / "reference.md").read_text()
SECTIONS = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M))


def listed(title):
    """The code in the first column of a section's table."""
    cells = re.findall(r"^\| (`.*?) \|", SECTIONS[title], re.M)
    return [code for cell in cells for code in re.findall("`(.*?)`", cell)]


def as_documented(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(bare))


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("title", "owner", "required"),
    [
        ("`qcompile`", qcompile, [*qcompile.__all__, "__version__"]),
        ("`qcompile.testing`", testing, testing.__all__),
        ("`qcompile.onnx_backend`", onnx_backend, ["prepare"]),
        ("A compiled model", CompiledModel, ["report"]),
        ("A decoder", Decoder, public(Decoder)),
        ("A sequence", Sequence, public(Sequence)),
        ("A tokenizer", Tokenizer, public(Tokenizer)),
        ("A session", qcompile.InferenceSession, public(qcompile.InferenceSession)),
        ("A validation", Validation, ["ok"]),
    ],
)
def test_names_and_signatures(title, owner, required):
    entries = dict(re.fullmatch(r"(\w+)(.*)", code).groups() for code in listed(title))
    assert set(required) <= set(entries)
    own = owner.__init__.__code__.co_names if inspect.isclass(owner) else ()
    for name, signature in entries.items():
        assert hasattr(owner, name) or name in (*own, *getattr(owner, "__annotations__", ()))
        if signature:
            assert as_documented(getattr(owner, name)) == signature, name


def printed(capsys, *words):
    with pytest.raises(SystemExit):
        main(list(words))
    return capsys.readouterr().out


def test_commands_and_their_options(capsys):
    common, *rows = re.findall(r"^(?:\[Each|\| `qcompile ).*", SECTIONS["Commands"], re.M)
    commands = re.findall(r"^    (\w+)  ", printed(capsys, "--help"), re.M)
    assert [f"qcompile {x}" for x in commands] == listed("Commands")
    for command, row in zip(commands, rows, strict=True):
        options = re.findall(
            r"^  (?:-\w[^,\n]*, )?(--[\w-]+)", printed(capsys, command, "-h"), re.M
        )
        assert set(options) == set(re.findall(r"`(--[\w-]+)`", common + row))
    assert printed(capsys, "--version") == f"qcompile {qcompile.__version__}\n"


def test_c_functions_and_environment_variables():
    functions = re.findall(
        r"inline [\w *]+?(qcm_\w*[a-z])\(", (INCLUDE_DIR / "qcompile.h").read_text()
    )
    assert set(functions) == set(re.findall(r"qcm_\w+", SECTIONS["C"]))
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert set(re.findall(r'environ\.get\("(\w+)"', source)) == set(listed("Environment variables"))


def test_the_changelog_starts_with_this_version():
    versions = re.findall(r"^## (.*)", (PACKAGE.parent / "CHANGELOG.md").read_text(), re.M)
    assert versions[0] == qcompile.__version__
