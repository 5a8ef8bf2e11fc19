"""Runs compilers, in a folder of their own."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from qcompile.errors import Error


@contextmanager
def build_folder(package: str, *sources: str) -> Iterator[Path]:
    """A temporary folder that holds these files of the package, side by side."""
    try:
        with tempfile.TemporaryDirectory(prefix="qcompile-") as temporary:
            for name in sources:
                Path(temporary, Path(name).name).write_bytes(
                    resources.files(package).joinpath(name).read_bytes()
                )
            yield Path(temporary)
    except OSError as error:
        raise Error(
            f"cannot build in the temporary folder (set TMPDIR for another): {error}"
        ) from error


def run(command: list[str], folder: Path) -> None:
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(f"the compiler {command[0]} failed:\n{result.stderr.strip()}")
