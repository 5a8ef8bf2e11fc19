"""Quantizes a pretrained word-embedding table, and compiles a lookup and repeat of real tokens."""

import argparse
import statistics
import time
import zlib
from collections.abc import Callable

import torch
import torch.ao.quantization.fx._decomposed  # registers the quantized_decomposed ops

import qcompile

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BEAMS = 4
SENTENCES = [
    "The night train was nearly empty, and the guard let us sleep across three seats each.",
    "Add the lentils once the onions have softened, then simmer until the broth turns thick.",
    "Her report found that the bridge had been inspected twice in forty years.",
    "A quantized table is a quarter of the size, so four times as much of it stays in cache.",
]
ops = torch.ops.quantized_decomposed


def pretrained() -> tuple[torch.Tensor, list[int]]:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as weights:
        table = weights.get_tensor("embeddings.word_embeddings.weight")
    return table, [token for text in SENTENCES for token in tokenizer.encode(text).ids]


def stand_in() -> tuple[torch.Tensor, list[int]]:
    table = torch.randn(4096, 384, generator=torch.Generator().manual_seed(0)) * 0.05
    words = " ".join(SENTENCES).split()
    return table, [zlib.crc32(word.encode()) % len(table) for word in words]


def calibrate(values: torch.Tensor) -> tuple[float, int]:
    low, high = min(values.min().item(), 0), max(values.max().item(), 0)
    scale = (high - low) / 255
    return scale, round(-low / scale)


class BeamLookup(torch.nn.Module):
    """As a quantizer leaves it: the table and the result each have their own parameters."""

    def __init__(self, table: torch.Tensor, calibration_tokens: torch.Tensor) -> None:
        super().__init__()
        self.stored, self.result = calibrate(table), calibrate(table[calibration_tokens])
        self.register_buffer(
            "codes", ops.quantize_per_tensor(table, *self.stored, 0, 255, torch.uint8)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        table = ops.dequantize_per_tensor(self.codes, *self.stored, 0, 255, torch.uint8)
        beams = table[tokens].repeat(BEAMS, 1, 1)
        return ops.quantize_per_tensor(beams, *self.result, 0, 255, torch.uint8)


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", action="store_true", help="use a small built-in table")
    source, (table, ids) = "a built-in stand-in", stand_in()
    if not parser.parse_args().offline:
        try:
            source, (table, ids) = MODEL, pretrained()
        except Exception as error:  # the hub's client raises many kinds
            print(f"Cannot fetch {MODEL} ({type(error).__name__}).")
    tokens = torch.tensor((ids * 32)[: 8 * 128]).view(8, 128)
    print(f"Table: {len(table)} x {table.shape[1]}, from {source}. Tokens: 8 x 128.\n")

    model = BeamLookup(table, tokens)
    compiled = qcompile.compile(model, (tokens,))
    print(compiled.report, end="\n\n")
    validation = qcompile.validate(compiled, model, (tokens,))
    print(f"Validation {validation}")
    eager, fast = milliseconds(lambda: model(tokens)), milliseconds(lambda: compiled(tokens))
    print(f"Eager {eager:.3f} ms, qcompile {fast:.3f} ms: {eager / fast:.0f} times as fast.")
    return 0 if validation.ok else 1


if __name__ == "__main__":
    raise SystemExit(main())
