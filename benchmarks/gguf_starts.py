"""Time and memory from a GGUF file to its first token: prints a table in docs/benchmarks.md."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers

from benchmarks.timing import chosen_rows, print_row
from tests.exporter.checkpoints import writing

# The hidden and the inner width, and the layers, of Llama 3.2 1B and of Mistral 7B.
MODELS = {"1.1B": (2048, 8192, 16), "7B": (4096, 14336, 32)}
HEADS, KEY_HEADS, VOCABULARY = 32, 8, 32000
OURS = "import qcompile; qcompile.compile_decoder(sys.argv[1], 2048)([1, 2, 3])"
THEIRS = "import llama_cpp; llama_cpp.Llama(sys.argv[1], n_ctx=2048, verbose=False).eval([1, 2, 3])"
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def write_random(path: Path, hidden: int, inner: int, layers: int) -> None:
    """It mixes Q4_K and Q6_K, as Q4_K_M does."""
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
    )
    keys, norms = hidden // HEADS * KEY_HEADS, ["output_norm"]
    matrices = {"token_embd": ("Q4_K", VOCABULARY, hidden), "output": ("Q6_K", VOCABULARY, hidden)}
    for at in range(layers):
        finer = "Q6_K" if at % 2 else "Q4_K"
        norms += [f"blk.{at}.attn_norm", f"blk.{at}.ffn_norm"]
        layer = {
            **dict.fromkeys(("attn_q", "attn_output"), ("Q4_K", hidden, hidden)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), ("Q4_K", inner, hidden)),
            "attn_k": ("Q4_K", keys, hidden),
            "attn_v": (finer, keys, hidden),
            "ffn_down": (finer, hidden, inner),
        }
        matrices |= {f"blk.{at}.{name}": x for name, x in layer.items()}
    tensors = {f"{name}.weight": (np.ones(hidden, np.float32), None) for name in norms}
    for seed, (name, (kind, *shape)) in enumerate(matrices.items()):
        tensors[f"{name}.weight"] = writing.random_blocks(kind, shape, seed), writing.Kind[kind]
    writing.write(path, "llama", writing.keys_of(config), tensors, vocabulary=VOCABULARY)


def started(program: str, path: Path) -> tuple[float, int]:
    """Seconds and peak MiB of a new process."""
    command = [sys.executable, "-c", f"import sys; {program}; {PEAK}", str(path)]
    environment = os.environ | {"QCOMPILE_CACHE_DIR": str(path.with_name("cache"))}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1]) // 1024


def main() -> None:
    names = chosen_rows(__doc__, MODELS)
    print_row(["Model", "File", "First start", "Later starts", "llama.cpp"], header=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            write_random(path := Path(folder, "random.gguf"), *MODELS[name])
            first = started(OURS, path)
            later = [min(started(x, path) for _ in range(3)) for x in (OURS, THEIRS)]
            cells = (f"{seconds:.3g} s, {mib:,} MiB" for seconds, mib in (first, *later))
            print_row([name, f"{path.stat().st_size >> 20:,} MiB", *cells])


if __name__ == "__main__":
    main()
