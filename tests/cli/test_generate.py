"""Checkpoints on the command line, their text, and their starts from the disk cache."""

import io
import json
import os
import subprocess
import sys

import pytest

import qcompile
from qcompile import api
from qcompile.cli import main
from tests.exporter.checkpoints import writing
from tests.exporter.checkpoints.writing import SPECIAL, WORDS

START, END = WORDS.index("<|im_start|>"), WORDS.index("<|im_end|>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return writing.llama_file(tmp_path_factory.mktemp("chat") / "m.gguf")[0].parent


@pytest.fixture(autouse=True)
def _with_one_cache(folder, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(folder / "cache"))
    monkeypatch.chdir(folder)


@pytest.fixture
def cli(capsys):
    def run(*words, status=0):
        assert main(list(words)) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in words else out

    return run


@pytest.mark.slow
def test_a_model_with_an_encoder_takes_the_prompt_as_its_source(cli, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(
        "translate English to German: The house is small.\n"
    )
    answer = cli(
        "generate", "google-t5/t5-small", "--prompt", "translate English to German: Thank you."
    )
    assert "dank" in answer.lower()
    assert "Haus" in cli("generate", "google-t5/t5-small", "--prompts", str(prompts))


@pytest.mark.slow
def test_an_artifact_answers_as_its_file_does(cli):
    assert cli("compile", "m.gguf", "--json")["output"] == "m.qcm"
    decoder, asking = qcompile.load("m.qcm"), ("--prompt", "ab é", "--max-new-tokens", "9")
    prompt = decoder.tokenizer.chat([{"role": "user", "content": "ab é"}])
    assert prompt[0] == prompt[-1] == START and prompt[-2] == END and WORDS.index("ab") in prompt
    assert decoder.tokenizer.decode(prompt) == "user:ab é"
    assert "".join(decoder.tokenizer.stream(prompt)) == "user:ab é"
    assert set(dict(decoder.decoding.defaults)["eos_token_id"]) == {END, WORDS.index(SPECIAL[0])}
    expected = list(decoder.generate(prompt, 9))
    for source in "m.gguf", "m.qcm":
        answer = cli("generate", source, *asking, "--json")
        assert (
            answer["tokens"] == expected
            and cli("generate", source, *asking) == answer["text"] + "\n"
        )
    raw = list(decoder.generate(decoder.tokenizer.encode("ab é"), 9))
    assert cli("generate", "m.qcm", *asking, "--raw", "--json")["tokens"] == raw != expected
    sampled = [
        cli("generate", "m.qcm", *asking, "--top-k", "50", "--seed", x, "--json") for x in "112"
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_a_chat_remembers_its_turns(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n\nb\n"))
    first, second = cli("generate", "m.gguf", "--max-new-tokens", "3", "--json")["answers"]
    turns = [("user", "a"), ("assistant", first["text"]), ("user", "b")]
    decoder = qcompile.compile_decoder("m.gguf")
    prompt = decoder.tokenizer.chat([{"role": role, "content": x} for role, x in turns])
    assert second["tokens"] == list(decoder.generate(prompt, 3))


def test_a_file_of_prompts(cli, tmp_path):
    prompts, short = ["a b", "é", *"cdefghij"], ("--max-new-tokens", "4")
    expected = [cli("generate", "m.gguf", "--prompt", x, *short, "--json")["text"] for x in prompts]
    records = [{"id": at, "prompt": x} for at, x in enumerate(prompts)]
    for name, text in {
        "plain.txt": "\n".join(prompts),
        "windows.txt": "\ufeff" + " \r\n\r\n".join(prompts) + "\r\n",
        "records.jsonl": "\n".join(map(json.dumps, records)),
    }.items():
        (file := tmp_path / name).write_bytes(text.encode())
        lines = cli("generate", "m.gguf", "--prompts", str(file), *short).splitlines()
        answers = list(map(json.loads, lines))
        assert [(x["prompt"], x["answer"]) for x in answers] == list(
            zip(prompts, expected, strict=True)
        )
    assert [x["id"] for x in answers] == list(range(10))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "a".encode("utf-16"), "UTF-8"),
        ("a.txt", b" \n", "no prompts"),
        ("a.txt", b"a\n\n" + b"x" * 99, "line 3 has"),
        ("a.jsonl", b'{"prompt": "a"}\n{', "line 2 of"),
        ("a.jsonl", b'{"text": "a"}', '"prompt"'),
        ("a.json", b'["a"]', ".jsonl"),
    ],
)
def test_a_bad_file_of_prompts(cli, tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    assert cause in cli("generate", "m.gguf", "--prompts", str(tmp_path / name), status=2)


@pytest.mark.slow
def test_the_other_commands_take_a_checkpoint(cli):
    assert "grouped integers" in cli("explain", "m.gguf")
    assert "tokenizer" not in cli("explain", "m.gguf", "--json")["signature"]["decoding"]
    assert cli("bench", "m.gguf", "--seconds", "0", "--json")["kernels"]
    assert cli("validate", "m.gguf", "--json")["ok"]


def test_wrong_uses(cli):
    assert "from 1 to 64" in cli("generate", "m.gguf", "--prompt", "x" * 99, status=2)
    assert "UTF-8" in cli("generate", "m.gguf", "--prompt", "\udcff", status=2)
    assert "would replace" in cli("compile", "m.gguf", "-o", "m.gguf", status=2)
    assert "no file" in cli("generate", "absent.gguf", status=2)
    assert "only for compiling" in cli("generate", "m.qcm", "--max-length", "9", status=2)


def test_a_later_start_imports_no_compiler(cli):
    expected = cli("generate", "m.gguf", "--prompt", "a", "--max-new-tokens", "4")
    code = (
        "import sys; from qcompile.cli import main; main(sys.argv[1:]);"
        "assert not {'torch', 'transformers', 'tvm', 'gguf'} & set(sys.modules)"
    )
    words = ["generate", "m.gguf", "--prompt", "a", "--max-new-tokens", "4"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, check=True)
    assert done.stdout.decode() == expected


@pytest.mark.slow
def test_the_cache_follows_the_bytes_and_the_options(folder, tmp_path, monkeypatch):
    qcompile.compile_decoder("m.gguf")

    def refuse(*_):
        raise LookupError

    monkeypatch.setattr(api, "build", refuse)
    monkeypatch.setattr(qcompile.cache, "_COARSEST_CLOCK_NS", -(10**9))
    data, path = (folder / "m.gguf").read_bytes(), tmp_path / "copy.gguf"
    path.write_bytes(data)
    qcompile.compile_decoder(path)
    for option in {"max_length": 9}, {"activations": "float"}, {"cache_dtype": "float32"}:
        with pytest.raises(LookupError):
            qcompile.compile_decoder(path, **option)
    before = path.stat()
    path.write_bytes(data[:-300] + bytes([data[-300] ^ 1]) + data[-299:])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(LookupError):
        qcompile.compile_decoder(path)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% for x in range(9999) %}{{ 'x' * 9999 }}{% endfor %}", "more than"),
    ],
)
def test_a_chat_template_runs_in_a_sandbox(template, words):
    tokenizer = qcompile.compile_decoder("m.gguf").tokenizer
    tokenizer._described["template"] = template
    with pytest.raises(qcompile.InputError, match=words):
        tokenizer.chat([{"role": "user", "content": "a"}])


@pytest.mark.slow
def test_a_model_on_the_hub_answers(cli):
    question = "What is the capital of France?"
    assert "Paris" in cli("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--prompt", question)
