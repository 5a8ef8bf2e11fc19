"""`qcompile.compile_decoder`, against transformers in eager."""

import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from torchao import quantization as ao

import qcompile
from qcompile import api
from qcompile.exporter.decoders import capture
from tests.support.graphs import schedule_of

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 200}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
WINDOWS = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILIES = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "phi": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {**WINDOWS, "attn_implementation": "eager"},
    "qwen3": {},
    "gpt_neox": {"num_key_value_heads": 4},
    "phi3": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "mpt": {},
    "bloom": {},
    "gpt_oss": {**WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite_swa": WINDOWS,
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 8},
    "jetmoe": {"num_local_experts": 3, "kv_channels": 16, "num_hidden_layers": 2},
    "doge": {},
    "diffllama": {},
    "roformer": {"is_decoder": True},
    "deepseek_v3": {
        "kv_lora_rank": 8,
        "q_lora_rank": 12,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
        "head_dim": 4,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 3,
    },
}


def language_model(family="llama", config=None, dtype=torch.float32, **settings):
    settings = (
        SIZES | HEADS | TOKENS | {"initializer_range": 0.2} | FAMILIES.get(family, {}) | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings), dtype=dtype
    )
    for sinks in (x.sinks for x in model.modules() if hasattr(x, "sinks")):
        torch.nn.init.normal_(sinks, 2, 2)
    if config is not False:
        ao.quantize_(model, config or ao.Int8WeightOnlyConfig())
    return model.eval().requires_grad_(False)


def follows_eager(model, tolerance=2e-3):
    decoder, tokens = qcompile.compile_decoder(model, 48), torch.randint(3, 200, (40,))
    for start, end in (0, 21), (21, 22), (22, 25), (25, 40), (5, 9), (0, 30), (0, 1), (1, 2):
        decoder.reset(start)
        actual, expected = decoder(tokens[start:end]), model(tokens[None, :end]).logits[0, -1]
        torch.testing.assert_close(actual, expected.float(), rtol=0, atol=tolerance)
    count = model.config.num_hidden_layers * (2 if model.config.model_type == "diffllama" else 1)
    qcompile.testing.assert_kernels(decoder, {"attention in spans of blocks": count})
    a, b, c = decoder.sequence(), decoder.sequence(), decoder.sequence()
    a(tokens[:30]), b(tokens[:2])
    together = decoder.step({b: tokens[2:9], c: tokens[:1], a: tokens[30:31]})
    for actual, end in zip(together, (9, 1, 31), strict=True):
        assert torch.equal(actual, decoder.sequence()(tokens[:end]))
    return decoder


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    model = language_model()
    return model, qcompile.compile_decoder(model, 300)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_of_any_length_follow_eager(family):
    follows_eager(language_model(family))


def long_rotary_model(family):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 21}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope |= {"short_mscale": 1.1, "long_mscale": 1.3} if family == "phimoe" else {}
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 21}
    sizes = {"num_hidden_layers": 2, "num_local_experts": 2}
    return language_model(family, rope_parameters=rope, **lengths, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "phimoe"])
def test_long_rotary_factors_apply_to_the_whole_text_past_the_switch(family, monkeypatch):
    monkeypatch.setattr(capture, "PIECE", 8)
    decoder = follows_eager(model := long_rotary_model(family))
    if family == "phi3":
        prompt = torch.randint(3, 200, (1, 18))
        expected = model.generate(prompt, max_new_tokens=8)[0, 18:].tolist()
        assert list(pickle.loads(pickle.dumps(decoder)).generate(prompt, 8)) == expected
        assert qcompile.validate(decoder, model, (torch.randint(200, (30,)),)).ok


@pytest.mark.slow
def test_dynamic_rotary_frequencies_start_afresh():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = language_model(rope_parameters=rope, max_position_embeddings=48, num_hidden_layers=1)
    tokens = torch.randint(200, (1, 90))
    expected = model(tokens[:, :9]).logits[0, -1]
    model(tokens)  # this grows them
    actual = qcompile.compile_decoder(model)(tokens[:, :9])
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
    with pytest.raises(qcompile.InputError, match="at most 48"):
        qcompile.compile_decoder(model, 49)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "granite_swa", "gpt_oss"])
def test_bfloat16(family):
    experts = {"num_local_experts": 2}  # all are chosen, so rounding cannot change the choice
    model = language_model(family, dtype=torch.bfloat16, initializer_range=0.05, **experts)
    follows_eager(model, 0.04)


@pytest.mark.slow
def test_equal_layers_are_traced_once_and_keep_their_own_weights_and_names():
    model = language_model(num_hidden_layers=4)
    model.model.layers[2].self_attn.scaling = 0.4
    origins = (node.origin for node in capture.capture(model, 48).graph.nodes)
    assert {x.name.partition("/")[2] for x in origins} == {"", "1", "3"}  # the copies
    places = {kernel.place for kernel in follows_eager(model).report.kernels}
    assert "lm.model.layers.3.mlp.up_proj" in places
    assert [x.self_attn.layer_idx for x in model.model.layers] == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_layer_that_computes_with_its_number_is_not_repeated():
    model = language_model()
    mlp = type(model.model.layers[0].mlp)

    class Numbered(mlp):
        def forward(self, x):
            return super().forward(x) * (0.5 if self.layer_idx == 1 else 1)

    for at, layer in enumerate(model.model.layers):
        layer.mlp.__class__, layer.mlp.layer_idx = Numbered, at
    follows_eager(model)


@pytest.mark.slow
def test_a_long_prompt_runs_in_pieces(llama):
    (model, decoder), tokens = llama, torch.randint(200, (290,))
    decoder.reset()
    torch.testing.assert_close(
        decoder(tokens), model(tokens[None]).logits[0, -1], rtol=0, atol=2e-3
    )


def test_an_artifact_generates_with_numpy_alone(llama, tmp_path):
    model, decoder = llama
    expected = model.generate(torch.tensor([[5, 9, 100]]), max_new_tokens=12)[0, 3:].tolist()
    decoder.save(tmp_path / "m.qcm")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'tvm', 'ml_dtypes', 'onnx']));"
        "import qcompile; print(list(qcompile.load(sys.argv[1]).generate([5, 9, 100], 12)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.qcm"], text=True)
    assert printed.strip() == str(expected)
    copy = pickle.loads(pickle.dumps(decoder))
    ended = list(copy.generate(np.array([5, 9, 100]), 12, eos_token_id=[expected[4]]))
    assert ended == expected[: expected.index(expected[4]) + 1]
    first, second, third = (list(copy.generate([5], 9, temperature=2.0, seed=n)) for n in (1, 1, 2))
    assert first == second != third


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: x(np.zeros(295, int)), qcompile.InputError, "max_length"),
        (lambda x: x([]), qcompile.InputError, "one or more"),
        (lambda x: x([[1], [2]]), qcompile.InputError, "one sequence"),
        (lambda x: x([[1], [2, 3]]), qcompile.InputError, "one sequence"),
        (lambda x: x("Hello"), qcompile.InputError, "tokenizer"),
        (lambda x: x.generate([1], num_beams=4), qcompile.InputError, "num_beams=4"),
        (lambda x: x.generate([1], temprature=1), qcompile.InputError, "no argument 'temprature'"),
        (lambda x: x.generate([1], temperature="hot"), qcompile.InputError, "temperature"),
        (lambda x: x.generate([1], seed=-1), qcompile.InputError, "seed"),
        (lambda x: x.generate([1], eos_token_id="</s>"), qcompile.InputError, "eos_token_id"),
        (lambda x: x.generate([1, 2], attention_mask=[1]), qcompile.InputError, "attention_mask"),
        (lambda x: x.generate(), qcompile.InputError, "one prompt"),
        (lambda x: x([1.5]), qcompile.InputError, "integers"),
        (lambda x: x([3, 200]), IndexError, "token 200"),
        (lambda x: x.reset(7), qcompile.InputError, "has 6 tokens"),
        (lambda x: x.generate([1], top_p=0), qcompile.InputError, "top_p"),
        (lambda x: x.generate([1] * 301), qcompile.InputError, "max_length"),
    ],
)
def test_a_bad_call_changes_nothing(llama, call, error, cause):
    decoder = llama[1]
    decoder.reset()
    decoder(range(6))
    expected = decoder([7])
    decoder.reset(6)
    with pytest.raises(error, match=cause):
        call(decoder)
    assert np.array_equal(decoder([7]), expected)


@pytest.mark.slow
def test_what_is_no_decoder_is_refused():
    with pytest.raises(qcompile.InputError, match="that can generate"):
        qcompile.compile_decoder(torch.nn.Linear(2, 2))
    with pytest.raises(qcompile.InputError, match="from 1 to 1,024"):
        qcompile.compile_decoder(language_model("gpt2"), 2048)
    with pytest.raises(qcompile.UnsupportedError, match=r"compile_decoder.*use_cache"):
        qcompile.compile(language_model(), (torch.ones(1, 5, dtype=torch.int64),))


@pytest.mark.slow
def test_validate_accepts_integer_layers_and_sees_other_weights():
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    model, tokens = language_model(config=config, num_hidden_layers=2), torch.randint(200, (12,))
    decoder = qcompile.compile_decoder(model, 16)
    assert "grouped integers, 4-bit" in schedule_of(decoder)
    result = qcompile.validate(decoder, model, (tokens,))
    assert result.ok and decoder.length == 0, result
    model.model.layers[1].post_attention_layernorm.weight.mul_(-1)
    assert not qcompile.validate(decoder, model, (tokens,)).ok


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 3), (True, 2)])
def test_generate_under_the_backend_shares_its_weights(dynamic, graphs, monkeypatch):
    torch.manual_seed(graphs)  # equal weights would be shared with the other case's, if they live
    config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))
    model, built = language_model(config=config, num_hidden_layers=1, vocab_size=2000), []
    options = {"max_new_tokens": 6, "cache_implementation": "static", "max_cache_len": 32}
    prompts = [torch.randint(3, 200, (1, count)) for count in (9, 14)]
    expected = [model.generate(prompt, **options) for prompt in prompts]
    model_of = api.model_of
    monkeypatch.setattr(api, "model_of", lambda *x: built.append(model_of(*x)) or built[-1])
    few_guards = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    model.forward = torch.compile(
        model.forward, backend="qcompile", dynamic=dynamic, options={"strict": True, **few_guards}
    )
    for prompt, tokens in zip(prompts, expected, strict=True):
        assert torch.equal(model.generate(prompt, **options), tokens)
    first, *others = (x.entry.program for x in built)
    assert first.shared and len(built) == graphs
    for other in others:
        assert all(map(operator.is_, first.shared, other.shared))
        assert other.weights.base.nbytes < first.weights.base.nbytes / 2
    assert built[1]._shortcuts
