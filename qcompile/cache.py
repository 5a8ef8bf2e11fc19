"""A disk cache of built programs.

An entry's name covers the graph, its weights, the target, qcompile itself and its toolchain, so an
upgrade never finds an old entry. Entries appear atomically and carry a checksum; any that cannot be
read is built again. The cache is an aid only, so failing to write to it is no error.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    with suppress(ArtifactError):
        return artifact.read(path, mapped=True) if (path := _used(key)) else None
    return None


def store_model(key: str, contents: Contents) -> None:
    if is_on():
        _write(key, artifact.encode(contents))


def load_note(key: str) -> Any:
    """JSON data, or None."""
    with suppress(OSError):
        if path := _used(key):
            checksum, _, text = path.read_bytes().partition(b" ")
            return json.loads(text) if checksum == _checksum(text) else None
    return None


def store_note(key: str, data: Any) -> None:
    text = json.dumps(data).encode()
    _write(key, [_checksum(text), b" ", text])


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _used(key: str) -> Path | None:
    if (folder := _folder()) is None:
        return None
    with suppress(OSError):
        os.utime(folder / f"{key}.entry")  # eviction goes by last use
    return folder / f"{key}.entry"


def _write(key: str, parts: Sequence[artifact.Bytes]) -> None:
    if (folder := _folder()) is None:
        return
    chosen, entry = _chosen_limit(), folder / f"{key}.entry"
    with suppress(OSError, InputError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # entries are native code
        others = _files(folder, entry)
        room = shutil.disk_usage(folder).free + sum(size for _, size in others)
        limit, used = room // _SHARE_OF_DISK if chosen is None else chosen, sum(map(len, parts))
        if used > limit:
            return
        with replacing(entry) as file:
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


def _files(folder: Path, skipped: Path) -> list[tuple[Path, int]]:
    """With their sizes, the latest used first. Drafts count, so that those of killed writers go."""
    found = []
    for path in folder.glob(f"{'[0-9a-f]' * 64}*"):
        if path.suffix in (".entry", ".draft") and path != skipped:
            with suppress(FileNotFoundError):  # another process may be evicting too
                found.append((path, path.stat()))
    return [(path, x.st_size) for path, x in sorted(found, key=lambda x: -x[1].st_mtime)]
