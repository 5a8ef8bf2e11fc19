"""Measures a checkpoint's perplexity on a text file. Lower is better."""

import argparse
from pathlib import Path

import numpy as np

import qcompile

MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024


def surprises(logits: np.ndarray, tokens: list[int]) -> np.ndarray:
    """Minus the logarithm of the chance that each row gave its token."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - shifted[range(len(tokens)), tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a .gguf file, a folder or a hub name")
    parser.add_argument("--cache-dtype", help="such as int8")
    options = parser.parse_args()

    decoder = qcompile.compile_decoder(options.model, cache_dtype=options.cache_dtype)
    tokens = decoder.tokenizer.encode(options.text.read_text("utf-8-sig"))
    if len(tokens) < 2:
        parser.error(f"{options.text} has fewer than two tokens")
    size, found = min(WINDOW, decoder.decoding.max_length), []
    for start in range(0, len(tokens) - 1, size):
        window = tokens[start : start + size + 1]
        found.extend(surprises(decoder.sequence()(window[:-1], all_logits=True), window[1:]))
    print(f"Perplexity {np.exp(np.mean(found)):.3f}, over {len(found):,} tokens")


if __name__ == "__main__":
    main()
