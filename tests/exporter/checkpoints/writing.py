"""Tiny models, and GGUF files of them, written with `gguf` as llama.cpp's converter would."""

import gguf
import numpy as np
import tokenizers
import torch
import transformers

Kind = gguf.GGMLQuantizationType
TOKENS = torch.arange(24) * 37 % 250
SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", *SPECIAL]
TEMPLATE = (
    "{% for x in messages %}<|im_start|>{{ x.role }}:{{ x.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
# Where a block has its floats: random bytes are valid everywhere else.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
_HALVES |= {"Q4_K": (0, 2), "Q5_K": (0, 2), "MXFP4": ()}


def tiny(kind="llama", **settings):
    """Its norms and biases are random too, so that a wrong one shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for x in model.eval().requires_grad_(False).parameters():
        x += (x.dim() == 1) * torch.randn_like(x) / 5
    return model


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens[None]).logits[0].float()


def decibels(actual, expected):
    return float(20 * torch.log10(expected.norm() / (torch.as_tensor(actual) - expected).norm()))


def random_blocks(name, shape, seed=0):
    """The bytes of a tensor of this type, with scales of either sign."""
    (weights, size), random = gguf.GGML_QUANT_SIZES[Kind[name]], np.random.default_rng(seed)
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    for at in _HALVES.get(name, (0,)):
        scales = random.standard_normal((*blocks.shape[:-1], 1)) / 2000
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = random.integers(118, 124, blocks.shape[:-1])
    return blocks.reshape(*shape[:-1], -1)


def keys_of(config):
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rotary["rope_theta"]),
    }


def tensors_of(model, architecture, quantizes=True):
    """By their names in the file. The model's matrices become what Q8_0 makes of them."""
    config, found = model.config, {}
    kind = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    for key, x in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        name = name or f"blk.{key.split('.')[2]}.ffn_gate_up_exps"
        name += ".weight" * (not name.endswith((".weight", ".bias")))
        is_narrow = quantizes and x.dim() > 1 and "gate_inp" not in name
        kind = Kind.Q8_0 if is_narrow else None
        stored = gguf.quantize(x.numpy(), Kind.Q8_0) if is_narrow else x.numpy()
        if is_narrow:
            x.copy_(torch.from_numpy(gguf.dequantize(stored, Kind.Q8_0)))
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            turned = stored.reshape(count, 2, -1, *stored.shape[1:]).swapaxes(1, 2)
            stored = turned.reshape(stored.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            stored = stored + 1
        if "gate_up_exps" in name:
            for half, each in zip(("gate", "up"), np.split(stored, 2, 1), strict=True):
                found[name.replace("gate_up", half)] = np.ascontiguousarray(each), kind
        else:
            found[name] = stored, kind
    return found


def add_key(file, key, value):
    kinds = {int: file.add_uint32, float: file.add_float32, str: file.add_string}
    (kinds | {bool: file.add_bool, list: file.add_array})[type(value)](key, value)


def write(path, architecture, keys, tensors, template=TEMPLATE, vocabulary=None, **options):
    file = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        add_key(file, f"{architecture}.{key}", value)
    padding = (vocabulary or SIZES["vocab_size"]) - len(WORDS)
    words = WORDS + [f"[PAD{at}]" for at in range(padding)]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(words)
    file.add_token_types([3 if x in SPECIAL else 1 for x in words])
    file.add_token_merges(["a b"])
    file.add_bos_token_id(WORDS.index(SPECIAL[0]))
    file.add_eos_token_id(WORDS.index(SPECIAL[0]))
    file.add_add_bos_token(False)
    if template:
        file.add_chat_template(template)
    for name, (data, kind) in tensors.items():
        file.add_tensor(name, data, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def llama_file(path, **options):
    """With the model that it holds."""
    model = tiny(tie_word_embeddings=True)
    return write(path, "llama", keys_of(model.config), tensors_of(model, "llama"), **options), model
