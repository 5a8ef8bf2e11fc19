"""Generates CUDA source with TVM, and builds it with nvcc or, for the simulator, as C++."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import tvm

from qcompile.errors import UnsupportedError
from qcompile.host.building import build_folder, run
from qcompile.lowering.codegen.llvm import BASELINES, object_file
from qcompile.lowering.cuda.code import BLOCK_THREADS, DeviceLaunch
from qcompile.lowering.planning.kernel import Launch
from qcompile.runtime import frame
from qcompile.targets import Target

_HEADER_FOLDERS = ("lowering/cuda/include", "lowering/cuda/simulator")
_LONG_SOURCE = 16_000  # characters
_MOST_ARGUMENTS = 500  # they must fit 4 KiB
_KERNEL_LAUNCH = 2  # TVM's calling convention for a __global__ function
_SOURCE_ONLY, _environment = "TVM_COMPILE_FORCE_FALLBACK", threading.Lock()
_NVCC_FLAGS = (
    *("-O3", "--fmad=false", "--threads=2", "-w", "-Xcompiler=-fPIC", "-Xlinker=-Bsymbolic,-s"),
    # No kernel uses an instruction that sm_80 lacks, so one pass of the front end serves both.
    "-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]",
)
# Fortified longjmp refuses to jump between fibers. From C++17 on, <math.h> takes twice as long.
_SIMULATOR_FLAGS = (
    *("-O1", "-w", "-std=gnu++14", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-U_FORTIFY_SOURCE", "-pthread", "-include", "simulator.h", "-x", "c++"),
)
_SLOTS = "STATUS", "STREAM", "FLAG", "TIMERS", "SIZES", "WEIGHT_TABLE"
_NUMBERS = {name: getattr(frame, name) for name in _SLOTS}
_NUMBERS |= {"BLOCK_THREADS": BLOCK_THREADS, "MOST_ARGUMENTS": _MOST_ARGUMENTS}
_DEFINES = [f"-D{name}={value}" for name, value in _NUMBERS.items()]


@contextmanager
def _source_only() -> Iterator[None]:
    """Otherwise TVM would compile the source too, with fast math. It has no other switch."""
    with _environment:
        before = os.environ.get(_SOURCE_ONLY)
        os.environ[_SOURCE_ONLY] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_SOURCE_ONLY]
            else:
                os.environ[_SOURCE_ONLY] = before


def kernel_source(number: int, launch: Launch) -> str:
    assert isinstance(launch, DeviceLaunch)
    name, function = f"kernel_{number}", launch.function
    cuda = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    attributes = {"global_symbol": name, "target": cuda, "calling_conv": _KERNEL_LAUNCH}
    module = tvm.IRModule(
        {name: function.with_attr({**attributes, "tirx.kernel_launch_params": []})}
    )
    with _source_only():
        text: str = tvm.get_global_func("target.build.cuda")(module, cuda).inspect_source()
    definition = text[text.rindex(f"void {name}(") :]
    # Without the second bound, ptxas may spill a register to fit another block.
    mark = "LONG_KERNEL " * (launch.shared_bytes > 0 and len(definition) > _LONG_SOURCE)
    bounds = f"__launch_bounds__(BLOCK_THREADS, {launch.resident_blocks})"
    return f'extern "C" __global__ {bounds} {mark}{definition}'


def source_of(launches: Sequence[Launch]) -> str:
    parts, rows = ['#include "device.cuh"'], []
    for number, launch in enumerate(launches):
        assert isinstance(launch, DeviceLaunch)
        if (count := len(launch.arguments)) > _MOST_ARGUMENTS:
            raise UnsupportedError(
                f"a CUDA kernel may read at most {_MOST_ARGUMENTS} tensors and sizes"
            )
        parts.append(kernel_source(number, launch))
        values = ", ".join(f"values[{at}]" for at in range(count))
        rows.append(f"  {{ENTRY(kernel_{number}, {values}), {count}, {launch.shared_bytes}}},")
    return "\n".join([*parts, "const Kernel kernels[] = {", *rows, "  {}};", ""])


def _folder() -> AbstractContextManager[Path]:
    package = resources.files("qcompile")
    headers = (f"{name}/{x.name}" for name in _HEADER_FOLDERS for x in (package / name).iterdir())
    return build_folder("qcompile", *headers, "host/support/launch_list.h")


@cache
def _simulator(*compiler: str) -> bytes:
    """Its object file. It takes longer to compile than most models' kernels do."""
    with _folder() as folder:
        run([*compiler, *_SIMULATOR_FLAGS, *_DEFINES, "-c", "launch.cuh", "-o", "all.o"], folder)
        return (folder / "all.o").read_bytes()


def link(
    compiler: list[str],
    host_functions: Mapping[str, Any],
    launches: Sequence[Launch],
    target: Target,
) -> bytes:
    with _folder() as folder:
        for name, function in host_functions.items():
            code = object_file({name: function}, BASELINES[target.machine])
            (folder / f"{name}.o").write_bytes(code)
        source = source_of(launches)
        if target.is_simulated:
            (folder / "simulator.o").write_bytes(_simulator(*compiler))
            words = [
                *_SIMULATOR_FLAGS,
                "model.cu",
                "-x",
                "none",
                "simulator.o",
                "-Wl,-Bsymbolic,-s",
            ]
        else:
            source, words = source + '#include "launch.cuh"\n', [*_NVCC_FLAGS, "model.cu"]
        (folder / "model.cu").write_text(source)
        objects = (f"{name}.o" for name in host_functions)
        run([*compiler, *_DEFINES, *words, *objects, "-shared", "-o", "model.so"], folder)
        return (folder / "model.so").read_bytes()
