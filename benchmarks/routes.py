"""What each optional route buys on a real model: prints a table in docs/benchmarks.md."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from unittest import mock

import qcompile
from benchmarks import networks
from benchmarks.onnx_files import FILES
from benchmarks.timing import chosen_rows, print_row, side_by_side
from examples import classify_photos as vision
from qcompile.lowering.cpu import products
from qcompile.targets import find_target

Case = tuple[Any, Sequence[Any]]


def in_pt2e(name: str) -> Case:
    model, batches = networks.NETWORKS[name]()
    return vision.quantized(model, batches), batches[0]


MODELS: dict[str, Callable[[], Case]] = {
    **{name: cache(make) for name, make in FILES.items()},
    "minilm-128, PT2E": partial(in_pt2e, "minilm-128"),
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
        ("Clipped bytes", "minilm-1x128", "x86-avx2"),
        ("Paired bytes", "mobilenetv2", "x86-avx2"),
        ("Depthwise tiles", "mobilenetv2", "x86-avx512vbmi"),
        ("Two activations", "minilm-128, PT2E", "x86-avx512vbmi"),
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
    times = side_by_side({key: partial(x, *inputs) for key, x in models.items()}, rounds=15)
    sizes = [x.entry.program.weight_bytes for x in models.values()]
    print_row([name, *times.values(), times["without"] / times["with"], sizes[0] / sizes[1]])


def main() -> None:
    names = chosen_rows(__doc__, ROWS)
    print_row(["Route", "Model", "Target", "ms", "ms without", "Gain", "x weights"], header=True)
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
