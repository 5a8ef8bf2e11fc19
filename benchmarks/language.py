"""Language models beside llama.cpp: prints a table in docs/benchmarks.md."""

import time
from functools import partial
from typing import Any

from torchao import quantization as ao

import qcompile
from benchmarks import llama
from benchmarks.decoders import FORMATS, LENGTH, smollm, wide
from benchmarks.timing import chosen_rows, print_row, side_by_side

# The tokens in the cache, and the new ones.
WORK = {"token after 32": (32, 1), "token after 1,900": (1900, 1), "prompt of 512": (0, 512)}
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
