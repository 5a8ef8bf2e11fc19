"""Generates object code with TVM, and links it into a shared library."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import tvm

from qcompile.errors import Error
from qcompile.lowering.progress import with_progress
from qcompile.runtime import frame
from qcompile.targets import Target


def find_compiler(target: Target) -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        if shutil.which(chosen[0]) is None:
            raise Error(
                f"qcompile needs a C compiler, but CC is {chosen[0]!r}, which does not exist"
            )
        return chosen
    is_native = target.machine == platform.machine()
    names = ["cc", "gcc", "clang"] if is_native else [f"{target.machine}-linux-gnu-gcc"]
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        raise Error(
            "qcompile needs a C compiler to link its kernels, and found none of "
            f"{', '.join(names)}. "
            "Install one (on Debian or Ubuntu: apt-get install gcc), or name it in CC."
        )
    return [found]


def generate(name: str, function: Any, target: Target) -> Any:
    """One module for each function: TVM's alias information holds only within a function."""
    options: dict[str, Any] = {
        "kind": "llvm",
        "mtriple": f"{target.machine}-linux-gnu",
        "mcpu": target.llvm_cpu,
    }
    llvm = tvm.target.Target({**options, "mattr": list(target.llvm_features)})
    function = function.with_attr({"global_symbol": name, "target": llvm, "tirx.noalias": True})
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule({name: function}), llvm)


def link(functions: Mapping[str, Any], target: Target) -> bytes:
    compiler = find_compiler(target)
    with tempfile.TemporaryDirectory(prefix="qcompile-") as temporary:
        folder = Path(temporary)

        def write_object(name: str) -> None:
            generate(name, functions[name], target).write_to_file(str(folder / f"{name}.o"), "o")

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            support = pool.submit(_support_objects, tuple(compiler))
            list(
                with_progress(pool.map(write_object, functions), len(functions), "generating code")
            )
            for name, code in support.result().items():
                (folder / name).write_bytes(code)
        objects = [*support.result(), *(f"{name}.o" for name in functions)]
        run(
            [
                *compiler,
                "-shared",
                "-s",
                "-Wl,-Bsymbolic",
                "-o",
                "model.so",
                *objects,
                "-lm",
                "-pthread",
            ],
            folder,
        )
        return (folder / "model.so").read_bytes()


@cache
def _support_objects(compiler: tuple[str, ...]) -> dict[str, bytes]:
    slots = [
        f"-D{x}={getattr(frame, x)}" for x in ("THREADS", "PARALLEL", "THREAD_NUMBER", "TIMERS")
    ]
    sources = ["launch.c", "pool.c"]
    with tempfile.TemporaryDirectory(prefix="qcompile-") as temporary:
        folder = Path(temporary)
        for name in sources:
            (folder / name).write_bytes(resources.files(__package__).joinpath(name).read_bytes())
        run([*compiler, "-O2", "-fPIC", *slots, "-c", *sources], folder)
        return {path.name: path.read_bytes() for path in sorted(folder.glob("*.o"))}


def run(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"the compiler {command[0]} failed:\n{result.stderr.strip()}")
