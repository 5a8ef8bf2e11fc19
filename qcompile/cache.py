"""A disk cache of built programs.

An entry's name covers the graph, its weights, the target and the compiler itself, so an upgrade
never finds an old entry. Entries appear atomically and carry a checksum; any that cannot be read
is built again. The cache is an aid only, so failing to write to it is no error.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np

from qcompile.exporter.captured import Captured
from qcompile.ir import build
from qcompile.report import Chain, Kernel, Report
from qcompile.runtime.frame import Failure, Layout
from qcompile.runtime.memory import aligned_bytes
from qcompile.runtime.program import Program
from qcompile.targets import Target

MOST_BYTES = 4 << 30
_DIGEST_BYTES = 32


def _folder() -> Path | None:
    chosen = os.environ.get("QCOMPILE_CACHE_DIR")
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qcompile"
    return Path(chosen) if chosen else None


@cache
def _compiler_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".c"):
            digest.update(path.read_bytes())
    for package in ("apache-tvm", "numpy", "torch"):
        digest.update(metadata.version(package).encode())
    return digest.digest()


def key_of(captured: Captured, target: Target) -> str:
    graph, digest = captured.graph, hashlib.sha256(_compiler_digest())
    number = {node: at for at, node in enumerate(dict.fromkeys([*graph.inputs, *graph.nodes]))}
    for node in number:
        known = build.value_of(node)
        op = node.op if known is None else None
        digest.update(repr((op, node.type, node.origin, [number[x] for x in node.inputs])).encode())
        if known is not None:
            digest.update(np.ascontiguousarray(known).reshape(-1).view(np.uint8).data)
    sizes = (
        graph.given_sizes,
        graph.size_outputs,
        graph.conditions,
        [(s, s.interval, n) for s, n in graph.hints.items()],
    )
    roots = [number[node] for node in graph.roots], [symbol for symbol, _ in graph.measured_sizes]
    digest.update(repr((target, sizes, roots, captured.signature.output_buffers)).encode())
    return digest.hexdigest()


def load(key: str, target: Target) -> tuple[Program, Report] | None:
    if (folder := _folder()) is None:
        return None
    path = folder / f"{key}.entry"
    try:
        with path.open("rb") as file:
            expected = file.read(_DIGEST_BYTES)
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(key.encode()))
            if digest.digest() != expected:
                return None
            file.seek(_DIGEST_BYTES)
            header = json.loads(file.readline())
            library, weights = file.read(header["library"]), aligned_bytes(header["weights"])
            file.readinto(weights.data)
    except OSError:
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by last use
    layout, report = header["layout"], header["report"]
    layout |= {
        "symbols": tuple(layout["symbols"]),
        "output_shapes": tuple(map(tuple, layout["output_shapes"])),
    }
    failures = tuple(Failure(**failure) for failure in header["failures"])
    folded, unfolded = (
        [Chain(**chain | {"ops": tuple(chain["ops"])}) for chain in report[kind]]
        for kind in ("folded", "unfolded")
    )
    kernels = [Kernel(**kernel) for kernel in report["kernels"]]
    return Program(target, library, weights, Layout(**layout), failures), Report(
        folded, unfolded, kernels, report["arena_bytes"]
    )


def store(key: str, program: Program, report: Report) -> None:
    if (folder := _folder()) is None:
        return
    header = {
        "library": len(program.library),
        "weights": program.weights.size,
        "layout": asdict(program.layout),
        "failures": list(map(asdict, program.failures)),
        "report": asdict(report),
    }
    parts: list[bytes | memoryview] = [
        json.dumps(header).encode() + b"\n",
        program.library,
        program.weights.data,
    ]
    digest = hashlib.sha256(key.encode())
    for part in parts:
        digest.update(part)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)  # entries are native code
        handle, draft = tempfile.mkstemp(".draft", key, folder)
        try:
            with open(handle, "wb") as file:
                file.writelines([digest.digest(), *parts])
            os.replace(draft, folder / f"{key}.entry")
        finally:
            Path(draft).unlink(missing_ok=True)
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
