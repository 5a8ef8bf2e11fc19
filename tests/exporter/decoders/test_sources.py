"""Encoder-decoder models, against transformers in eager."""

import pickle

import numpy as np
import pytest
import torch
import transformers
from torchao import quantization as ao

import qcompile
from qcompile.runtime.decoder import Decoder
from tests.support.processes import run_without_compiler

BART = {"d_model": 32, "init_std": 0.2, "max_position_embeddings": 140}
for side in "encoder", "decoder":
    BART |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
T5 = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 4, "num_heads": 3}
FAMILIES = {
    "t5": T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
    "bart": BART | {"forced_eos_token_id": None},
    "marian": BART | {"decoder_vocab_size": 200, "forced_eos_token_id": None},
    "whisper": {key: x for key, x in BART.items() if key != "max_position_embeddings"}
    | {"num_mel_bins": 8, "max_source_positions": 70, "max_target_positions": 48},
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
TEXT = np.random.default_rng(0).integers(3, 200, 300).tolist()


def seq2seq(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=200, **TOKENS, **FAMILIES[family])
    kind = "AutoModelForSpeechSeq2Seq" if family == "whisper" else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_config(config)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    return model.eval().requires_grad_(False)


def source_for(model, length):
    if model.main_input_name == "input_ids":
        return {"input_ids": torch.tensor(TEXT[-length:])}
    return {"input_features": torch.randn(8, 140)}


def logits(model, source, tokens):
    given = {name: x[None] for name, x in source.items()}
    return model(**given, decoder_input_ids=torch.tensor([tokens])).logits[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_sources_of_any_length_share_steps(family):
    model = seq2seq(family)
    decoder, sources = (
        qcompile.compile_decoder(model, 48),
        [source_for(model, n) for n in (130, 64, 1)],
    )
    layers = len(getattr(model.get_decoder(), "layers", None) or model.get_decoder().block)
    qcompile.testing.assert_kernels(decoder, {"attention in spans of blocks": 2 * layers})
    a, b, c = map(decoder.sequence, sources)
    expected = logits(model, sources[0], TEXT[:30])
    np.testing.assert_allclose(a(TEXT[:30], all_logits=True), expected, rtol=0, atol=2e-3)
    (d := a.fork()).reset(4)
    found = decoder.step({c: TEXT[:1], a: TEXT[30:31], b: TEXT[:9], d: TEXT[4:6]})
    for actual, (at, end) in zip(found, [(2, 1), (0, 31), (1, 9), (0, 6)], strict=True):
        expected = logits(model, sources[at], TEXT[:end])[-1]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3)
        np.testing.assert_array_equal(actual, decoder.sequence(sources[at])(TEXT[:end]))


@pytest.fixture(scope="module")
def built():
    model = seq2seq("bart")
    model.generation_config.update(forced_bos_token_id=7, no_repeat_ngram_size=2)
    return model, qcompile.compile_decoder(model, 48).model


@pytest.fixture
def decoder(built):
    return Decoder(built[1])


def test_generate_has_transformers_tokens_alone_and_in_a_small_budget(built, decoder):
    sources = [source_for(built[0], n) for n in (9, 70, 9, 33, 140)]
    sources[2] = {"input_ids": sources[2]["input_ids"].flip(0)}
    expected = [
        built[0].generate(x["input_ids"][None], max_new_tokens=9)[0, 1:].tolist() for x in sources
    ]
    assert [list(decoder.generate([1], 9, source=x)) for x in sources] == expected
    assert expected[0][0] == 7 and expected[0] != expected[2]
    decoder.cache_budget = decoder.cache_bytes * 3
    assert decoder.generate_batch([[1]] * 5, 9, source=sources) == expected


def test_an_artifact_needs_numpy_alone(decoder, tmp_path):
    expected = list(
        decoder.generate([1], 5, source={"input_ids": [[5, 6, 0]], "attention_mask": [[1, 1, 0]]})
    )
    pickle.loads(pickle.dumps(decoder)).save(tmp_path / "m.qcm")
    program = "import qcompile\nm = qcompile.load(sys.argv[1])\n"
    program += "print(list(m.generate([1], 5, source={'input_ids': [5, 6]})))"
    assert run_without_compiler(program, tmp_path / "m.qcm").strip() == str(expected)


def test_a_bad_source_is_named_and_memory_returns(decoder):
    for source, cause in [
        (None, "needs source="),
        ([5, 6], "needs source="),
        ({"input_ids": [5], "labels": [1]}, "labels"),
        ({"input_ids": TEXT[:141]}, "141 tokens; the model takes 140"),
        ({"input_ids": "text"}, "tokenizer"),
    ]:
        with pytest.raises(qcompile.InputError, match=cause):
            decoder.generate([1], source=source)
    with pytest.raises(qcompile.InputError, match="needs source="):
        decoder([1])
    with pytest.raises(IndexError, match="token 200"):
        decoder.sequence({"input_ids": [200]})
    a = decoder.sequence({"input_ids": TEXT[:140]})
    decoder.cache_budget = used = decoder.cache_bytes
    with pytest.raises(qcompile.InputError, match="a source needs"):
        decoder.sequence({"input_ids": [5]})
    del a
    assert used > decoder.cache_bytes == 0


@pytest.mark.slow
def test_validation_sees_another_encoder(built, decoder):
    inputs, other = (TEXT[:5], {"input_ids": TEXT[:9]}), seq2seq("bart")
    assert qcompile.validate(decoder, built[0], inputs).ok
    other.model.encoder.layers[0].fc1.bias.add_(1)
    assert not qcompile.validate(decoder, other, inputs).ok


@pytest.mark.slow
@pytest.mark.parametrize(("cache_dtype", "tolerance"), [("float16", 0.01), ("int8", 0.1)])
def test_a_narrow_cache_holds_the_source_too(cache_dtype, tolerance):
    model = seq2seq("whisper")
    decoder, source = qcompile.compile_decoder(model, cache_dtype=cache_dtype), source_for(model, 0)
    assert {x.dtype for x in decoder.model.inputs if x.name == "source_keys_0"} == {cache_dtype}
    found = decoder.sequence({"input_features": source["input_features"][None].numpy()})(TEXT[:9])
    np.testing.assert_allclose(found, logits(model, source, TEXT[:9])[-1], rtol=0, atol=tolerance)
    with pytest.raises(qcompile.InputError, match=r"\(8, 139\); the model takes \(8, 140\)"):
        decoder.sequence({"input_features": np.zeros((8, 139))})
