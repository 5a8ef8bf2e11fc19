"""Runs a model that was compiled for Arm, under qemu-user."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from qcompile.runtime import frame

COMPILER = "aarch64-linux-gnu-gcc"
AVAILABLE = all(map(shutil.which, (COMPILER, "qemu-aarch64")))


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    slots = [
        f"-D{name}={getattr(frame, name)}" for name in ("GIVEN_SIZES", "WEIGHTS", "SIZES", "INPUTS")
    ]
    subprocess.run(
        [COMPILER, *slots, Path(__file__).with_suffix(".c"), "-o", "runner", "-ldl"],
        cwd=folder.name,
        check=True,
    )
    return folder


def run(compiled, x):
    """For a model of one input and one output."""
    folder, program = Path(_folder().name), compiled._program
    (given,), (result,) = compiled._signature.inputs, compiled._signature.outputs
    (folder / "model.so").write_bytes(program.library)
    program.weights.tofile(folder / "weights")
    x.permute(given.order).contiguous().numpy().tofile(folder / "input")
    sizes = [
        str(size) for size, dim in zip(x.shape, given.shape, strict=True) if isinstance(dim, str)
    ]
    subprocess.run(
        ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", "runner", *sizes],
        cwd=folder,
        check=True,
    )
    results = iter(np.fromfile(folder / "sizes", np.int64)[program.layout.results_slot :])
    shape = [next(results) if dim is None else dim for dim in program.layout.output_shapes[0]]
    stored = np.fromfile(folder / "output", result.dtype, np.prod(shape)).reshape(shape)
    return torch.from_numpy(stored.transpose(np.argsort(result.order)))
