"""Reads the machine code of a model that was compiled for `cuda`."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import programs

needs_nvcc = programs.needs("nvcc")


@dataclass(frozen=True)
class MachineCode:
    """Of one kernel, for one architecture."""

    text: str
    registers: int
    spilled_bytes: int

    def count(self, instruction):
        return len(re.findall(rf"\s{instruction}", self.text))


def cuobjdump(compiled, *flags):
    programs.require("cuobjdump", "nvdisasm")
    environment = os.environ | {"PATH": programs.WITH_NVIDIA_TOOLS}
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        Path(library.name).write_bytes(compiled.entry.program.library)
        command = ["cuobjdump", *flags, library.name]
        return subprocess.check_output(command, env=environment, text=True)


def machine_code(compiled):
    """Of each kernel for sm_80, and then of each for sm_90."""
    kernels = []
    for architecture in ("sm_80", "sm_90"):
        text = cuobjdump(compiled, "-res-usage", "-sass", "-arch", architecture)
        usage = re.findall(r"Function kernel_(\d+):\s+REG:(\d+) STACK:(\d+) .*LOCAL:(\d+)", text)
        bodies = dict(re.findall(r"Function : kernel_(\d+)(.*?)(?=Function : |\Z)", text, re.S))
        for number, registers, stack, local in sorted(usage, key=lambda row: int(row[0])):
            kernels.append(MachineCode(bodies[number], int(registers), int(stack) + int(local)))
    assert kernels
    return kernels
