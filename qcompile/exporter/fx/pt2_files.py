"""Opens a file from `torch.export.save`, and names any other kind of file."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path, PurePosixPath

import torch
from torch.export import ExportedProgram

from qcompile.errors import InputError
from qcompile.exporter.fx.patches import without_logged_failures
from qcompile.files import existing_file, first_bytes, kind_of
from qcompile.report import printable

_ZIP_MAGIC = b"PK\x03\x04"
_PROGRAMS = ("models/*.json", "serialized_exported_program.json")
# By a member that tells them apart. The first that fits holds.
_ARCHIVES = {
    "aotinductor/*/*": "a package from AOTInductor, which holds machine code but no graph",
    "constants.pkl": "a TorchScript model",
    "data.pkl": "a file from torch.save, such as a state_dict",
    "*.npy": "NumPy's .npz file of arrays",
    "*": "a zip archive of other files",
}


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    name = repr(os.fspath(path))
    if kind := _other_kind(existing_file(path)):
        raise InputError(f"{name} is {kind}, not a whole .pt2 file from torch.export.save")
    try:
        with without_logged_failures(), open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        # PyTorch's last error may only point to its log.
        first = (
            error if "warnings above" not in str(error) else "it is damaged, or of a newer PyTorch"
        )
        raise InputError(printable(f"PyTorch cannot load {name}: {first}")) from error


def _other_kind(file: Path) -> str | None:
    if not (start := first_bytes(file)).startswith(_ZIP_MAGIC):
        return kind_of(start) or "of another format, such as ONNX"
    try:
        with zipfile.ZipFile(file) as archive:
            members = list(map(PurePosixPath, archive.namelist()))
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return "a zip archive that is cut short or damaged"

    def holds(pattern: str) -> bool:
        return any(x.match(pattern) for x in members)

    if any(map(holds, _PROGRAMS)):
        return None
    return next((kind for pattern, kind in _ARCHIVES.items() if holds(pattern)), "empty")
