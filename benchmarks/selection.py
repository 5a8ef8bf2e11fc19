"""Top-k: prints the table in docs/benchmarks.md."""

import onnx.parser
import torch

import qcompile
from benchmarks import rivals
from benchmarks.timing import chosen_rows, print_row, side_by_side

# Rows, their length, and how many of each to keep.
CASES = {
    "vocabulary": (1, 150_000, 50),
    "classes": (256, 1000, 5),
    "boxes": (1, 25_200, 300),
    "experts": (2048, 64, 8),
}


def as_onnx(rows: int, length: int, count: int) -> bytes:
    text = f"""<ir_version: 9, opset_import: ["": 19]>
        best (float[{rows}, {length}] x) => (float[{rows}, {count}] y, int64[{rows}, {count}] at)
        <int64[1] k = {{{count}}}> {{ y, at = TopK(x, k) }}"""
    return onnx.parser.parse_model(text).SerializeToString()


def measure(rows: int, length: int, count: int) -> list[float]:
    x = torch.randn(rows, length, generator=torch.Generator().manual_seed(0))
    compiled = qcompile.compile(lambda x: x.topk(count), (x,))
    assert torch.equal(compiled(x).values, x.topk(count).values)
    calls = {
        "qcompile": lambda: compiled(x),
        "eager": lambda: x.topk(count),
        "runtime": rivals.with_onnxruntime(as_onnx(rows, length, count), [x.numpy()]),
    }
    ours, *theirs = side_by_side(calls).values()
    return [ours, *theirs, min(theirs) / ours]


if __name__ == "__main__":
    names = chosen_rows(__doc__, CASES)
    print_row(["Work", "qcompile", "Eager", "ONNX Runtime", "x faster peer"], header=True)
    for name in names:
        rows, length, count = CASES[name]
        print_row([f"{name}: {count} of {rows} x {length}", *measure(rows, length, count)])
