"""Loads native code."""

from __future__ import annotations

import ctypes
import tempfile
from _ctypes import dlclose
from contextlib import suppress
from itertools import count
from pathlib import Path

from qcompile.errors import ArtifactError
from qcompile.host.files import DESCRIPTORS, memory_file

_loads = count(1)


def load(code: bytes) -> ctypes.CDLL:
    """From memory if possible, since a machine may have no folder that allows execution."""
    with suppress(OSError), memory_file() as memory:
        memory.write(code)
        memory.flush()
        # The loader takes a path that it has seen for the same library, so each is spelled anew.
        spelling = f"{next(_loads):b}".replace("0", "//").replace("1", "/.")
        return ctypes.CDLL(f"{DESCRIPTORS}{spelling}/{memory.fileno()}")
    try:
        with tempfile.TemporaryDirectory(prefix="qcompile-") as folder:
            path = Path(folder) / "model.so"
            path.write_bytes(code)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise ArtifactError(
            f"cannot load compiled code: {error}. It needs glibc 2.28 or later (for CUDA, the "
            "builder's), and either /proc or a TMPDIR that allows execution."
        ) from None


def unload(library: ctypes.CDLL) -> None:
    dlclose(library._handle)  # noqa: SLF001 (ctypes documents it)


def has_cuda_driver() -> bool:
    """Opening the driver's library does not start CUDA, so the process may still fork."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
