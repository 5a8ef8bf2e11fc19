"""Quantizes SmolLM2 to 4 bits, compiles it with its cache, and streams an answer."""

import argparse
import time

import torch
import transformers
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import qcompile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sea salty?")
    parser.add_argument("--tokens", type=int, default=64, help="at most this many are generated")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    decoder = qcompile.compile_decoder(model)

    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    text, start = transformers.TextStreamer(tokenizer, skip_special_tokens=True), time.time()
    for token in decoder.generate(prompt, options.tokens):
        text.put(torch.tensor([token]))
    text.end()
    print(f"{decoder.length} tokens, the prompt's included, in {time.time() - start:.2f} s")


if __name__ == "__main__":
    main()
