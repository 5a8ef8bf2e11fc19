"""From a GGUF file's keys to transformers' config. Defaults are llama.cpp's.

transformers' own reading of them drops rotary scaling, and some sizes of heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints.gguf_files.files import Stored

Settings = dict[str, Any]
ROTARY_DIVISORS = "rope_freqs.weight"
ROTARY_FACTORS = {f"{x}_factor": f"rope_factors_{x}.weight" for x in ("long", "short")}
# The size of 27B, which alone scales its queries by the width for each head.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


class Header:
    def __init__(self, keys: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
        self.architecture, self.tensors, self._keys = keys["general.architecture"], tensors, keys

    def __getitem__(self, key: str) -> Any:
        return self._keys[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self._keys.get(f"{self.architecture}.{key}", default)

    def has(self, *layers: str) -> bool:
        """Whether the first block has a bias for any of them."""
        return any(f"blk.0.{x}.bias" in self.tensors for x in layers)

    @property
    def layers(self) -> int:
        """Without the last blocks, which only guess further tokens ahead."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    @property
    def head_size(self) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        return self.get("attention.key_length", usual)


def _rotary(header: Header, base: float) -> Settings:
    kind = header.get("rope.scaling.type", "linear")
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear")) or 1.0
    length = header.get("rope.scaling.original_context_length", header["context_length"])
    gain = header.get("rope.scaling.attn_factor", 1.0)
    found = {"rope_type": "default", "rope_theta": base}
    if (turned := header.get("rope.dimension_count", header.head_size)) != header.head_size:
        if not header.architecture.startswith(("phi3", "qwen35")):
            raise UnsupportedError(f"it rotates {turned} of a head's {header.head_size} elements")
        found["partial_rotary_factor"] = turned / header.head_size
    stretched = {"original_max_position_embeddings": length, "attention_factor": gain}
    if ROTARY_FACTORS["long_factor"] in header.tensors:
        lists = {key: header.tensors[x].read().tolist() for key, x in ROTARY_FACTORS.items()}
        factor = header["context_length"] / length
        return found | stretched | lists | {"rope_type": "longrope", "factor": factor}
    if kind not in ("none", "linear", "yarn") or (kind != "yarn" and gain != 1):
        raise UnsupportedError(f"its rotary scaling, {kind!r} by {gain}, is not supported")
    if kind == "none" or factor == 1:
        return found
    if kind == "yarn":
        if not header.get("rope.scaling.yarn_log_multiplier"):
            stretched["attention_factor"] *= 1 + 0.1 * math.log(max(factor, 1))
        found |= stretched
    return found | {"rope_type": kind, "factor": factor}


def _common(header: Header) -> Settings:
    tensors = header.tensors
    if not 0 < header["block_count"] <= len(tensors):
        raise InputError(f"it states {header['block_count']:,} blocks, with {len(tensors)} tensors")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": header["embedding_length"],
        "num_hidden_layers": header.layers,
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _attention(header: Header) -> Settings:
    heads = header["attention.head_count"]
    if header.get("attention.causal") is False:
        raise UnsupportedError("its attention is not causal")
    width = header.get("expert_feed_forward_length") if header.architecture == "qwen35moe" else None
    return {
        "intermediate_size": width or header["feed_forward_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": header.get("attention.head_count_kv", heads),
        "head_dim": header.head_size,
        "max_position_embeddings": header["context_length"],
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rotary(header, header.get("rope.freq_base", 10000.0)),
        "attention_bias": header.has("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"),
    }


def _experts(header: Header, count: str = "num_experts") -> Settings:
    if header.get("expert_weights_scale", 1) not in (0, 1):
        raise UnsupportedError("it scales its experts' weights")
    if not 0 < header["expert_used_count"] <= header["expert_count"]:
        raise InputError(
            f"it uses {header['expert_used_count']} of {header['expert_count']} experts"
        )
    return {count: header["expert_count"], "num_experts_per_tok": header["expert_used_count"]}


def _llama(header: Header) -> Settings:
    if header.get("expert_count"):
        return {"model_type": "mixtral", **_experts(header, "num_local_experts")}
    return {"model_type": "llama", "mlp_bias": header.has("ffn_gate", "ffn_up", "ffn_down")}


def _qwen_experts(header: Header) -> Settings:
    width = header.tensors["blk.0.ffn_down_exps.weight"].shape[-1]
    found = _experts(header) | {"moe_intermediate_size": width}
    if header.architecture == "qwen3moe":
        return found | {"model_type": "qwen3_moe", "norm_topk_prob": True}
    shared = header.tensors["blk.0.ffn_down_shexp.weight"].shape[-1]
    return found | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": shared}


def _gemma(header: Header, period: int, window: int) -> Settings:
    count, window = header["block_count"], header.get("attention.sliding_window", window)
    pattern = header.get("attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [not pattern or (at + 1) % pattern for at in range(count)]
    is_large = count == _GEMMA_27B_LAYERS[header.architecture]
    width = header["embedding_length"] // header["attention.head_count"]
    return {
        "sliding_window": window or header["context_length"],
        "layer_types": [f"{'sliding' if x and window else 'full'}_attention" for x in pattern],
        "query_pre_attn_scalar": width if is_large else header.head_size,
    }


def _gemma2(header: Header) -> Settings:
    return _gemma(header, 2, 4096) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": header.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": header.get("final_logit_softcapping", 30.0),
        "attn_implementation": "eager",  # the others leave the cap out
    }


def _gemma3(header: Header) -> Settings:
    nearby = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", 10000.0)}
    distant = _rotary(header, header.get("rope.freq_base", 10000.0))
    return _gemma(header, 6, 0) | {
        "model_type": "gemma3_text",
        "final_logit_softcapping": header.get("final_logit_softcapping") or None,
        "rope_parameters": {"sliding_attention": nearby, "full_attention": distant},
    }


def _phi3(header: Header) -> Settings:
    """Like llama.cpp, it has no sliding window: files state wrong ones."""
    length = header.get("rope.scaling.original_context_length", header["context_length"])
    return {"model_type": "phi3", "original_max_position_embeddings": length}


def _phi_experts(header: Header) -> Settings:
    rotary = _rotary(header, header.get("rope.freq_base", 10000.0))
    if "attention_factor" in rotary:
        rotary |= dict.fromkeys(["short_mscale", "long_mscale"], rotary["attention_factor"])
    return _experts(header, "num_local_experts") | {
        "model_type": "phimoe",
        "lm_head_bias": "output.bias" in header.tensors,
        "rope_parameters": rotary,
    }


def _qwen35(header: Header) -> Settings:
    period = header.get("full_attention_interval", 4)
    usual = [(at + 1) % period for at in range(header.layers)]
    recurrent = header.get("attention.recurrent_layers", usual)[: header.layers]
    found = _qwen_experts(header) if header.architecture == "qwen35moe" else {}
    return found | {
        "model_type": "qwen3_5_moe_text" if found else "qwen3_5_text",
        "layer_types": [f"{'linear' if x else 'full'}_attention" for x in recurrent],
        "partial_rotary_factor": header.get("rope.dimension_count", header.head_size)
        / header.head_size,
        "linear_conv_kernel_dim": header["ssm.conv_kernel"],
        "linear_key_head_dim": header["ssm.state_size"],
        "linear_value_head_dim": header["ssm.inner_size"] // header["ssm.time_step_rank"],
        "linear_num_key_heads": header["ssm.group_count"],
        "linear_num_value_heads": header["ssm.time_step_rank"],
    }


def _lfm2(header: Header) -> Settings:
    if header.get("attention.sliding_window"):
        raise UnsupportedError("its attention has a sliding window")
    groups = header["attention.head_count_kv"]  # 0 for a convolution
    groups = groups if isinstance(groups, list) else [groups] * header.layers
    return {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if x else "conv" for x in groups],
        "num_key_value_heads": max(*groups, 1),
        "conv_L_cache": header["shortconv.l_cache"],
        "norm_eps": header["attention.layer_norm_rms_epsilon"],
        "block_auto_adjust_ff_dim": False,
    }


def _mamba(header: Header) -> Settings:
    found = {
        "expand": header["ssm.inner_size"] // header["embedding_length"],
        "state_size": header["ssm.state_size"],
        "conv_kernel": header["ssm.conv_kernel"],
        "layer_norm_epsilon": (epsilon := header["attention.layer_norm_rms_epsilon"]),
    }
    rank = header["ssm.time_step_rank"]
    if header.architecture == "mamba2":
        heads = {"num_heads": rank, "head_dim": header["ssm.inner_size"] // rank}
        return found | heads | {"model_type": "mamba2", "n_groups": header["ssm.group_count"]}
    if header.get("ssm.dt_b_c_rms"):
        return found | {
            "model_type": "falcon_mamba",
            "time_step_rank": rank,
            "mixer_rms_eps": epsilon,
        }
    return found | {"model_type": "mamba", "time_step_rank": rank}


ARCHITECTURES: dict[str, Callable[[Header], Settings]] = {
    "llama": _llama,
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen2moe": _qwen_experts,
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen3moe": _qwen_experts,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "phimoe": _phi_experts,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "lfm2": _lfm2,
    "mamba": _mamba,
    "mamba2": _mamba,
}


def settings_of(header: Header) -> Settings:
    if header.architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"its architecture, {header.architecture!r}, is not supported; these are: "
            + ", ".join(ARCHITECTURES)
        )
    own = ARCHITECTURES[header.architecture]
    return _common(header) | ({} if own is _mamba else _attention(header)) | own(header)
