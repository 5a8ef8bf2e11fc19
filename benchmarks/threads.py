"""How models would share many cores, and do share few: prints a table in docs/benchmarks.md."""

import multiprocessing
import time
from pathlib import Path
from typing import Any

import torch

import qcompile
from benchmarks.onnx_files import FILES, FOLDER, Arrays
from benchmarks.timing import chosen_rows, print_row
from qcompile import api
from qcompile.runtime.timing import time_model
from qcompile.targets import find_target

MANY = 32
SECONDS = 3


def seconds_per_call(artifact: Path, arrays: Arrays, threads: int, start: Any) -> float:
    torch.set_num_threads(threads)
    model, calls = qcompile.load(artifact), 0
    model(*arrays)
    start.wait()
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SECONDS:
        model(*arrays)
        calls += 1
    return elapsed / calls


def among_workers(count: int, *arguments: Any) -> float:
    """The slowest worker's seconds per call."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(count) as pool:
        return max(pool.starmap(seconds_per_call, [(*arguments, manager.Barrier(count))] * count))


def measure(name: str, threads: int) -> None:
    path, arrays = FILES[name]()
    pieces = api.lowered(api.capture(path, arrays), find_target("cpu"))[0].pieces
    model, artifact = qcompile.compile(path, arrays), Path(FOLDER.name) / "shared.qcm"
    torch.set_num_threads(1)
    times = [x for x in zip(time_model(model, arrays, 1).kernels, pieces, strict=True) if x[1]]
    whole = sum(seconds for seconds, _ in times)
    serial = sum(seconds for seconds, count in times if count == 1)
    shared = sum(seconds * -(-count // MANY) / count for seconds, count in times)
    model.save(artifact)
    alone, together = (among_workers(count, artifact, arrays, threads) for count in (1, 2))
    print_row([name, f"{serial / whole:.1%}", whole / shared, together / alone])


def main() -> None:
    names, threads = chosen_rows(__doc__, FILES), torch.get_num_threads()
    columns = ["File", "Serial share", f"Most gain from {MANY} threads", "Two workers / one"]
    print_row(columns, header=True)
    for name in names:
        measure(name, threads)


if __name__ == "__main__":
    main()
