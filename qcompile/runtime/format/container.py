"""The bytes of a `.qcm` file: a header, and six sections for each build of each entry point."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qcompile.errors import ArtifactError
from qcompile.files import ARTIFACT_MAGIC as MAGIC
from qcompile.files import kind_of
from qcompile.runtime.memory import Array, aligned_bytes
from qcompile.runtime.weights import constants_table, taken_apart

VERSION = 4  # the one that is written; every earlier one is read too
_START = struct.Struct("<8sII")  # the magic, the version and the checksum
_COUNTS = struct.Struct("<QQ")  # from version 2: the builds, and the file's bytes
_TABLE = struct.Struct("<12Q")  # each section's offset and size
_CHECKSUM = slice(12, 16)
_ALIGNMENT, _HEADER_BYTES = 64, 512
_ONNX_START = b"\x08"  # the tag of its first field

Bytes = bytes | memoryview


class Sections(NamedTuple):
    manifest: Bytes
    cpu: Bytes
    interface: Bytes
    library: Bytes
    state: Bytes
    weights: Bytes
    # The large constants that the table at the start of `weights` lists, if they lie outside it.
    constants: tuple[Array, ...] = ()
    is_whole: bool = False  # whether the weights must stay one block, as a GPU needs


class _Writer:
    def __init__(self, start: int) -> None:
        self.parts, self.end = list[Bytes](), start
        self._known: dict[tuple[int, int], list[tuple[Bytes, int]]] = {}

    def add(self, data: Bytes) -> int:
        gap = -self.end % _ALIGNMENT
        self.parts += [bytes(gap), data]
        self.end += gap + len(data)
        return self.end - len(data)

    def add_once(self, data: Bytes) -> int:
        alike = self._known.setdefault((len(data), zlib.crc32(data)), [])
        for other, offset in alike:
            if np.array_equal(np.frombuffer(data, np.uint8), np.frombuffer(other, np.uint8)):
                return offset
        alike.append((data, self.add(data)))
        return alike[-1][1]


def pack(builds: Sequence[Sections]) -> list[Bytes]:
    """The file, in parts. Large weights are not copied."""
    writer, tables = _Writer(_START.size + _COUNTS.size + _TABLE.size * len(builds)), b""
    for build in builds:
        places = [(writer.add_once(x), len(x)) for x in build[:5]]
        if build.is_whole or (len(builds) == 1 and not build.constants):
            places.append((writer.add(build.weights), len(build.weights)))
        else:
            places.append(_add_weights(writer, build))
        tables += _TABLE.pack(*(x for place in places for x in place))
    rest = _COUNTS.pack(len(builds), writer.end) + tables
    checksum = _checksum(_START.pack(MAGIC, VERSION, 0), rest, *writer.parts)
    return [_START.pack(MAGIC, VERSION, checksum), rest, *writer.parts]


def _add_weights(writer: _Writer, build: Sections) -> tuple[int, int]:
    """The code finds large constants through their table, so builds can point at one copy."""
    small, large = taken_apart(np.frombuffer(build.weights, np.uint8), build.constants)
    own = small.copy()
    start = writer.add(own.data)
    constants_table(own)[:, 0] = [writer.add_once(x.data) - start for x in large]
    return start, own.size


def _checksum(start: Bytes, *rest: Bytes) -> int:
    checksum = 0
    for part in (start[: _CHECKSUM.start], start[_CHECKSUM.stop :], *rest):
        checksum = zlib.crc32(part, checksum)
    return checksum


def check_header(start: Bytes, size: int, name: str) -> tuple[int, int, int]:
    """For a file of `size` bytes. Gives its version, its number of builds and their offset."""
    if start[: len(MAGIC)] != MAGIC:
        if kind := kind_of(bytes(start)):
            raise ArtifactError(f"{name} is not a qcompile artifact: it is {kind}")
        if start[:1] == _ONNX_START:
            raise ArtifactError(f"{name} is not a qcompile artifact: it looks like an ONNX model")
        raise ArtifactError(f"{name} is not a qcompile artifact, or its start is damaged")
    if size < _START.size + _TABLE.size:
        raise ArtifactError(f"{name} is truncated")
    version = _START.unpack_from(start)[1]
    if version > VERSION:
        raise ArtifactError(
            f"{name} has format version {version}, but this qcompile reads only up to "
            f"{VERSION}; upgrade qcompile"
        )
    if version > 1:
        (count, whole), first = _COUNTS.unpack_from(start, _START.size), _START.size + _COUNTS.size
    else:
        count, whole, first = 1, sum(_TABLE.unpack_from(start, _START.size)[-2:]), _START.size
    if size != whole:
        raise ArtifactError(
            f"{name} is truncated or damaged: it has {size:,} bytes, and should have {whole:,}"
        )
    return version, count, first


def unpack(data: memoryview, name: str) -> list[Sections]:
    version, count, first = check_header(data[:_HEADER_BYTES], len(data), name)
    is_intact = _checksum(data) == _START.unpack_from(data)[2]
    if not is_intact or not 0 < count <= (len(data) - first) // _TABLE.size:
        raise ArtifactError(f"{name} is damaged: its checksum does not match")
    whole = np.frombuffer(data, np.uint8)
    if whole.ctypes.data % _ALIGNMENT:  # it came in a pickle
        whole = copied(whole)
    tables = _TABLE.iter_unpack(data[first : first + count * _TABLE.size])
    return [_sections(whole, table, version) for table in tables]


def _sections(whole: Array, table: Sequence[int], version: int) -> Sections:
    views = [whole[at : at + size] for at, size in zip(table[::2], table[1::2], strict=True)]
    listed = constants_table(views[-1]).tolist() if version > 1 else []
    is_whole = all(0 < offset < views[-1].size for offset, _ in listed)
    constants = () if is_whole else tuple(whole[table[-2] + at :][:size] for at, size in listed)
    manifest, cpu, interface, library, state, weights = (view.data for view in views)
    return Sections(manifest, cpu, interface, library, state, weights, constants)


def copied(data: Array) -> Array:
    copy = aligned_bytes(data.size)
    copy[:] = data
    return copy
