"""Runs an artifact through the C example: natively, or under qemu-user if it is for Arm."""

import functools
import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from qcompile.cli.options import INCLUDE_DIR
from tests.support import programs

SOURCE = Path(__file__).parents[2] / "examples" / "run_artifact.c"


def build(source, output, *flags, compiler="cc"):
    programs.require(compiler)
    common = ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{INCLUDE_DIR}"]
    subprocess.run(
        [compiler, *common, *flags, source, "-o", output, "-ldl", "-pthread"], check=True
    )


@functools.cache
def _folder(compiler):
    folder = tempfile.TemporaryDirectory()
    build(SOURCE, Path(folder.name) / "run_artifact", compiler=compiler)
    return folder


def call(*arguments, machine=None, emulator=()):
    is_native = machine in (None, platform.machine())
    programs.require(*[] if is_native else programs.ARM)
    if not is_native:
        emulator = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
    program = Path(_folder("cc" if is_native else programs.ARM_COMPILER).name) / "run_artifact"
    return subprocess.run([*emulator, program, *arguments], capture_output=True, text=True)


def run(compiled, *inputs, emulator=()):
    """For a model of one output."""
    (result,), files = compiled.entry.signature.outputs, []
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(f"{folder}/model.qcm")
        for at, (spec, x) in enumerate(zip(compiled.entry.signature.inputs, inputs, strict=True)):
            stored = np.asarray(x).transpose(spec.order)
            stored.tofile(f"{folder}/{at}")
            files.append(f"{'x'.join(map(str, stored.shape))}:{folder}/{at}")
        machine = compiled.entry.program.target.machine
        done = call(
            f"{folder}/model.qcm", *files, f"{folder}/out", machine=machine, emulator=emulator
        )
        assert done.returncode == 0, done.stderr
        shape = list(map(int, done.stdout.split()[1:]))
        stored = np.fromfile(f"{folder}/out", result.dtype).reshape(shape)
    return torch.from_numpy(stored.transpose(np.argsort(result.order)))
