"""What each optional route buys on a real model: prints a table in docs/benchmarks.md."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from timeit import timeit
from typing import Any
from unittest import mock

import numpy as np

import qcompile
from benchmarks.onnx_files import FILES, in_qdq_form
from benchmarks.timing import chosen_rows, print_row
from qcompile.lowering.cpu import products
from qcompile.targets import find_target

TURNS = 200
Case = tuple[Any, Sequence[Any]]


MODELS: dict[str, Callable[[], Case]] = {
    **{name: cache(make) for name, make in FILES.items()},
    "mobilenetv2, 7 bits": partial(in_qdq_form, "mobilenetv2", reduce_range=True),
    "minilm-512, QDQ": partial(in_qdq_form, "minilm-512"),
}
# The method that turns each route off, and what it must then give.
SWITCHES = {
    "Winograd": (products.WinogradRoute, "accepts", False),
    "Clipped bytes": (products.ClippedRoute, "accepts", False),
    "Paired bytes": (products.PairedRoute, "accepts", False),
    "Depthwise tiles": (products.DepthwiseTilesRoute, "accepts", False),
    "Two activations": (products.CentredRoute, "accepts", False),
}
ROWS = {
    f"{route} | {model} | {target}": (route, model, target)
    for route, model, target in [
        ("Winograd", "resnet50", "x86-avxvnni"),
        ("Winograd", "resnet50", "x86-avx2"),
        ("Clipped bytes", "resnet50", "x86-avx2"),
        ("Clipped bytes", "minilm-1x128", "x86-avx2"),
        ("Paired bytes", "mobilenetv2, 7 bits", "x86-avx512"),
        ("Depthwise tiles", "mobilenetv2", "x86-avx512vbmi"),
        ("Two activations", "minilm-512, QDQ", "x86-avx512vbmi"),
    ]
    if not find_target(target).missing_here()
}


def measure(name: str) -> None:
    route, model, target = ROWS[name]
    (source, inputs), (owner, method, off) = MODELS[model](), SWITCHES[route]
    models = {"with": qcompile.compile(source, inputs, target)}
    with mock.patch.object(owner, method, return_value=off):
        models["without"] = qcompile.compile(source, inputs, target)
    if models["with"].report.kernels == models["without"].report.kernels:
        print_row([name, "not used", "", "", ""])
        return
    # Call by call, since the machine's speed drifts by more than a route gains.
    calls = [partial(x, *inputs) for x in models.values()]
    times = 1e3 * np.array([[timeit(call, number=1) for call in calls] for _ in range(TURNS)])
    sizes = [x.entry.program.weight_bytes for x in models.values()]
    print_row(
        [name, *np.median(times, 0), np.median(times[:, 1] / times[:, 0]), sizes[0] / sizes[1]]
    )


def main() -> None:
    names = chosen_rows(__doc__, ROWS)
    print_row(["Route", "Model", "Target", "ms", "ms without", "Gain", "x weights"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
