"""qcompile and llama.cpp on the same GGUF files: prints tables in docs/benchmarks.md."""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import cache, lru_cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import qcompile
from benchmarks import llama
from benchmarks.timing import chosen_rows, print_row, side_by_side
from examples.generate_text import MODEL

LENGTH, PIECE = 8192, 512
TOKENS = np.random.default_rng(0).integers(100, 40000, 2 * LENGTH).tolist()
FOLDER = tempfile.TemporaryDirectory()


class Work(NamedTuple):
    past: int
    new: int
    sequences: int = 1
    cache_dtype: str | None = None


def smollm() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def random_model(kind: str, **settings: Any) -> Any:
    settings |= {"vocab_size": 49152, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=LENGTH, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


MODELS = {
    "135M": smollm,
    # Random weights, in the layers of Llama 3.2 1B, Qwen3.5 0.8B, LFM2 350M and Mamba 130M.
    "1.1B": partial(
        random_model,
        "llama",
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    "Qwen3.5": partial(
        random_model,
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    ),
    "LFM2": partial(
        random_model,
        "lfm2",
        hidden_size=1024,
        intermediate_size=4608,
        num_hidden_layers=16,
        num_attention_heads=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
        block_auto_adjust_ff_dim=False,
    ),
    "Mamba": partial(random_model, "mamba", hidden_size=768, num_hidden_layers=24),
    "Mamba 2": partial(
        random_model, "mamba2", hidden_size=768, num_hidden_layers=24, num_heads=24, n_groups=1
    ),
}
RECURRENT = list(MODELS)[2:]
SINGLE = {"token": Work(32, 1), "prompt of 512": Work(0, 512)}
MANY = {f"{count} sequences": Work(32, 1, count) for count in (4, 16)}
LONG = {
    "token after 7,000": Work(7000, 1),
    "the same, int8 cache": Work(7000, 1, cache_dtype="int8"),
    "256 after 7,000": Work(7000, 256),
}
SPEEDS = {
    f"{file} | {label}": work
    for file, works in {
        "135M, Q4_0": SINGLE | MANY | LONG,
        "135M, Q4_K_M": SINGLE,
        "135M, Q8_0": SINGLE,
        "1.1B, Q4_0": SINGLE,
        "1.1B, Q4_K_M": SINGLE | MANY,
        **{f"{name}, Q4_K_M": SINGLE for name in RECURRENT},
    }.items()
    for label, work in works.items()
}
ACCURACIES = [f"135M, {kind} | accuracy" for kind in ("Q4_0", "Q4_K_M", "Q8_0")]


@cache
def file_of(model: str, kind: str = "F32") -> Path:
    path = Path(FOLDER.name, f"{model}-{kind}.gguf")
    if kind == "F32":
        llama.write_floats(MODELS[model]().requires_grad_(False), path)
    else:
        llama.quantize(file_of(model), path, kind)
    return path


def file_in(row: str) -> Path:
    return file_of(*row.partition(" |")[0].split(", "))


@lru_cache(6)
def decoder_of(path: Path, cache_dtype: str | None) -> Any:
    return qcompile.compile_decoder(path, LENGTH, cache_dtype=cache_dtype)


class Ours:
    def __init__(self, decoder: Any, count: int) -> None:
        self._decoder, self._sequences = decoder, [decoder.sequence() for _ in range(count)]

    def step(self, past: int, texts: Sequence[Sequence[int]]) -> None:
        for sequence in self._sequences:
            sequence.reset(past)
        self._decoder.step(dict(zip(self._sequences, texts, strict=True)))


def measure_speed(row: str) -> None:
    path, (past, new, count, cache_dtype) = file_in(row), SPEEDS[row]

    grows = past > 0 and row.partition(",")[0] in RECURRENT

    def texts(start: int, length: int) -> list[list[int]]:
        return [TOKENS[start + at :][:length] for at in range(count)]

    def stepping(runner: Any) -> Callable[[], None]:
        if not grows:
            return partial(runner.step, past, texts(past, new))
        places = itertools.count(past)  # such a text cannot be rewound, so it grows
        return lambda: runner.step(next(places), texts(past, new))

    with ExitStack() as stack:
        runners: dict[str, Any] = {"qcompile": Ours(decoder_of(path, cache_dtype), count)}
        for name in "plain", "flash":
            peer = llama.Context(path, count, max(past + new, 4096 * grows), flash=name == "flash")
            runners[name] = stack.enter_context(closing(peer))
        for runner in runners.values():
            for start in range(0, past, PIECE):
                runner.step(start, texts(start, min(PIECE, past - start)))
        calls = {who: stepping(x) for who, x in runners.items()}
        times = side_by_side(calls, *(7, 0.3, 5) if new == 1 else (3, 0.0, 3))
    rates = {who: 1e3 * new * count / ms for who, ms in times.items()}
    ours, best = rates.pop("qcompile"), max(rates.values())
    print_row([row, round(ours), round(best), ours / best])


def measure_accuracy(row: str) -> None:
    """The mean KL divergence from the file's weights in float arithmetic."""
    path = file_in(row)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["objects"])["input_ids"][
        :PIECE
    ]
    exact = (
        qcompile.from_pretrained(path, "float")(torch.tensor([tokens])).logits[0].log_softmax(-1)
    )
    results = [decoder_of(path, x).sequence()(tokens, all_logits=True) for x in (None, "int8")]
    with closing(llama.Context(path, 1, PIECE, flash=True)) as peer:
        results.append(peer.logits(tokens, exact.shape[1]))
    gaps = (exact - torch.from_numpy(x).log_softmax(-1) for x in results)
    print_row([row.partition(" |")[0], *(float((exact.exp() * x).sum(-1).mean()) for x in gaps)])


def main() -> None:
    rows = chosen_rows(__doc__, [*SPEEDS, *ACCURACIES])
    for known, measure, titles in (
        (ACCURACIES, measure_accuracy, ["File", "qcompile", "With an int8 cache", "llama.cpp"]),
        (SPEEDS, measure_speed, ["File", "Work", "qcompile", "llama.cpp", "Ratio"]),
    ):
        print_row(titles, header=True)
        for row in (x for x in rows if x in known):
            measure(row)


if __name__ == "__main__":
    main()
