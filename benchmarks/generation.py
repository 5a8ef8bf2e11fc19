"""transformers' `generate()` under the backend, beside the decoder: for docs/benchmarks.md."""

import time
from functools import partial
from itertools import count

import torch
import transformers
from torchao import quantization as ao

import qcompile
from benchmarks.timing import chosen_rows, print_row, side_by_side
from examples.generate_text import MODEL

PROMPT, NEW, LENGTH = 32, 64, 2048


def measure(name: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    decoder, prompt = qcompile.compile_decoder(model, LENGTH), torch.arange(100, 100 + PROMPT)
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    model.forward = torch.compile(model.forward, backend="qcompile", options=options)
    lengths = {"max_cache_len": LENGTH, "min_new_tokens": NEW, "max_new_tokens": NEW}
    generate = partial(model.generate, prompt[None], cache_implementation="static", **lengths)
    start = time.perf_counter()
    generate()
    seconds = time.perf_counter() - start
    prompts = (prompt + at for at in count())  # or the decoder would reuse their keys and values
    calls = {
        "generate": generate,
        "decoder": lambda: list(decoder.generate(next(prompts), NEW, [])),
    }
    ours, direct = (1e3 * NEW / ms for ms in side_by_side(calls).values())
    print_row([name, round(ours), round(direct), ours / direct, round(seconds)])


def main() -> None:
    names = chosen_rows(__doc__, ["w4a8"])
    print_row(["Format", "generate()", "Decoder", "Ratio", "First call, s"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
