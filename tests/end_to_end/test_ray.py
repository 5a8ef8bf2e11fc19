"""The Ray Data examples, on a local Ray."""

import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import qcompile
from examples import embed_with_ray as example
from tests.end_to_end.test_examples import output_of
from tests.exporter.checkpoints import writing
from tests.support.onnx_graphs import model_of

pytestmark = pytest.mark.slow

# Every Python process of the run starts with this. It refuses and notes all hosts but loopback.
GUARD = """
import os, sys
def check(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "refused"), "a") as file:
            print(host, file=file)
        raise OSError(f"{host} is not loopback")
sys.addaudithook(check)
open(os.path.join(os.path.dirname(__file__), f"guarded-{os.getpid()}"), "w").close()
"""


def on_loopback(folder, name, *arguments):
    """The example's output."""
    (guard := folder / "guard").mkdir()
    (guard / "sitecustomize.py").write_text(GUARD)
    paths = os.pathsep.join([str(guard), str(Path(qcompile.__file__).parent.parent)])
    # At Ray's own low priority, its workers would starve beside other tests.
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths, "RAY_worker_niceness": "0"}
    output = output_of(name, *arguments, **settings)
    assert len(list(guard.glob("guarded-*"))) > 3 and not (guard / "refused").exists()
    return output


def test_two_workers_answer_every_line_as_it_is_answered_alone(tmp_path):
    pytest.importorskip("ray")
    from pyarrow import parquet

    model, lines = writing.llama_file(tmp_path / "m.gguf")[0], [f"é {at}" for at in range(70)]
    (tmp_path / "prompts.txt").write_text("\n".join(lines), "utf-8")
    options = "--model", model, "--tokens", "5", "--workers", "2"
    on_loopback(
        tmp_path, "generate_with_ray.py", tmp_path / "prompts.txt", tmp_path / "out", *options
    )
    rows, decoder = (
        parquet.read_table(tmp_path / "out").to_pylist(),
        qcompile.compile_decoder(model),
    )
    assert sorted((x["line"], x["text"]) for x in rows) == list(enumerate(lines, 1))
    for row in rows:
        prompt = decoder.tokenizer.chat([{"role": "user", "content": row["text"]}])
        assert row["answer"] == decoder.tokenizer.decode(decoder.generate(prompt, 5))


def test_two_workers_embed_every_line_and_keep_to_loopback(tmp_path):
    pytest.importorskip("ray")
    from pyarrow import parquet

    # MiniLM's inputs and vocabulary, but quick to compile.
    source = model_of(
        """(int64[1, n] input_ids, int64[1, n] attention_mask, int64[1, n] token_type_ids)
            => (float[1, n, 16] states) {
            rows = Gather(table, input_ids)  states = DequantizeLinear(rows, scale) }""",
        table=np.random.default_rng(0).integers(-128, 128, (30522, 16), np.int8),
        scale=np.float32(0.1),
    )
    qcompile.compile(source).save(artifact := tmp_path / "model.qcm")
    (texts := tmp_path / "texts").mkdir()
    lines = {
        "a.txt": [f"Line {at}." for at in range(100)],
        "b.txt": ["Café", "word " * 400],
    }
    for name, each in lines.items():
        (texts / name).write_text("\n\n".join(each), "utf-8")
    (texts / "other.md").write_text("Not a .txt file")
    hf_hub_download(example.MODEL, "tokenizer.json")

    arguments = texts, tmp_path / "out", "--artifact", artifact, "--workers", "2"
    assert "Workers: 2" in on_loopback(tmp_path, "embed_with_ray.py", *arguments)
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    found = sorted((Path(x["path"]).name, x["text"]) for x in rows)
    assert found == sorted((name, text) for name, each in lines.items() for text in each)
    here = example.Embedder(*example.embedder_parts(artifact))
    for row in rows:
        np.testing.assert_array_equal(np.float32(row["embedding"]), here(row)["embedding"])
