"""Whole GGUF files: each architecture, and files that are split or damaged."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qcompile
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from tests.exporter.checkpoints import writing
from tests.exporter.checkpoints.writing import TOKENS, Kind, decibels, logits_of, tiny

EXPERTS = {"expert_count": 4, "expert_used_count": 2}
WINDOW = {"attention.sliding_window": 5}
ORIGINAL = {"original_max_position_embeddings": 16}
LONG, SHORT = (np.linspace(1, top, 6, dtype=np.float32) for top in (9, 1.5))


def rotary(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


def scaling(kind, **keys):
    return {f"rope.scaling.{key}": x for key, x in (keys | {"type": kind}).items()}


def divisors(model):
    plain = 100.0 ** -(np.arange(0, 16, 2) / 16)
    return {
        "rope_freqs.weight": (np.float32(plain / model.model.rotary_emb.inv_freq.numpy()), None)
    }


# Each has its architecture, its model's type and settings, and any further keys and tensors.
CASES = {
    "llama": ("llama", "llama", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}, {}),
    "llama 3": (
        "llama",
        "llama",
        rotary("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
        {},
        divisors,
    ),
    "linear": ("llama", "llama", rotary("linear", factor=4.0), scaling("linear", factor=4.0)),
    "mistral": ("llama", "mistral", {"sliding_window": None, "tie_word_embeddings": True}, {}),
    "mixtral": ("llama", "mixtral", {"num_local_experts": 4}, EXPERTS),
    "qwen2": (
        "qwen2",
        "qwen2",
        rotary("yarn", factor=4.0, **ORIGINAL),
        scaling("yarn", factor=4.0, original_context_length=16),
    ),
    "qwen2 experts": (
        "qwen2moe",
        "qwen2_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"shared_expert_intermediate_size": 64},
        EXPERTS | {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 64},
    ),
    "qwen3": ("qwen3", "qwen3", {"head_dim": 32}, {}),
    "qwen3 experts": (
        "qwen3moe",
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"norm_topk_prob": True, "head_dim": 32},
        EXPERTS | {"expert_feed_forward_length": 32},
    ),
    "gemma2": (
        "gemma2",
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    ),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5, "num_hidden_layers": 6}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        WINDOW | scaling("linear", factor=8.0),
    ),
    "phi3": (
        "phi3",
        "phi3",
        ORIGINAL
        | rotary(
            "longrope",
            long_factor=LONG.tolist(),
            short_factor=SHORT.tolist(),
            attention_factor=1.25,
            partial_rotary_factor=0.75,
            **ORIGINAL,
        ),
        {"rope.dimension_count": 12, "rope.scaling.attn_factor": 1.25}
        | {"rope.scaling.original_context_length": 16},
        lambda _: {
            "rope_factors_long.weight": (LONG, None),
            "rope_factors_short.weight": (SHORT, None),
        },
    ),
    "phi experts": (
        "phimoe",
        "phimoe",
        {"num_local_experts": 4, "attention_bias": True, "lm_head_bias": True},
        EXPERTS,
    ),
}


def file_of(name, folder, quantizes=True):
    architecture, kind, settings, keys, *more = CASES[name]
    model = tiny(kind, **settings)
    tensors = writing.tensors_of(model, architecture, quantizes) | (more[0](model) if more else {})
    keys = writing.keys_of(model.config) | keys
    return writing.write(folder / "m.gguf", architecture, keys, tensors), model


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_architecture_gives_its_source_models_logits(name, tmp_path):
    path, source = file_of(name, tmp_path)
    model = qcompile.from_pretrained(path, activations="float")
    assert decibels(logits_of(model), logits_of(source)) > 100
    matrices = [x for key, x in model.named_parameters() if x.numel() > 512]
    assert matrices and all(isinstance(x, PackedWeight) for x in matrices)


# llama.cpp runs Phi's experts with other norms and another router than the model has.
@pytest.mark.parametrize("name", [x for x in CASES if x != "phi experts"])
def test_an_architecture_agrees_with_llama_cpp(name, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="the extra `llama` is not installed")
    path, _ = file_of(name, tmp_path, quantizes=False)
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False)
    peer.eval(TOKENS.tolist())
    ours = logits_of(qcompile.from_pretrained(path))
    assert decibels(peer.scores[: len(TOKENS)], ours) > 45  # its cache is float16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama 3", "qwen2 experts", "gemma3", "phi3"])
def test_a_decoder_keeps_every_matrix_narrow(name, tmp_path):
    path, _ = file_of(name, tmp_path)
    decoder, model = qcompile.compile_decoder(path, 32), qcompile.from_pretrained(path)
    products = [x.schedule for x in decoder.report.kernels if "mat_mul" in x.name]
    routers = 4 * ("experts" in name)
    assert sum("grouped integers, 8-bit" in x for x in products) >= len(products) - routers >= 9
    assert decoder.model.inputs[-1].dtype == "float16"
    assert decibels(decoder(TOKENS, all_logits=True), logits_of(model)) > 28
    assert qcompile.validate(decoder, model, (TOKENS,)).ok


@pytest.mark.slow
def test_the_model_compiles_like_any_other(tmp_path):
    path, source = writing.llama_file(tmp_path / "m.gguf")
    model, expected = qcompile.from_pretrained(path, "float"), logits_of(source)
    model.config.use_cache = False
    compiled = qcompile.compile(model, (TOKENS[None],))
    assert decibels(logits_of(compiled), expected) > 100
    assert sum("8-bit weights" in x.schedule for x in compiled.report.kernels) == 15


@pytest.mark.slow
def test_the_backend_packs_its_weights(tmp_path, built_reports):
    model = qcompile.from_pretrained(writing.llama_file(tmp_path / "m.gguf")[0])
    model.config.use_cache = False
    fast = torch.compile(model, backend="qcompile", options={"strict": True}, fullgraph=True)
    assert decibels(logits_of(fast), logits_of(model)) > 35
    (report,) = built_reports
    assert sum("grouped integers, 8-bit" in x.schedule for x in report.kernels) == 15


@pytest.mark.slow
def test_mixed_types_and_fused_layers(tmp_path):
    source = tiny(hidden_size=256, intermediate_size=256, num_hidden_layers=1, head_dim=32)
    tensors = writing.tensors_of(source, "llama")
    parts = [tensors.pop(f"blk.0.attn_{x}.weight")[0] for x in "qkv"]
    tensors["blk.0.attn_qkv.weight"] = np.concatenate(parts), Kind.Q8_0
    layer = source.model.layers[0].mlp
    for name, kind, weight in [("up", "Q2_K", layer.up_proj), ("down", "IQ4_XS", layer.down_proj)]:
        blocks = writing.random_blocks(kind, (256, 256))
        tensors[f"blk.0.ffn_{name}.weight"] = blocks, Kind[kind]
        weight.weight.copy_(torch.from_numpy(writing.gguf.dequantize(blocks, Kind[kind])))
    for name, dtype, weight in [
        ("token_embd", torch.float16, source.model.embed_tokens.weight),
        ("output", torch.bfloat16, source.lm_head.weight),
    ]:
        weight.copy_(narrow := weight.to(dtype))
        kind = Kind.F16 if dtype == torch.float16 else Kind.BF16
        tensors[f"{name}.weight"] = narrow.view(torch.uint8).numpy(), kind
    path = writing.write(tmp_path / "m.gguf", "llama", writing.keys_of(source.config), tensors)
    decoder = qcompile.compile_decoder(path, 32, activations="float", cache_dtype="float32")
    assert decibels(decoder(TOKENS, all_logits=True), logits_of(source)) > 95
    assert decoder.model.entry.program.weight_bytes < 1.05 * path.stat().st_size


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file(small_first_shard, tmp_path):
    options = {"split_max_tensors": 8, "small_first_shard": small_first_shard}
    _, source = writing.llama_file(tmp_path / "m.gguf", **options)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3 + small_first_shard
    for name in parts[0], parts[-1], tmp_path:
        assert decibels(logits_of(qcompile.from_pretrained(name, "float")), logits_of(source)) > 100
    parts[1].rename(tmp_path / "alone.gguf")
    with pytest.raises(qcompile.InputError, match=f"no file.*{parts[1].name}"):
        qcompile.from_pretrained(parts[0])
    with pytest.raises(qcompile.InputError, match=r"alone\.gguf.*part 2 of"):
        qcompile.from_pretrained(tmp_path / "alone.gguf")
    with pytest.raises(qcompile.InputError, match="several GGUF files"):
        qcompile.from_pretrained(tmp_path)


UP = "blk.1.ffn_up.weight"


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "words"),
    [
        ({}, {UP: None}, qcompile.InputError, f"lacks the tensor '{UP}'"),
        ({}, {UP: (np.zeros((9, 64), "f"), None)}, qcompile.InputError, rf"{UP}.*\[9, 64\]"),
        ({}, {"blk.0.extra": (np.ones(4, "f"), None)}, qcompile.InputError, "extra' has no place"),
        (
            {},
            {UP: (np.zeros((96, 66), np.uint8), Kind.IQ2_XXS)},
            qcompile.UnsupportedError,
            f"{UP}.*IQ2_XXS",
        ),
        ({"block_count": 2**31}, {}, qcompile.InputError, "2,147,483,648 blocks"),
        ({"embedding_length": 2**30}, {}, qcompile.InputError, "token_embd.*call for"),
        ({"context_length": None}, {}, qcompile.InputError, "lacks 'llama.context_length'"),
        (scaling("other"), {}, qcompile.UnsupportedError, "rotary scaling, 'other'"),
    ],
)
def test_an_inconsistent_file_is_named_with_the_cause(keys, tensors, error, words, tmp_path):
    model = tiny()
    every = writing.keys_of(model.config) | keys, writing.tensors_of(model, "llama") | tensors
    kept = ({name: x for name, x in each.items() if x is not None} for each in every)
    with pytest.raises(error, match=words) as caught:
        qcompile.from_pretrained(writing.write(tmp_path / "odd.gguf", "llama", *kept))
    assert "odd.gguf" in str(caught.value)


def test_other_files(tmp_path):
    writing.write(tmp_path / "m.gguf", "rwkv7", {}, {})
    with pytest.raises(qcompile.UnsupportedError, match="architecture, 'rwkv7'"):
        qcompile.from_pretrained(tmp_path / "m.gguf")
    (tmp_path / "m.gguf").write_text("<!DOCTYPE html>")
    with pytest.raises(qcompile.InputError, match="not a GGUF file: it is a web page"):
        qcompile.from_pretrained(tmp_path / "m.gguf")
    with pytest.raises(qcompile.InputError, match="there is no file"):
        qcompile.from_pretrained(tmp_path / "absent.gguf")
    with pytest.raises(qcompile.InputError, match="activations must be"):
        qcompile.from_pretrained(tmp_path / "m.gguf", "int4")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return writing.llama_file(tmp_path_factory.mktemp("whole") / "m.gguf")[0]


@given(share=st.floats(0, 0.999))
def test_a_truncated_file_is_named(whole, share):
    data = whole.read_bytes()
    (cut := whole.with_name("cut.gguf")).write_bytes(data[: int(len(data) * share**3)])
    with pytest.raises(qcompile.InputError, match=r"cut\.gguf.*(truncated|not a GGUF)"):
        qcompile.from_pretrained(cut)


@pytest.mark.parametrize(
    ("before", "skipped"),
    [(b"GGUF", 4), (b"GGUF", 12), (b"ggml.tokens", 8), (b"ggml.token_type", 8), (UP.encode(), 4)],
)
def test_a_huge_size_in_the_header_is_refused_at_once(whole, before, skipped):
    data = bytearray(whole.read_bytes())
    struct.pack_into("<Q", data, data.index(before) + len(before) + skipped, 1 << 50)
    (huge := whole.with_name("huge.gguf")).write_bytes(data)
    with pytest.raises(qcompile.InputError, match=r"huge\.gguf.*1,?125,?899,?906,?842,?624"):
        qcompile.from_pretrained(huge)


def test_a_model_outlives_its_file(tmp_path):
    path, source = writing.llama_file(tmp_path / "m.gguf")
    model = qcompile.from_pretrained(path, "float")
    path.write_bytes(b"")
    assert decibels(logits_of(model), logits_of(source)) > 100
