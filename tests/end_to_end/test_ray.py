"""The Ray Data example, on a local Ray."""

import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import qcompile
from examples import embed_with_ray as example
from tests.end_to_end.test_examples import output_of
from tests.support.onnx_graphs import model_of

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
    (guard := tmp_path / "guard").mkdir()
    (guard / "sitecustomize.py").write_text(GUARD)
    hf_hub_download(example.MODEL, "tokenizer.json")

    arguments = texts, tmp_path / "out", "--artifact", artifact, "--workers", "2"
    paths = os.pathsep.join([str(guard), str(Path(qcompile.__file__).parent.parent)])
    # At Ray's own low priority, its workers would starve beside other tests.
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": paths, "RAY_worker_niceness": "0"}
    output = output_of("embed_with_ray.py", *arguments, **settings)

    assert "Workers: 2" in output
    assert len(list(guard.glob("guarded-*"))) > 3 and not (guard / "refused").exists()
    rows = parquet.read_table(tmp_path / "out").to_pylist()
    found = sorted((Path(x["path"]).name, x["text"]) for x in rows)
    assert found == sorted((name, text) for name, each in lines.items() for text in each)
    here = example.Embedder(*example.embedder_parts(artifact))
    for row in rows:
        np.testing.assert_array_equal(np.float32(row["embedding"]), here(row)["embedding"])
