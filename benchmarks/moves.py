"""Dequantize, move, quantize chains: prints the table in docs/benchmarks.md."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import onnx.parser
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import qcompile
from benchmarks import rivals
from benchmarks.timing import chosen_rows, print_row, side_by_side

STORED = (0.0213, 121)
RESULTS = {"same": STORED, "rescaled": (0.0147, 58)}
ops = torch.ops.quantized_decomposed


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    move: Callable[..., torch.Tensor]
    onnx: str  # the same move, from `real` and `index` to `moved`
    index: tuple[int, tuple[int, ...]] | None = None  # its limit and its shape
    by_channel: bool = False  # the codes have a scale for each place on axis 1

    @property
    def scales(self) -> torch.Tensor:
        return torch.linspace(0.002, 0.022, self.shape[1])

    def inputs(self) -> tuple[torch.Tensor, ...]:
        torch.manual_seed(0)
        codes = torch.randint(256, self.shape, dtype=torch.uint8)
        return (codes, torch.randint(*self.index)) if self.index else (codes,)

    def as_function(self, result: tuple[float, int]) -> Callable[..., torch.Tensor]:
        scales, zeros = self.scales, torch.full(self.shape[1:2], STORED[1])

        def chain(codes: torch.Tensor, *index: torch.Tensor) -> torch.Tensor:
            if self.by_channel:
                real = ops.dequantize_per_channel(codes, scales, zeros, 1, 0, 255, torch.uint8)
            else:
                real = ops.dequantize_per_tensor(codes, *STORED, 0, 255, torch.uint8)
            moved = self.move(real, *index)
            return ops.quantize_per_tensor(moved, *result, 0, 255, torch.uint8)

        return chain

    def as_onnx(self, result: tuple[float, int], shape: torch.Size) -> bytes:
        index = f", int64{list(self.index[1])} index" if self.index else ""
        scales = self.scales.tolist() if self.by_channel else [STORED[0]]
        size, zeros = [len(scales)] if self.by_channel else "", [STORED[1]] * len(scales)
        text = f"""<ir_version: 9, opset_import: ["": 19]>
            chain (uint8{list(self.shape)} codes{index}) => (uint8{list(shape)} result)
            <float{size} s = {{{str(scales)[1:-1]}}}, uint8{size} z = {{{str(zeros)[1:-1]}}},
             float t = {{{result[0]}}}, uint8 w = {{{result[1]}}}>
            {{ real = DequantizeLinear(codes, s, z) {self.onnx}
               result = QuantizeLinear(moved, t, w) }}"""
        return onnx.parser.parse_model(text).SerializeToString()


def _gather(axis: int, op: str = "Gather") -> str:
    return f"moved = {op}<axis = {axis}>(real, index)"


def _with_ints(op: str, values: list[int]) -> str:
    return f"ints = Constant<value_ints = {values}>() moved = {op}(real, ints)"


CASES = {
    "table rows": Case((30522, 384), lambda x, i: x[i], _gather(0), (30522, (4096,))),
    "channels": Case((8, 256, 56, 56), lambda x, i: x[:, i], _gather(1), (256, (128,))),
    "channels with their own scales": Case(
        (8, 256, 56, 56), lambda x, i: x[:, i], _gather(1), (256, (128,)), by_channel=True
    ),
    "beams": Case((8, 12, 512, 64), lambda x, i: x.index_select(0, i), _gather(0), (8, (8,))),
    "repeat": Case(
        (4, 32, 56, 56), lambda x: x.repeat(1, 4, 2, 2), _with_ints("Tile", [1, 4, 2, 2])
    ),
    "pad": Case(
        (4, 64, 110, 110), lambda x: F.pad(x, (1, 1, 1, 1)), _with_ints("Pad", [0, 0, 1, 1] * 2)
    ),
    "columns": Case((2048, 1024), lambda x, i: x[:, i], _gather(1), (1024, (1024,))),
    "elements": Case(
        (1024, 1024), lambda x, i: x.gather(1, i), _gather(1, "GatherElements"), (1024, (1024, 512))
    ),
    "pixel shuffle": Case(
        (1, 64, 180, 320),
        lambda x: F.pixel_shuffle(x, 2),
        'moved = DepthToSpace<blocksize = 2, mode = "CRD">(real)',
    ),
    "transpose": Case(
        (4, 96, 80, 80),
        lambda x: x.permute(0, 2, 3, 1).contiguous(),
        "moved = Transpose<perm = [0, 2, 3, 1]>(real)",
    ),
    "tiny": Case((2, 8, 4, 4), lambda x, i: x[:, i], _gather(1), (8, (2,))),
}


def measure(case: Case, result: tuple[float, int]) -> list[object]:
    chain, inputs = case.as_function(result), case.inputs()
    expected = chain(*inputs).contiguous()
    graph, arrays = case.as_onnx(result, expected.shape), [x.numpy() for x in inputs]
    peers = {
        "eager": lambda: chain(*inputs),
        "inductor": rivals.with_inductor(chain, inputs),
        "onnxruntime": rivals.with_onnxruntime(graph, arrays),
        "openvino": rivals.with_openvino(graph, arrays),
    }
    start = time.perf_counter()
    compiled = qcompile.compile(chain, inputs)
    compile_seconds = time.perf_counter() - start
    if not torch.equal(compiled(*inputs), expected):
        raise SystemExit("qcompile's result differs from eager's")
    times = side_by_side({**peers, "qcompile": lambda: compiled(*inputs), "copy": expected.clone})
    speed_up = min(times[name] for name in peers) / times["qcompile"]
    return [*times.values(), speed_up, times["qcompile"] / times["copy"], round(compile_seconds, 2)]


def main() -> None:
    names = chosen_rows(__doc__, CASES)
    qcompile.compile(torch.neg, (torch.ones(1),))  # loads torch.export and TVM
    contenders = ["Eager", "Inductor", "ONNX Runtime", "OpenVINO", "qcompile", "Copy"]
    print_row(["Chain", *contenders, "x fastest peer", "x copy", "Compile, s"], header=True)
    for name in names:
        for kind, result in RESULTS.items():
            if kind != "same" or not CASES[name].by_channel:
                print_row([f"{name}, {kind}", *measure(CASES[name], result)])


if __name__ == "__main__":
    main()
