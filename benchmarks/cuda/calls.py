"""The host's time for a call: on the CPU, and for CUDA with launches that do nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import qcompile
from benchmarks.timing import chosen_rows, print_row, side_by_side
from qcompile.runtime.cuda import simulated

_CALLS = 100


def _layers(x: torch.Tensor) -> torch.Tensor:
    for _ in range(5):
        x = x.cumsum(1).flip(0) + 1
    return x


def _store(cache: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    cache[rows] = values
    return cache.sum(0)


_X, _ROWS = torch.ones(4, 8), torch.tensor([3, 0])
MODELS: dict[str, tuple[Callable[..., Any], tuple[torch.Tensor, ...]]] = {
    "one kernel": (torch.neg, (_X,)),
    "checked indices": (lambda x, rows: x[rows], (_X, _ROWS)),
    "a write in place": (_store, (_X.clone(), _ROWS, _X[:2])),
    "a graph of kernels": (_layers, (_X,)),
}


def _many(model: Any, inputs: list[Any]) -> None:
    for _ in range(_CALLS):
        model(*inputs)


def measure(name: str) -> None:
    function, tensors = MODELS[name]
    calls = {}
    for target in ("cpu", "cuda-sim"):
        compiled = qcompile.compile(function, tensors, target)
        for kind, inputs in ("tensors", tensors), ("arrays", [x.numpy() for x in tensors]):
            model = type(compiled)(*compiled.contents)
            model.defer_index_errors = True
            _many(model, list(inputs))  # this leaves a clear flag, which no kernel will now write
            if target == "cuda-sim":
                simulated.state_of(model.runner.library).skips_kernels = True
            calls[f"{target} {kind}"] = partial(_many, model, list(inputs))
    times = {who: 1e3 * x / _CALLS for who, x in side_by_side(calls, 15, 0.03).items()}
    pairs = [(times[f"cpu {kind}"], times[f"cuda-sim {kind}"]) for kind in ("tensors", "arrays")]
    print_row([name, *(x for cpu, cuda in pairs for x in (cpu, cuda, cuda / cpu))])


def main() -> None:
    names = chosen_rows(__doc__, MODELS)
    columns = [f"{kind}, {x}" for kind in ("Tensors", "Arrays") for x in ("CPU", "CUDA", "ratio")]
    print_row(["Microseconds", *columns], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
