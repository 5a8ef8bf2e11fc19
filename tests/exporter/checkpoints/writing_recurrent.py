"""The keys and tensors of GGUF files for models with recurrent layers."""

import gguf
import numpy as np
import torch

from tests.exporter.checkpoints import writing

ARCHITECTURES = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "lfm2": "lfm2"}
ARCHITECTURES |= {"mamba": "mamba", "falcon_mamba": "mamba", "mamba2": "mamba2"}


def keys_of(config):
    if "mamba" in config.model_type:
        keys = {"block_count": config.num_hidden_layers, "embedding_length": config.hidden_size}
        keys |= {"context_length": 1 << 20, "feed_forward_length": 0, "attention.head_count": 0}
        keys |= {"ssm.conv_kernel": config.conv_kernel, "ssm.state_size": config.state_size}
        keys["ssm.inner_size"] = config.expand * config.hidden_size
        keys["attention.layer_norm_rms_epsilon"] = config.layer_norm_epsilon
        if config.model_type == "mamba2":
            return keys | {
                "ssm.time_step_rank": config.num_heads,
                "ssm.group_count": config.n_groups,
            }
        is_falcon = config.model_type == "falcon_mamba"
        return keys | {"ssm.time_step_rank": config.time_step_rank, "ssm.dt_b_c_rms": is_falcon}
    if config.model_type == "lfm2":
        config.rms_norm_eps = config.norm_eps
        groups = [config.num_key_value_heads * (x != "conv") for x in config.layer_types]
        own = {"attention.head_count_kv": groups, "shortconv.l_cache": config.conv_L_cache}
        return writing.keys_of(config) | own
    turned = int(config.head_dim * config.rope_parameters["partial_rotary_factor"])
    keys = writing.keys_of(config) | {
        "rope.dimension_count": turned,
        "rope.dimension_sections": [turned // 2 - 2, 1, 1, 0],
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }
    if "moe" in config.model_type:
        keys |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.num_experts_per_tok,
        }
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
        keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    return keys


def _heads_in_turn(x, axis, config, width):
    """The last heads along the axis: the first of each group, and then the second."""
    x, count = np.moveaxis(x, axis, 0), config.linear_num_value_heads * width
    heads = x[-count:].reshape(config.linear_num_key_heads, -1, width, *x.shape[1:]).swapaxes(0, 1)
    return np.moveaxis(np.concatenate([x[:-count], heads.reshape(count, *x.shape[1:])]), 0, axis)


def tensors_of(model, quantizes=True):
    """By their names in the file. The model's matrices become what Q8_0 makes of them."""
    config, found, architecture = model.config, {}, ARCHITECTURES[model.config.model_type]
    kind = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for key, x in model.named_parameters():
        name = names.get_name(key.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        name += ".weight" * name.endswith("exps")
        kind = name.split(".")[2] if name.startswith("blk") else name.split(".")[0]
        is_narrow = quantizes and key.endswith(("weight", "proj")) and x.dim() > 1
        if is_narrow := is_narrow and x.shape[-1] % 32 == 0 and "gate_inp" not in name:
            rounded = gguf.quantize(x.numpy(), writing.Kind.Q8_0)
            x.copy_(torch.from_numpy(gguf.dequantize(rounded, writing.Kind.Q8_0)))
        data = (-x.exp() if kind == "ssm_a" else x.squeeze()).numpy()
        if architecture == "mamba2" and kind in ("ssm_a", "ssm_d", "ssm_norm"):
            data = data.reshape(config.n_groups if kind == "ssm_norm" else len(data), -1)
        if architecture.startswith("qwen35"):
            data = data + (kind.endswith("norm") and kind != "ssm_norm")
            if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
                data = _heads_in_turn(data, 0, config, 1)
            elif kind in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
                data = _heads_in_turn(
                    data, int(kind == "ssm_out"), config, config.linear_value_head_dim
                )
        data = np.ascontiguousarray(data)
        found[name] = (
            (gguf.quantize(data, writing.Kind.Q8_0), writing.Kind.Q8_0)
            if is_narrow
            else (data, None)
        )
    return found
