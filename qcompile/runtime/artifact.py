"""Turns a model into the sections of a `.qcm` file, and back. `docs/artifacts.md` specifies it."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from qcompile.errors import ArtifactError
from qcompile.files import ARTIFACT_MAGIC, existing_file, first_bytes, has_suffix, kind_of
from qcompile.report import Report
from qcompile.runtime import container, frame, manifest
from qcompile.runtime.container import Bytes, Sections
from qcompile.runtime.manifest import Contents
from qcompile.runtime.memory import Array, aligned_bytes
from qcompile.runtime.program import Program
from qcompile.runtime.tensors import NumpyTensors, QuantizedArray, numpy_dtype
from qcompile.signature import Signature, SizeSpec, TensorSpec


def encode(contents: Contents, folders: Iterable[str] = ()) -> list[Bytes]:
    """The file, in parts. The weights are not copied. Source lines lose these folders."""
    builds = contents.builds or [(contents.program, contents.report)]
    version, signature = container.version_for(len(builds)), contents.signature
    state = b"".join(map(_stored_bytes, signature.state, contents.state))

    def sections(program: Program, report: Report) -> Sections:
        described = manifest.describe(program, signature, report)
        text = json.dumps({"format_version": version, **described}, allow_nan=False)
        for folder in sorted(folders, key=len, reverse=True):
            text = text.replace(json.dumps(folder)[1:-1], "")
        return Sections(
            text.encode(),
            " ".join([program.target.machine, *program.target.flags]).encode() + b"\0",
            np.array(_interface(program.layout, signature), "<i8").tobytes(),
            program.library,
            state,
            program.weights.data,
            program.shared,
        )

    return container.pack([sections(*build) for build in builds])


def _stored_bytes(spec: TensorSpec, tensor: Any) -> bytes:
    if isinstance(tensor, np.ndarray | QuantizedArray):
        return b"".join(x.tobytes() for x in NumpyTensors.buffers(spec, tensor))
    from qcompile.runtime.torch_tensors import stored_bytes

    return stored_bytes(spec, tensor)


def _interface(layout: frame.Layout, signature: Signature) -> list[int]:
    """What a caller in C needs, so that it parses no JSON. A size below zero names a slot."""
    words = [layout.size_words, layout.arena_bytes_slot, layout.stages, layout.inputs]
    words.append(len(layout.output_shapes))
    given, results = count(frame.GIVEN_SIZES), count(layout.results_slot)
    for spec in (*signature.inputs, *signature.state):
        if isinstance(spec, SizeSpec):
            next(given)
        elif isinstance(spec, TensorSpec):
            dims = [dim if isinstance(dim, int) else -next(given) for dim in spec.shape]
            for dtype, shape in zip(spec.buffer_dtypes, spec.buffer_shapes(dims), strict=True):
                words += [numpy_dtype(dtype).itemsize, len(shape), *shape]
    for at, (dtype, _) in enumerate(signature.output_buffers):
        dims = [-next(results) if dim is None else dim for dim in layout.output_shapes[at]]
        words += [
            0 if at in dict(layout.in_place) else numpy_dtype(dtype).itemsize,
            len(dims),
            *dims,
        ]
    return words


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """By its name alone, since whoever names another kind of file expects no native code."""
    return has_suffix(existing_file(path), ".qcm")


def read(path: str | os.PathLike[str], *, mapped: bool = False) -> Contents:
    """A mapped file shares its pages between processes, and must never be written to."""
    file = existing_file(path, ArtifactError)
    name, start = repr(str(file)), first_bytes(file, ArtifactError)
    if has_suffix(file, ".onnx") and start.startswith(ARTIFACT_MAGIC):
        raise ArtifactError(
            f"{name} is named as ONNX, but is {kind_of(start)}. If you trust it, name it .qcm."
        )
    try:
        with file.open("rb") as opened:
            size = os.fstat(opened.fileno()).st_size
            container.check_header(start, size, name)
            if mapped:
                flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
                data = memoryview(mmap.mmap(opened.fileno(), 0, flags, mmap.PROT_READ))
            else:
                data = aligned_bytes(size).data
                data = data[: opened.readinto(data)]
    except OSError as error:
        raise ArtifactError(f"cannot read {name}: {error.strerror}") from None
    return decode(data, name)


def decode(data: memoryview, name: str) -> Contents:
    """Runs none of the model's code."""
    stored = container.unpack(data, name)
    try:
        restored = list(map(_restored, stored))
        builds = tuple((x.program, x.report) for x in restored)
        signature = restored[0].signature
        state = _state(signature.state, memoryview(stored[0].state))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ArtifactError(f"{name} has a manifest that cannot be read: {error!r}") from None
    return Contents.choosing(builds, signature, state)


def _restored(sections: Sections) -> Contents:
    described, weights = (
        json.loads(bytes(sections.manifest)),
        np.frombuffer(sections.weights, np.uint8),
    )
    contents = manifest.restore(described, bytes(sections.library), weights)
    return replace(contents, program=replace(contents.program, shared=sections.constants))


def _state(specs: tuple[TensorSpec, ...], data: memoryview) -> tuple[Any, ...]:
    def take(dtype: str, shape: Sequence[int]) -> Array:
        nonlocal data
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        stored, data = container.copied(np.frombuffer(data[:size], np.uint8)), data[size:]
        return stored.view(numpy_dtype(dtype)).reshape(shape)

    return tuple(
        NumpyTensors.result(
            spec,
            list(map(take, spec.buffer_dtypes, spec.buffer_shapes(list(map(int, spec.shape))))),
        )
        for spec in specs
    )
