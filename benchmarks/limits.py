"""Each model's share of this machine's peak: prints a table in docs/benchmarks.md.

With one row chosen, it also lists that model's slowest kernels.
"""

import ctypes
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import qcompile
from benchmarks.onnx_files import FILES, FOLDER
from benchmarks.timing import Call, chosen_rows, print_row, side_by_side
from qcompile.host import support
from qcompile.ir.types import I16, I32, U8
from qcompile.lowering.codegen.llvm import LlvmCode, object_file
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.isa import instruction_set_for
from qcompile.lowering.cpu.isa.record import InstructionSet, Matrix, MatrixUnit, Microkernel
from qcompile.runtime.memory import aligned_bytes
from qcompile.runtime.timing import time_model
from qcompile.targets import find_target

# Enough sums to hide an instruction's latency, and few enough for 16 registers.
SUMS, TURNS, SLOWEST = 12, 10_000_000, 15
POOL = ThreadPoolExecutor()
Step = Callable[[Value, Value, Value], Value]


def multiplier(isa: InstructionSet, kernel: Microkernel, step: Step) -> tuple[Call, int]:
    """A call in which every thread multiplies within its registers, and its count of multiplies."""
    code, lanes = LlvmCode(), kernel.m * kernel.n
    memory = code.memory_at(code.integer_parameter())
    weights, *first = (memory.load(64 * at, kernel.sums, lanes) for at in range(SUMS + 1))
    totals = [Variable(code, x) for x in first]
    with code.loop(TURNS):
        for total in totals:  # a sum is its own data, so that no product can leave the loop
            data = total.get().bits_as(kernel.data)
            total.set(step(total.get(), data, weights.bits_as(kernel.weights)))
    for at, total in enumerate(totals):
        memory.store(64 * at, total.get())
    return on_every_thread(code, isa, str(kernel.data), TURNS * SUMS * lanes * kernel.k)


def on_every_thread(code: LlvmCode, isa: InstructionSet, name: str, count: int) -> tuple[Call, int]:
    path, threads = Path(FOLDER.name) / f"{name}.o", torch.get_num_threads()
    path.write_bytes(object_file({"multiply": code.function()}, isa.processor))
    source = Path(support.__file__).with_name("amx.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", path.with_suffix(".so"), path, source], check=True
    )
    function, zeros = ctypes.CDLL(path.with_suffix(".so")).multiply, aligned_bytes(4096)
    zeros[:] = 0
    return lambda: list(POOL.map(function, [zeros.ctypes] * threads)), threads * count


def matrix_multiplier(isa: InstructionSet, kind: type[MatrixUnit]) -> tuple[Call, int]:
    """Its operands come from the first-level cache, which keeps up with it."""
    code, turns = LlvmCode(), TURNS // 20
    memory, unit = code.memory_at(code.integer_parameter()), kind(code, kind.ROWS, kind.ROW_BYTES)
    operands = [Matrix(memory, 1024 * at, kind.ROW_BYTES) for at in range(4)]
    with code.loop(turns):
        unit.step(operands[:2], operands[2:], U8)
    code.extern("qcompile_release_matrices")
    return on_every_thread(code, isa, "unit", turns * 4 * kind.ROWS * kind.COLUMNS * kind.ROW_BYTES)


def byte_multiplier(isa: InstructionSet) -> tuple[Call, int]:
    """The fastest way to multiply bytes, even if it could saturate."""
    if isa.matrix_unit:
        return matrix_multiplier(isa, isa.matrix_unit)
    if isa.bytes or not (pairs := isa.byte_pairs):
        kernel = min([*isa.bytes, isa.wide], key=lambda x: x.cost)
        return multiplier(isa, kernel, kernel.step)
    return multiplier(
        isa, pairs.kernel, lambda sums, *x: (sums.bits_as(I16) + pairs.multiply(*x)).bits_as(I32)
    )


def measure(name: str, peaks: dict[str, tuple[Call, int]], lists_kernels: bool) -> None:
    path, arrays = FILES[name]()
    model = qcompile.compile(path, arrays)
    calls = {kind: call for kind, (call, _) in peaks.items()}
    times = side_by_side({"model": partial(model, *arrays), **calls})
    rates = {kind: count / times[kind] for kind, (_, count) in peaks.items()}
    kernels = model.report.kernels
    limits = [
        x.multiplies / rates["bytes" if x.arithmetic == "integer" else "floats"] for x in kernels
    ]
    speeds = (sum(x.multiplies for x in kernels) / times["model"], *rates.values())
    share = sum(limits) / times["model"]
    print_row([name, times["model"], *(round(x / 1e6) for x in speeds), f"{share:.0%}"])
    if lists_kernels:
        print()
        print_row(["Kernel", "Schedule", "Result", "ms", "Share of peak"], header=True)
        rows = zip(time_model(model, arrays, 1).kernels, kernels, limits, strict=True)
        for seconds, kernel, limit in sorted(rows, key=lambda row: -row[0])[:SLOWEST]:
            cells = kernel.label, kernel.schedule, kernel.result, 1e3 * seconds
            print_row([*cells, f"{limit / seconds / 1e3:.0%}"])


def main() -> None:
    names, isa = chosen_rows(__doc__, FILES), instruction_set_for(find_target("cpu"))
    peaks = {"bytes": byte_multiplier(isa), "floats": multiplier(isa, isa.floats, isa.floats.step)}
    print_row(["File", "ms", "GMAC/s", "Peak, bytes", "Peak, floats", "Share of peak"], header=True)
    for name in names:
        measure(name, peaks, len(names) == 1)


if __name__ == "__main__":
    main()
