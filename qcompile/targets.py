"""The processors that code can be generated for, and what this machine is."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from qcompile.errors import InputError, UnsupportedError

_AVX2 = ("avx2", "fma", "f16c", "bmi1", "bmi2", "movbe")
_AVX512 = ("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni")


@dataclass(frozen=True)
class Target:
    name: str
    machine: str  # as `platform.machine()` names it
    llvm_cpu: str
    llvm_features: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # what /proc/cpuinfo must list
    vector_bytes: int = 16

    @property
    def has_avx2(self) -> bool:
        return "avx2" in self.flags

    @property
    def is_arm(self) -> bool:
        return self.machine == "aarch64"

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    @property
    def is_simulated(self) -> bool:
        return self.name == "cuda-sim"

    def missing_here(self) -> list[str]:
        if self.machine != platform.machine():
            return [self.machine]
        return [flag for flag in self.flags if flag not in _host_flags()]


# Best first.
_TARGETS = (
    Target("x86-avx512vnni", "x86_64", "x86-64-v4", ("+avx512vnni",), _AVX2 + _AVX512, 32),
    Target("x86-avxvnni", "x86_64", "x86-64-v3", ("+avxvnni",), (*_AVX2, "avx_vnni"), 32),
    Target("x86-avx2", "x86_64", "x86-64-v3", (), _AVX2, 32),
    Target("arm-dotprod", "aarch64", "generic", ("+v8.2a", "+neon", "+dotprod"), ("asimddp",)),
    Target("generic", "x86_64", "x86-64"),
    Target("generic", "aarch64", "generic", ("+neon",)),
)
_CUDA = ("cuda", "cuda-sim")
TARGET_NAMES = list(dict.fromkeys(["cpu", *(target.name for target in _TARGETS), *_CUDA]))


@cache
def _host_flags() -> frozenset[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(next((x for x in lines if x.startswith(("flags", "Features"))), "").split())


def find_target(name: str) -> Target:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise UnsupportedError("qcompile runs on Linux, on x86-64 and 64-bit Arm")
    if name in _CUDA:  # the rest is for the host's part
        return replace(find_target("generic"), name=name)
    for target in _TARGETS:
        runs_here = not target.missing_here()
        if (name == "cpu" and runs_here) or (
            name == target.name and (runs_here or name != "generic")
        ):
            return target
    raise InputError(f"there is no target {name!r}; choose one of {', '.join(TARGET_NAMES)}")
