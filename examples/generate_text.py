"""Generates text with SmolLM2 at 8 and 4 bits, compiled once for any number of tokens."""

import argparse
import time
from collections.abc import Callable

import torch
import transformers
from torchao.quantization import Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_

import qcompile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = {8: Int8WeightOnlyConfig(), 4: IntxWeightOnlyConfig(torch.int4, PerGroup(32))}


class Decoder(torch.nn.Module):
    """Takes new tokens with their positions, and keeps their keys and values in place."""

    def __init__(self, language_model: torch.nn.Module, length: int) -> None:
        super().__init__()
        self.language_model, settings = language_model, language_model.config
        shape = (
            settings.num_hidden_layers,
            1,
            settings.num_key_value_heads,
            length,
            settings.head_dim,
        )
        self.register_buffer("keys", torch.zeros(shape))
        self.register_buffer("values", torch.zeros(shape))

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer: int, *_: object, **__: object
    ) -> tuple[torch.Tensor, ...]:
        """What transformers calls on its cache."""
        pairs = ((self.keys, key), (self.values, value))
        return tuple(cache[layer].index_copy_(2, self.positions, new) for cache, new in pairs)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        self.positions = positions
        seen = torch.arange(self.keys.shape[3]) <= positions[:, None]
        hidden = self.language_model.model(
            tokens[None], seen[None, None], positions[None], past_key_values=self, use_cache=True
        )[0]
        return self.language_model.lm_head(hidden[0, -1:])[0]


def quantized(bits: int, layers: int | None = None) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    model.config.num_hidden_layers = layers or model.config.num_hidden_layers
    del model.model.layers[model.config.num_hidden_layers :]
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # it was the table's
    quantize_(
        model,
        CONFIGS[bits],
        lambda layer, _: isinstance(layer, torch.nn.Linear | torch.nn.Embedding),
    )
    return model


def generate(
    step: Callable[..., torch.Tensor], prompt: list[int], count: int, end: int
) -> tuple[list[int], float]:
    """Greedily. Also gives the tokens per second, after the prompt."""
    tokens = [int(step(torch.tensor(prompt), torch.arange(len(prompt))).argmax())]
    start = time.perf_counter()
    while len(tokens) < count and tokens[-1] != end:
        position = len(prompt) + len(tokens) - 1
        tokens.append(int(step(torch.tensor(tokens[-1:]), torch.tensor([position])).argmax()))
    return tokens, (len(tokens) - 1) / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sea salty?")
    parser.add_argument("--tokens", type=int, default=48, help="at most this many are generated")
    parser.add_argument("--bits", type=int, nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--layers", type=int, help="keep only the first few, for a quick check")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": options.prompt}], add_generation_prompt=True, tokenize=False
    )
    prompt = tokenizer.encode(chat)
    for bits in options.bits:
        eager = Decoder(quantized(bits, options.layers), len(prompt) + options.tokens)
        start, count = time.perf_counter(), torch.export.Dim("count")
        # An example of one token would fix that size, and two tune the kernels for a few.
        compiled = qcompile.compile(
            eager, (torch.tensor(prompt[:2]), torch.arange(2)), dynamic_shapes=[{0: count}] * 2
        )
        print(f"int{bits}: compiled in {time.perf_counter() - start:.0f} s")
        (ours, our_speed), (theirs, their_speed) = (
            generate(step, prompt, options.tokens, tokenizer.eos_token_id)
            for step in (compiled, eager)
        )
        print(tokenizer.decode(ours, skip_special_tokens=True))
        verdict = "the same tokens" if ours == theirs else "OTHER TOKENS"
        print(
            f"qcompile: {our_speed:.1f} tokens/s; eager: {their_speed:.1f} tokens/s, and "
            f"{verdict}\n"
        )


if __name__ == "__main__":
    main()
