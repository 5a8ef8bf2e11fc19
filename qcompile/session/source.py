"""An ONNX model, and its builds in the disk cache.

Entries are found by the file's bytes, so a second start imports neither onnx nor the compiler.
"""

from __future__ import annotations

import hashlib
import os
import weakref
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

from qcompile import cache
from qcompile.errors import Error, InputError, VaryingInputError, has_compiler, needs_compiler
from qcompile.runtime.manifest import restore_header
from qcompile.runtime.model import CompiledModel
from qcompile.session.feeds import Feeds
from qcompile.session.recipes import Recipe
from qcompile.targets import find_target

_CHUNK_BYTES = 1 << 20
_MOST_PROTOBUF_BYTES = 2**31 - 1


class Source:
    def __init__(self, model: Path | bytes) -> None:
        if not has_compiler():
            raise needs_compiler("a session on a .onnx file")
        self._target = find_target("cpu")
        self._file, self._data, self._descriptor = None, b"", -1
        if isinstance(model, bytes):
            self._data = model
        else:
            # Held open, since a caller may delete the file before a variant is needed.
            self._file, self._descriptor = model.absolute(), os.open(model, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size if self._file else len(self._data)
        if self._size > _MOST_PROTOBUF_BYTES:
            name = repr(str(self._file)) if self._file else "the model"
            raise InputError(f"{name} is over 2 GiB; save its weights as external data")
        self._own_digest = self._digest_of_model()
        key = cache.key_of_source(self._own_digest)
        if (note := cache.load_note(key)) is None:
            header, files = _building().outline(self._bytes(), self._file)
            cache.store_note(key, note := {"header": asdict(header), "files": files})
        else:
            header = restore_header(note["header"])
        self.header, self._external = header, note["files"]
        self._external_digest = self._digest_of_external_data()

    def compiled(self, recipe: Recipe, feeds: Feeds | None) -> CompiledModel:
        """Kernels are tuned for the sizes of `feeds`."""
        identity = self._own_digest + self._external_digest + repr(recipe).encode()
        key = cache.key_of_source(identity, self._target)
        if (contents := cache.load_model(key)) is not None:
            return CompiledModel(*contents)
        note_key = cache.key_of_source(identity + b"refusal")
        if note := cache.load_note(note_key):
            raise VaryingInputError(note["message"], note["values"], map(tuple, note["sizes"]))
        try:
            model = _building().compiled(self._bytes(), self._file, recipe, feeds, self._target)
        except VaryingInputError as error:
            needs = {"values": sorted(error.values), "sizes": sorted(error.sizes)}
            cache.store_note(note_key, {"message": str(error), **needs})
            raise
        self._require(self._digest_of_external_data() == self._external_digest)
        cache.store_model(key, model.contents)
        return model

    def _require(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise Error(f"{str(self._file)!r} or its data has changed since the session opened it")

    def _digest_of_model(self) -> bytes:
        if self._file is None:
            return hashlib.sha256(self._data).digest()
        state = hashlib.sha256()
        for start in range(0, self._size, _CHUNK_BYTES):
            state.update(os.pread(self._descriptor, min(_CHUNK_BYTES, self._size - start), start))
        return state.digest()

    def _digest_of_external_data(self) -> bytes:
        """A file that is missing or out of bounds is left for the exporter to refuse."""
        state = hashlib.sha256()
        for name in self._external if self._file else ():
            assert self._file is not None
            path = self._file.parent / name
            if Path(name).is_absolute() or ".." in Path(name).parts or not os.path.isfile(path):
                state.update(b"none")
                continue
            try:
                with path.open("rb") as file:
                    state.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None
        return state.digest()

    def _bytes(self) -> bytes:
        """Read by position, since forked processes share the descriptor's own."""
        if self._file is None:
            return self._data
        data = os.pread(self._descriptor, self._size, 0)
        data += os.pread(self._descriptor, self._size - len(data), len(data))  # Linux caps a read
        self._require(hashlib.sha256(data).digest() == self._own_digest)
        return data


def _building() -> ModuleType:
    try:
        from qcompile.session import building
    except ModuleNotFoundError as error:
        raise needs_compiler("a session on a .onnx file", error) from None
    return building
