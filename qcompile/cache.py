"""A disk cache of built programs.

An entry's name covers the graph, its weights, the target, qcompile itself and its toolchain, so an
upgrade never finds an old entry.
 Entries are artifacts, so they appear atomically and carry a checksum;
any that cannot be read is built again. The cache is an aid only, so failing to write to it is no
error.
"""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path

from qcompile.compilers import toolchain_of
from qcompile.errors import ArtifactError, InputError
from qcompile.exporter.captured import Captured
from qcompile.files import replacing
from qcompile.ir.digest import digest
from qcompile.report import Report
from qcompile.runtime import artifact
from qcompile.runtime.manifest import Contents
from qcompile.runtime.program import Program
from qcompile.signature import Signature, Structure, TensorSpec
from qcompile.targets import Target

MOST_BYTES = 4 << 30


def _folder() -> Path | None:
    chosen = os.environ.get("QCOMPILE_CACHE_DIR")
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qcompile"
    return Path(chosen) if chosen else None


def is_on() -> bool:
    return _folder() is not None


@cache
def _compiler_digest() -> bytes:
    state = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".cuh", ".h"):
            state.update(path.read_bytes())
    for package in ("apache-tvm", "numpy", "torch"):
        with suppress(metadata.PackageNotFoundError):  # ONNX models need no torch
            state.update(metadata.version(package).encode())
    return state.digest()


def key_of(captured: Captured, target: Target) -> str:
    rest = repr((target, toolchain_of(target), captured.signature.output_buffers)).encode()
    return hashlib.sha256(_compiler_digest() + digest(captured.graph) + rest).hexdigest()


def load(key: str, target: Target) -> tuple[Program, Report] | None:
    if (folder := _folder()) is None:
        return None
    path = folder / f"{key}.entry"
    try:
        contents = artifact.read(path)
    except ArtifactError:
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by last use
    is_for_key = contents.signature.names == (key,)
    return (replace(contents.program, target=target), contents.report) if is_for_key else None


def store(key: str, program: Program, signature: Signature, report: Report) -> None:
    if (folder := _folder()) is None:
        return
    # Only the buffers are described: the rest of a signature is not in the key.
    buffers = (TensorSpec("", dtype, (), ()) for dtype, _ in signature.output_buffers)
    bare = Signature((key,), (), (), Structure(), tuple(buffers))
    with suppress(OSError, InputError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # entries are native code
        with replacing(folder / f"{key}.entry") as file:
            file.writelines(artifact.encode(Contents(program, bare, report)))
        _evict(folder)


def _evict(folder: Path) -> None:
    """Drafts count too, so that those of killed writers go in the end."""
    files = [
        (path.stat(), path)
        for suffix in ("entry", "draft")
        for path in folder.glob(f"{'[0-9a-f]' * 64}*.{suffix}")
    ]
    used = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        used += status.st_size
        if used > MOST_BYTES:
            path.unlink(missing_ok=True)
