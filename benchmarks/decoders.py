"""The language models that the benchmarks time, and their formats with each one's bits."""

from typing import Any

import torch
import transformers
from torchao import quantization as ao

from examples.generate_text import MODEL

LENGTH = 2048
FORMATS = {
    "w4a8": (4, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))),
    "w8a8": (8, ao.Int8DynamicActivationInt8WeightConfig()),
    "w4": (4, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
}


def smollm() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def wide() -> Any:
    """Two layers of a 1.5B model's proportions, with random weights."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, vocab_size=8192)
    )
