"""Checks on the files that users name, and writing that leaves no half-written file."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from qcompile.errors import Error, InputError

ARTIFACT_MAGIC = b"\x89QCM\r\n\x1a\n"
_LFS_POINTER = b"version https://git-lfs"
_START_BYTES = 512
_KINDS = {
    rb"\Z": "empty, perhaps from a truncated download",
    re.escape(ARTIFACT_MAGIC): "a qcompile artifact, which holds native code",
    rb"GGUF": "a GGUF file",
    rb".{5}\0\0\0\{\s*\"": "a safetensors file, which holds weights but no graph",
    rb"PK\x03\x04.{26}[^\0]*?\.npy": "NumPy's .npz file of arrays",
    rb"PK\x03\x04.{26}[^\0]*?/data\.pkl": "a file from torch.save, such as a state_dict",
    rb"PK\x03\x04": "a zip archive, as a .pt2 file and TorchScript are",
    rb"\x93NUMPY": "NumPy's .npy file of an array",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb".{4}ORTM": "a model in ONNX Runtime's own .ort format",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb".{4}ET\d\d": "an ExecuTorch program",
    rb"\x89HDF": "an HDF5 file, as Keras writes",
    rb"\x1f\x8b": "compressed with gzip",
    rb".{257}ustar": "a tar archive",
    rb"\x7fELF": "a program or a shared library",
    rb"(?i)\s*<(!doctype html|html)": "a web page",
    rb"\s*<\?xml": "an XML file, as OpenVINO's models are",
    rb"\s*<?\s*ir_version\s*:": "an ONNX model in text form",
    rb"\s*[{\[]\s*[\"{\[]": "a JSON file",
}
_read = ContextVar[list[Path] | None]("read", default=None)


def kind_of(start: bytes) -> str | None:
    """What a file is, by its first bytes, in words that follow "is". Binary ONNX has no mark."""
    start = start[:_START_BYTES]
    return next((kind for mark, kind in _KINDS.items() if re.match(mark, start, re.S)), None)


def has_suffix(path: str | os.PathLike[str], suffix: str) -> bool:
    return Path(path).suffix.lower() == suffix


def _path(given: Any, error: type[Error]) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise error(f"a path is needed, not {given!r:.60}")
    return Path(given)


def existing_file(path: str | os.PathLike[str], error: type[Error] = InputError) -> Path:
    file = _path(path, error)
    if os.path.isdir(file):
        raise error(f"{str(file)!r} is a folder; name the model file in it")
    if not os.path.isfile(file):
        raise error(f"there is no file {str(file)!r}")
    refuse_lfs_pointer(file, error)
    return file


def first_bytes(file: Path, error: type[Error] = InputError) -> bytes:
    """Enough for `kind_of`. Every file of the user's is first read through here."""
    if (read := _read.get()) is not None and file not in read:
        read.append(file)
    try:
        with file.open("rb") as opened:
            return opened.read(_START_BYTES)
    except OSError as cause:
        raise error(f"cannot read {str(file)!r}: {cause.strerror}") from None


def refuse_lfs_pointer(file: Path, error: type[Error] = InputError) -> None:
    if first_bytes(file, error).startswith(_LFS_POINTER):
        raise error(f"{str(file)!r} is a Git LFS pointer, not the file itself; run `git lfs pull`")


@contextmanager
def sparing_what_is_read() -> Iterator[None]:
    """Within the block, `replacing` refuses each file that has been read, by any of its names."""
    token = _read.set([])
    try:
        yield
    finally:
        _read.reset(token)


def refuse_replacing(path: str | os.PathLike[str]) -> None:
    for file in _read.get() or ():
        with suppress(OSError):
            if file.samefile(path):
                raise InputError(
                    f"the output {os.fspath(path)!r} would replace a file that is being read"
                )


@contextmanager
def replacing(path: str | os.PathLike[str], *, syncs: bool = True) -> Iterator[BinaryIO]:
    """What is written appears at `path` whole, or not at all."""
    refuse_replacing(_path(path, InputError))
    target = Path(os.path.realpath(path))
    draft = target.parent / f"{target.name[:64]}.{secrets.token_hex(4)}.draft"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
        file = draft.open("xb")
        try:
            with file:
                yield file
                if syncs:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error
