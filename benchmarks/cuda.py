"""CUDA kernels beside a device copy and `torch._int_mm`. Needs a GPU and nvcc."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import qcompile
from benchmarks.timing import Call, chosen_rows, print_row

_OPS = torch.ops.quantized_decomposed
_CALLS_IN_A_ROUND = 50


class Row(NamedTuple):
    model: Callable[..., torch.Tensor]
    inputs: tuple[torch.Tensor, ...]
    peer: Callable[[torch.Tensor, torch.Tensor], Call]  # from the first input and the result
    goal: float


def _codes(*shape: int) -> torch.Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _real(x: torch.Tensor, scale: float) -> torch.Tensor:
    return _OPS.dequantize_per_tensor(x, scale, 0, -128, 127, torch.int8)


def _rounded(x: torch.Tensor, scale: float) -> torch.Tensor:
    return _OPS.quantize_per_tensor(x, scale, 0, -128, 127, torch.int8)


def move(function: Callable[..., torch.Tensor], scale: float, *inputs: torch.Tensor) -> Row:
    def model(x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        return _rounded(function(_real(x, 0.05), *rest), scale)

    return Row(model, inputs, lambda _, result: result.clone, 0.8)


def matmul(rows: int, depth: int, columns: int) -> Row:
    weights = _codes(columns, depth)

    def model(x: torch.Tensor) -> torch.Tensor:
        return F.linear(_real(x, 1.0), _real(weights, 1.0))

    def peer(x: torch.Tensor, _: torch.Tensor) -> Call:
        turned = weights.to(x.device).T
        return lambda: torch._int_mm(x, turned)

    return Row(model, (_codes(rows, depth),), peer, 1.0)


def gather(scale: float) -> Row:
    return move(lambda x, i: x[i], scale, _codes(100_000, 1024), torch.randint(100_000, (200_000,)))


def tile(scale: float) -> Row:
    return move(lambda x: x.repeat(2, 2), scale, _codes(8192, 8192))


ROWS: dict[str, Callable[[], Row]] = {
    "gather, same": lambda: gather(0.05),
    "gather, rescaled": lambda: gather(0.07),
    "tile, same": lambda: tile(0.05),
    "tile, rescaled": lambda: tile(0.07),
    "matmul 4096 x 4096 x 4096": lambda: matmul(4096, 4096, 4096),
    "matmul 512 x 768 x 3072": lambda: matmul(512, 768, 3072),
}


def milliseconds(call: Call) -> float:
    """By the GPU's own clock; the first round warms up."""
    times = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(_CALLS_IN_A_ROUND):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / _CALLS_IN_A_ROUND)
    return statistics.median(times[1:])


def measure(name: str) -> None:
    row = ROWS[name]()
    compiled = qcompile.compile(row.model, row.inputs, "cuda")
    compiled.defer_index_errors = True
    inputs = [x.cuda() for x in row.inputs]
    result = compiled(*inputs)
    torch.testing.assert_close(result.cpu(), row.model(*row.inputs), rtol=0, atol=0)
    ours, theirs = (
        milliseconds(lambda: compiled(*inputs)),
        milliseconds(row.peer(inputs[0], result)),
    )
    print_row([name, ours, theirs, theirs / ours, row.goal])


def main() -> None:
    names = chosen_rows(__doc__, ROWS)
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and a build of PyTorch that can use it")
    print(torch.cuda.get_device_name())
    print_row(["Work", "qcompile, ms", "Copy or _int_mm, ms", "x peer", "Goal"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
