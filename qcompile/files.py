"""Checks on the files that users name, and writing that leaves no half-written file."""

from __future__ import annotations

import ctypes
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from qcompile.errors import Error, InputError

_LFS_POINTER = b"version https://git-lfs"


_CLOSE_ON_EXEC = 1


def memory_file() -> int:
    """The descriptor of a new file that has a path under `/proc/self/fd`.

    Some builds of Python lack `os.memfd_create`, even where the C library has it.
    """
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if (
        create is None
        or not os.path.isdir("/proc/self/fd")
        or (descriptor := create(b"qcompile", _CLOSE_ON_EXEC)) < 0
    ):
        raise OSError("cannot make a file in memory")
    return descriptor


def existing_file(path: str | os.PathLike[str], error: type[Error] = InputError) -> Path:
    file = Path(path)
    if os.path.isdir(file):
        raise error(f"{str(file)!r} is a folder; name the model file in it")
    if not os.path.isfile(file):
        raise error(f"there is no file {str(file)!r}")
    refuse_lfs_pointer(file, error)
    return file


def refuse_lfs_pointer(file: Path, error: type[Error] = InputError) -> None:
    try:
        with file.open("rb") as opened:
            start = opened.read(len(_LFS_POINTER))
    except OSError as cause:
        raise error(f"cannot read {str(file)!r}: {cause.strerror}") from None
    if start == _LFS_POINTER:
        raise error(f"{str(file)!r} is a Git LFS pointer, not the file itself; run `git lfs pull`")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """What is written appears at `path` whole, or not at all."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f"{target.name[:64]}.{secrets.token_hex(4)}.draft"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {os.fspath(path)!r}: it is not a regular file")
        file = draft.open("xb")
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error
