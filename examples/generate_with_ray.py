"""Answers each line of a text file with Ray Data, and writes the answers as Parquet."""

import argparse
from pathlib import Path
from typing import Any

from embed_with_ray import connected

import qcompile

MODEL, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 32


class Answerer:
    """Each worker has one. The decoder arrives as its artifact, so a worker compiles nothing."""

    def __init__(self, decoder: Any, most_tokens: int) -> None:
        self.decoder, self.most_tokens = decoder, most_tokens

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        # The prompts share each step, and each still gets the answer that it would get alone.
        tokenizer = self.decoder.tokenizer
        prompts = [tokenizer.chat([{"role": "user", "content": x}]) for x in batch["text"]]
        answers = self.decoder.generate_batch(prompts, self.most_tokens)
        return batch | {"answer": list(map(tokenizer.decode, answers))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--model", default=MODEL, help="a .gguf file, a folder or a hub name")
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    parser.add_argument("--workers", type=int, default=1, help="the cores are shared among them")
    parser.add_argument("--address", help="of a cluster; by default a local Ray is started")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists already")
    lines = options.prompts.read_text("utf-8-sig").split("\n")
    rows = [{"line": at, "text": x} for at, x in enumerate(lines, 1) if x.strip()]
    decoder = qcompile.compile_decoder(options.model)
    with connected(options.address) as cores:
        import ray.data

        if not 1 <= options.workers <= cores:
            parser.error(f"--workers must be from 1 to {cores}, the number of cores")
        ray.data.from_items(rows).map_batches(
            Answerer,
            batch_size=BATCH,
            fn_constructor_args=(decoder, options.tokens),
            compute=ray.data.ActorPoolStrategy(size=options.workers),
            num_cpus=cores // options.workers - 0.25,  # the rest is for the task that writes
            runtime_env={"env_vars": {"OMP_NUM_THREADS": str(cores // options.workers)}},
        ).write_parquet(str(options.output.resolve()), ray_remote_args={"num_cpus": 0.25})
    print(f"Wrote {len(rows):,} answers to {options.output}")


if __name__ == "__main__":
    main()
