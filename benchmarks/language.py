"""Language models beside llama.cpp: prints a table in docs/benchmarks.md."""

import time
from functools import partial
from typing import Any

import torch
import transformers
from torchao import quantization as ao

import qcompile
from benchmarks import llama
from benchmarks.timing import chosen_rows, print_row, side_by_side
from examples.generate_text import MODEL

LENGTH = 2048
# The tokens in the cache, and the new ones.
WORK = {"token after 32": (32, 1), "token after 1,900": (1900, 1), "prompt of 512": (0, 512)}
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


ROWS = {
    f"{make.__name__}, {name}": (make, *form)
    for make in (smollm, wide)
    for name, form in FORMATS.items()
}


def run(decoder: Any, past: int, tokens: list[int]) -> None:
    decoder.reset(past)
    decoder(tokens)


def measure(name: str) -> None:
    make, bits, config = ROWS[name]
    model, tokens = make().eval(), list(range(100, 100 + LENGTH))
    with llama.contexts(model, bits, LENGTH) as peers:
        ao.quantize_(model, config)
        start = time.perf_counter()
        decoders = {"qcompile": qcompile.compile_decoder(model, LENGTH), **peers}
        seconds = time.perf_counter() - start
        for label, (past, count) in WORK.items():
            for decoder in decoders.values() if past else ():
                run(decoder, 0, tokens[:past])
            calls = {who: partial(run, x, past, tokens[:count]) for who, x in decoders.items()}
            rates = {who: 1e3 * count / ms for who, ms in side_by_side(calls).items()}
            ours, best = rates.pop("qcompile"), max(rates.values())
            print_row([name, label, round(ours), round(best), ours / best, round(seconds)])


def main() -> None:
    names = chosen_rows(__doc__, ROWS)
    print_row(["Model", "Work", "qcompile", "llama.cpp", "Ratio", "Cold compile, s"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
