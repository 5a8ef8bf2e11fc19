"""transformers' `generate()` under the backend, beside the decoder: for docs/benchmarks.md."""

import time
from functools import partial

import torch
from torchao import quantization as ao

import qcompile
from benchmarks.decoders import FORMATS, LENGTH, smollm
from benchmarks.timing import chosen_rows, print_row, side_by_side

PROMPT, NEW = 32, 64


def measure(name: str) -> None:
    model, (_, config) = smollm(), FORMATS[name]
    ao.quantize_(model, config)
    decoder, prompt = qcompile.compile_decoder(model, LENGTH), torch.arange(100, 100 + PROMPT)
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    model.forward = torch.compile(model.forward, backend="qcompile", options=options)
    lengths = {"max_cache_len": LENGTH, "min_new_tokens": NEW, "max_new_tokens": NEW}
    generate = partial(model.generate, prompt[None], cache_implementation="static", **lengths)
    start = time.perf_counter()
    generate()
    seconds = time.perf_counter() - start
    calls = {"generate": generate, "decoder": lambda: list(decoder.generate(prompt, NEW, []))}
    ours, direct = (1e3 * NEW / ms for ms in side_by_side(calls).values())
    print_row([name, round(ours), round(direct), ours / direct, round(seconds)])


def main() -> None:
    names = chosen_rows(__doc__, ["w4a8"])
    print_row(["Format", "generate()", "Decoder", "Ratio", "First call, s"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
