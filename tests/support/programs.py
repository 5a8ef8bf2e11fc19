"""Skips a test that needs a program which is not installed, and says which."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest

ARM_COMPILER = "aarch64-linux-gnu-gcc"
ARM = (ARM_COMPILER, "qemu-aarch64")
# NVIDIA's wheels keep their programs out of the usual path.
_IN_WHEELS = sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin"))
WITH_NVIDIA_TOOLS = os.pathsep.join([*map(str, _IN_WHEELS), os.environ.get("PATH", "")])


def missing(*names):
    return [name for name in names if not shutil.which(name, path=WITH_NVIDIA_TOOLS)]


def _reason(names):
    return f"needs {' and '.join(missing(*names))}"


def needs(*names):
    """A mark for a test or for one of its parameters."""
    return pytest.mark.skipif(bool(missing(*names)), reason=_reason(names))


def require(*names):
    """Within a test or a fixture."""
    if missing(*names):
        pytest.skip(_reason(names))


ARM_TARGET = pytest.param("arm-dotprod", marks=needs(*ARM))
