"""Turns a model into the sections of a `.qcm` file, and back. `docs/artifacts.md` specifies it."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from qcompile.errors import ArtifactError, UnsupportedError
from qcompile.files import ARTIFACT_MAGIC, existing_file, first_bytes, has_suffix, kind_of
from qcompile.host import memory
from qcompile.runtime import frame, manifest
from qcompile.runtime.calls.tensors import NumpyTensors, QuantizedArray, numpy_dtype
from qcompile.runtime.executable import MAIN, Build, Entry, Executable
from qcompile.runtime.format import container
from qcompile.runtime.format.container import Bytes, Sections
from qcompile.runtime.memory import Array, aligned_bytes
from qcompile.signature import Signature, SizeSpec, TensorSpec


class Contents(NamedTuple):
    executable: Executable
    state: tuple[Any, ...] = ()  # the values of the buffers that it changes


def encode(contents: Contents) -> list[Bytes]:
    """The file, in parts. The weights are not copied."""
    executable = contents.executable
    state = b"".join(map(_stored_bytes, executable.first.signature.state, contents.state))

    def sections(name: str, signature: Signature, build: Build) -> Sections:
        start, program = {"format_version": container.VERSION, "entry": name}, build.program
        text = json.dumps(start | manifest.describe(signature, build), allow_nan=False)
        for folder in sorted(executable.source_folders, key=len, reverse=True):
            text = text.replace(json.dumps(folder)[1:-1], "")
        return Sections(
            text.encode(),
            " ".join([program.target.machine, *program.target.flags]).encode() + b"\0",
            np.array(_interface(program.layout, signature), "<i8").tobytes(),
            program.library,
            state,
            program.weights.data,
            program.shared,
            is_whole=program.target.is_cuda and not program.shared,
        )

    entries = executable.entries.items()
    return container.pack([sections(name, x.signature, y) for name, x in entries for y in x.builds])


def _stored_bytes(spec: TensorSpec, tensor: Any) -> bytes:
    if isinstance(tensor, np.ndarray | QuantizedArray):
        return b"".join(x.tobytes() for x in NumpyTensors.buffers(spec, tensor))
    from qcompile.runtime.calls.torch_tensors import stored_bytes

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
                data = memory.mapped(opened)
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
        entries = dict[str, Entry]()
        for name_of_entry, signature, build in map(_restored, stored):
            earlier = entries[name_of_entry].builds if name_of_entry in entries else ()
            entries[name_of_entry] = Entry(signature, (*earlier, build))
        executable = Executable(entries)
        state = _state(executable.first.signature.state, memoryview(stored[0].state))
    except (ValueError, KeyError, TypeError, RecursionError, UnsupportedError) as error:
        raise ArtifactError(f"{name} has a manifest that cannot be read: {error!r}") from None
    return Contents(executable, state)


def _restored(sections: Sections) -> tuple[str, Signature, Build]:
    described = json.loads(bytes(sections.manifest))
    weights = np.frombuffer(sections.weights, np.uint8)
    signature, (program, report) = manifest.restore(described, bytes(sections.library), weights)
    build = Build(replace(program, shared=sections.constants), report)
    return described.get("entry", MAIN), signature, build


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
