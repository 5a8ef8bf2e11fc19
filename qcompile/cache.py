"""A disk cache of built programs, and of single kernels.

A program's name covers the graph, its weights, the target, qcompile itself and its toolchain, so an
upgrade never finds an old entry. Entries appear atomically and carry a checksum; any that cannot be
read is built again. The cache is an aid only, so failing to write to it is no error.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from qcompile.errors import ArtifactError, InputError
from qcompile.files import replacing
from qcompile.host.files import cache_home
from qcompile.runtime.executable import Build, Executable
from qcompile.runtime.format import artifact
from qcompile.runtime.format.artifact import Contents
from qcompile.signature import Signature, Structure, TensorSpec
from qcompile.targets import Target, toolchain_of

if TYPE_CHECKING:
    from qcompile.exporter.captured import Captured

_SHARE_OF_DISK = 4  # by default, the cache takes at most a quarter of the room that it could
_COARSEST_CLOCK_NS = 2 * 10**9
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_WRITTEN_LATER_BYTES = 32 << 20
_writers = WeakValueDictionary[str, threading.Thread]()


def _folder() -> Path | None:
    chosen = os.environ.get("QCOMPILE_CACHE_DIR")
    if chosen is None:
        return cache_home() / "qcompile"
    return Path(chosen) if chosen else None


def is_on() -> bool:
    return _folder() is not None


@cache
def _compiler_digest() -> bytes:
    state = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c", ".cuh", ".h"):
            state.update(path.read_bytes())
    for package in ("apache-tvm", "numpy", "onnx", "torch"):
        with suppress(metadata.PackageNotFoundError):  # ONNX models need no torch
            state.update(metadata.version(package).encode())
    return state.digest()


def key_of(captured: Captured, target: Target) -> str:
    from qcompile.ir.digest import digest  # a session that starts from the cache needs no IR

    rest = repr((target, toolchain_of(target), captured.signature.output_buffers)).encode()
    return hashlib.sha256(_compiler_digest() + digest(captured.graph) + rest).hexdigest()


def key_of_source(identity: bytes, *targets: Target) -> str:
    """For what follows from a source's bytes, and from any targets."""
    if not is_on():
        return ""
    rest = repr(("source", [(x, toolchain_of(x)) for x in targets])).encode()
    return hashlib.sha256(_compiler_digest() + identity + rest).hexdigest()


def stamps(files: Sequence[Path]) -> list[tuple[int, ...]]:
    """Any write changes a file's stamp, and no program can set it back."""
    found = (x.stat() for x in files)
    return [(x.st_ctime_ns, x.st_mtime_ns, x.st_size, x.st_dev, x.st_ino) for x in found]


def digest_of_files(files: Sequence[Path]) -> bytes:
    """Gigabytes take seconds to hash, so the answer is kept for as long as their stamps hold."""
    if not is_on():
        return b""
    now, before = time.time_ns(), stamps(files)
    key = key_of_source(repr(([str(x.resolve()) for x in files], before)).encode())
    if known := load_note(key):
        return bytes.fromhex(known)
    state = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            state.update(hashlib.file_digest(opened, "sha256").digest())
    # A write within one tick of a coarse clock would leave the same stamp.
    if all(now - stamp[0] > _COARSEST_CLOCK_NS for stamp in before) and stamps(files) == before:
        store_note(key, state.hexdigest())
    return state.digest()


def load(key: str, target: Target) -> Build | None:
    contents = load_model(key)
    if contents is None or (entry := contents.executable.first).signature.names != (key,):
        return None
    return Build(replace(entry.program, target=target), entry.report)


def store(key: str, signature: Signature, build: Build) -> None:
    # Only the buffers are described: the rest of a signature is not in the key.
    buffers = (TensorSpec("", dtype, (), ()) for dtype, _ in signature.output_buffers)
    bare = Signature((key,), (), (), Structure(), tuple(buffers))
    store_model(key, Contents(Executable.of(bare, [build])))


def load_model(key: str) -> Contents | None:
    if writer := _writers.get(key):
        writer.join()
    with suppress(ArtifactError):
        return artifact.read(path, mapped=True) if (path := _used(key)) else None
    return None


def store_model(key: str, contents: Contents) -> None:
    """A large one is written while the model runs. The process waits for that before it ends."""
    if (folder := _folder()) is None:
        return
    limit = _chosen_limit()

    def write() -> None:
        _write_to(folder, limit, {f"{key}.entry": artifact.encode(contents)})

    size = sum(
        x.program.weight_bytes for each in contents.executable.entries.values() for x in each.builds
    )
    if size < _WRITTEN_LATER_BYTES or contents.state:  # which a call would change
        write()
    else:
        _writers[key] = writer = threading.Thread(target=write, name="qcompile cache", daemon=False)
        writer.start()


def load_note(key: str) -> Any:
    """JSON data, or None."""
    return json.loads(text) if (text := _checked(_used(key))) else None


def store_note(key: str, data: Any) -> None:
    _write({f"{key}.entry": _with_checksum(json.dumps(data).encode())})


class Kernels:
    """The machine code of single kernels, which other models can use."""

    def __init__(self, target: Target) -> None:
        self._prefix = key_of_source(b"kernels", target).encode()

    def _key(self, name: bytes) -> str:
        return hashlib.sha256(self._prefix + name).hexdigest()

    def load(self, name: bytes) -> bytes | None:
        return _checked(_used(self._key(name), ".kernel"))

    def store(self, entries: Mapping[bytes, bytes]) -> None:
        if entries:
            _write({f"{self._key(name)}.kernel": _with_checksum(x) for name, x in entries.items()})


def _with_checksum(data: bytes) -> list[bytes]:
    return [hashlib.sha256(data).hexdigest().encode(), b" ", data]


def _checked(path: Path | None) -> bytes | None:
    with suppress(OSError):
        if path:
            checksum, _, data = path.read_bytes().partition(b" ")
            return data if checksum == _with_checksum(data)[0] else None
    return None


def _used(key: str, suffix: str = ".entry") -> Path | None:
    if (folder := _folder()) is None:
        return None
    with suppress(OSError):
        os.utime(folder / f"{key}{suffix}")  # eviction goes by last use
    return folder / f"{key}{suffix}"


def _write(files: Mapping[str, Sequence[artifact.Bytes]]) -> None:
    if (folder := _folder()) is not None:
        _write_to(folder, _chosen_limit(), files)


def _write_to(
    folder: Path, chosen: int | None, files: Mapping[str, Sequence[artifact.Bytes]]
) -> None:
    used = sum(len(x) for parts in files.values() for x in parts)
    with suppress(OSError, InputError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # entries are native code
        others = _files(folder, files)
        room = shutil.disk_usage(folder).free + sum(size for _, size in others)
        limit = room // _SHARE_OF_DISK if chosen is None else chosen
        if used > limit:
            return
        for name, parts in files.items():
            # A checksum finds what a power cut has damaged, so no write waits for the disk.
            with replacing(folder / name, syncs=False) as file:
                file.writelines(parts)
        for path, size in others:
            if (used := used + size) > limit:
                path.unlink(missing_ok=True)


def _chosen_limit() -> int | None:
    if not (text := os.environ.get("QCOMPILE_CACHE_LIMIT", "").strip()):
        return None
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMGT]?)I?B?", text.upper())):
        raise InputError(f"QCOMPILE_CACHE_LIMIT must be a size, such as 500M or 20G, not {text!r}")
    return int(float(found[1]) * _UNITS[found[2]])


def _files(folder: Path, skipped: Container[str]) -> list[tuple[Path, int]]:
    """With their sizes, the latest used first. Drafts count, so that those of killed writers go."""
    found = []
    for path in folder.glob(f"{'[0-9a-f]' * 64}*"):
        if path.suffix in (".entry", ".kernel", ".draft") and path.name not in skipped:
            with suppress(FileNotFoundError):  # another process may be evicting too
                found.append((path, path.stat()))
    return [(path, x.st_size) for path, x in sorted(found, key=lambda x: -x[1].st_mtime)]
