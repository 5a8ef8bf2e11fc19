"""Finds the compilers that a build needs, and tells their versions."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from qcompile.errors import Error
from qcompile.host import processor
from qcompile.host.linking import triple


def c_compiler(machine: str) -> list[str]:
    """The start of its command line, as for the others. An `Error` says what is missing."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        if shutil.which(chosen[0]) is None:
            raise Error(
                f"qcompile needs a C compiler, but CC is {chosen[0]!r}, which does not exist"
            )
        return chosen
    is_native = machine == processor.machine()
    names = ["cc", "gcc", "clang"] if is_native else [f"{triple(machine)}-gcc"]
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        raise Error(
            "qcompile needs a C compiler to link its kernels, and found none of "
            f"{', '.join(names)}. "
            "Install one (on Debian or Ubuntu: apt-get install gcc), or name it in CC."
        )
    return [found]


def cpp_compiler() -> list[str]:
    found = shutil.which(os.environ.get("CXX") or "g++") or shutil.which("clang++")
    if found is None:
        raise Error("cuda-sim needs a C++ compiler; install g++, or name one in CXX")
    return [found]


def cuda_compiler() -> list[str]:
    home = os.environ.get("CUDA_HOME")
    found = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    if found is None:
        raise Error(
            "compiling for CUDA needs nvcc, which is missing; put it on PATH, or set CUDA_HOME"
        )
    return [found]


def versions(commands: Sequence[list[str]]) -> tuple[str, ...]:
    """Those of these compilers, and that of the C library."""
    return *(f"{command}: {_version(*command)}" for command in commands), *platform.libc_ver()


@cache
def _version(*command: str) -> str:
    with suppress(OSError):
        return repr(
            subprocess.run([*command, "--version"], capture_output=True, check=False).stdout
        )
    return ""
