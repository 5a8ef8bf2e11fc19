"""`compile_decoder` on ONNX files, against ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import qcompile
from qcompile.cli import main
from tests.exporter.checkpoints import writing
from tests.support.onnx_graphs import lookup_model
from tests.support.onnx_language_models import feeds_for, language_model

TEXT = np.random.default_rng(0).integers(0, 288, 150).tolist()


def saved(folder, model, **options):
    onnx.save(model, folder / "model.onnx", **options)
    settings = {"model": {"context_length": 600, "eos_token_id": [7, 9]}, "search": {"top_k": 5}}
    (folder / "genai_config.json").write_text(json.dumps(settings))
    return folder / "model.onnx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [("float", "", 1e-4), ("float16", ", local_window_size=20, smooth_softmax=1", 0.03)],
)
def test_a_folder_gives_a_decoder_whose_sequences_share_steps(tmp_path, dtype, options, tolerance):
    path = saved(tmp_path, language_model(dtype, options))
    decoder, peer = qcompile.compile_decoder(tmp_path), onnxruntime.InferenceSession(path)
    qcompile.testing.assert_kernels(decoder, {"attention in spans of blocks": 2})
    assert decoder.decoding.max_length == 600
    assert dict(decoder.decoding.defaults) == {"eos_token_id": (7, 9), "top_k": 5}
    expected = peer.run(["logits"], feeds_for(TEXT, dtype={"float": "f"}.get(dtype, dtype)))[0][0]
    a, b = decoder.sequence(), decoder.sequence()
    np.testing.assert_allclose(a(TEXT[:99], all_logits=True), expected[:99], rtol=0, atol=tolerance)
    found = decoder.step({b: TEXT[:3], a: TEXT[99:100], a.fork(): TEXT[99:]})
    np.testing.assert_allclose(found, expected[[2, 99, -1]], rtol=0, atol=tolerance)


@pytest.mark.slow
def test_the_commands_take_such_a_file(tmp_path, capsys):
    gguf, _ = writing.llama_file(tmp_path / "m.gguf")
    tokenizer = writing.transformers.PreTrainedTokenizerFast.from_pretrained(
        tmp_path, gguf_file=gguf.name
    )
    tokenizer.save_pretrained(home := tmp_path / "hub")
    (home / "onnx").mkdir()
    path = str(saved(home / "onnx", language_model()))
    assert (
        main(
            [
                "generate",
                path,
                "--prompt",
                "ab",
                "--max-new-tokens",
                "3",
                "--max-length",
                "99",
                "--json",
            ]
        )
        == 0
    )
    tokens, decoder = (
        json.loads(capsys.readouterr().out)["tokens"],
        qcompile.compile_decoder(path, 99),
    )
    assert tokens == list(
        decoder.generate(decoder.tokenizer.chat([{"role": "user", "content": "ab"}]), 3)
    )
    for command in ["validate", path], ["bench", path, "--seconds", "0.01"]:
        assert main(command) == 0, capsys.readouterr()


@pytest.mark.slow
@pytest.mark.parametrize("location", ["model.onnx.data", "weights"])
def test_changed_external_data_is_never_served_from_the_cache(tmp_path, monkeypatch, location):
    monkeypatch.setenv("QCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    saved(tmp_path, language_model(), save_as_external_data=True, location=location)
    assert qcompile.compile_decoder(tmp_path)([5]).any()
    (tmp_path / location).write_bytes(bytes((tmp_path / location).stat().st_size))
    assert not qcompile.compile_decoder(tmp_path)([5]).any()


def test_what_is_no_such_model_is_named(tmp_path):
    onnx.save(lookup_model(), path := tmp_path / "other.onnx")
    with pytest.raises(qcompile.UnsupportedError, match="no language model with a cache"):
        qcompile.compile_decoder(path)
    with pytest.raises(qcompile.InputError, match="is an ONNX file"):
        qcompile.from_pretrained(path)
    model = language_model()
    next(x for x in model.graph.node if x.op_type == "Sub").op_type = "Mul"  # one token too many
    path = saved(tmp_path, model)
    with pytest.raises(qcompile.InputError, match="several ONNX files"):
        qcompile.compile_decoder(tmp_path)
    with pytest.raises(qcompile.InputError, match="from 1 to 600"):
        qcompile.compile_decoder(path, 601)
    with pytest.raises(qcompile.UnsupportedError, match="with the new tokens after it"):
        qcompile.compile_decoder(path)
