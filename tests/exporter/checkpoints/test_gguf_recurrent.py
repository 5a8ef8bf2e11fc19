"""GGUF files of models with recurrent layers."""

import numpy as np
import pytest

import qcompile
from tests.exporter.checkpoints import writing, writing_recurrent
from tests.exporter.checkpoints.writing import TOKENS, decibels, logits_of, tiny

DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MAMBA = {"intermediate_size": 128, "time_step_rank": 32}
CASES = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": MAMBA,
    "falcon_mamba": MAMBA | {"mixer_rms_eps": 1e-5},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 8},
}


def parts_of(kind, quantizes=True):
    model = tiny(kind, **CASES[kind])
    for name, x in model.named_parameters():
        if name.endswith("A_log"):  # so that a state lasts
            x.normal_(-2, 0.5)
    keys, tensors = (
        writing_recurrent.keys_of(model.config),
        writing_recurrent.tensors_of(model, quantizes),
    )
    return model, writing_recurrent.ARCHITECTURES[kind], keys, tensors


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_a_file_gives_its_source_models_logits_from_narrow_weights(kind, tmp_path):
    source, *parts = parts_of(kind)
    path, expected = writing.write(tmp_path / "m.gguf", *parts), logits_of(source)
    decoder = qcompile.compile_decoder(path, 32, activations="float", cache_dtype="float32")
    assert decibels(decoder(TOKENS, all_logits=True), expected) > 90
    products = [x.schedule for x in decoder.report.kernels if "mat_mul" in x.name]
    assert sum("8-bit weights" in x for x in products) >= len(products) - 4 * ("moe" in kind) >= 5
    assert decoder.tokenizer.decode(decoder.tokenizer.encode("ab c")) == "ab c"


@pytest.mark.parametrize("kind", CASES)
def test_a_file_agrees_with_llama_cpp(kind, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp", reason="the extra `llama` is not installed")
    path = writing.write(tmp_path / "m.gguf", *parts_of(kind, quantizes=False)[1:])
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False)
    peer.eval(TOKENS.tolist())
    assert decibels(peer.scores[: len(TOKENS)], logits_of(qcompile.from_pretrained(path))) > 45


def test_merged_layers_and_blocks_that_guess_ahead(tmp_path):
    source, architecture, keys, tensors = parts_of("qwen3_5_text")
    for whole, parts in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    ):
        (first, kind), (second, _) = (tensors.pop(f"blk.0.{x}.weight") for x in parts)
        tensors[f"blk.0.{whole}.weight"] = np.concatenate([first, second]), kind
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    keys |= {"block_count": 3, "nextn_predict_layers": 1, "full_attention_interval": 4}
    keys["attention.recurrent_layers"] = [True, False, False]
    path = writing.write(tmp_path / "m.gguf", architecture, keys, tensors)
    assert decibels(logits_of(qcompile.from_pretrained(path, "float")), logits_of(source)) > 90
