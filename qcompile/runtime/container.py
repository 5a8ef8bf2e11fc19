"""The bytes of a `.qcm` file: a header, and six sections for each target's build."""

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

NEWEST_VERSION = 2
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


def version_for(builds: int) -> int:
    return 1 if builds == 1 else 2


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
    version = version_for(len(builds))
    counts_size = _COUNTS.size * (version > 1)
    writer = _Writer(_START.size + counts_size + _TABLE.size * len(builds))
    tables = b""
    for build in builds:
        sections: list[Bytes] = [*build[:5], build.weights]
        if version == 1:
            offsets = list(map(writer.add, sections))
        else:
            offsets = list(map(writer.add_once, sections[:-1]))
            sections[-1], offset = _add_weights(writer, build)
            offsets.append(offset)
        tables += _TABLE.pack(
            *(x for pair in zip(offsets, map(len, sections), strict=True) for x in pair)
        )
    rest = _COUNTS.pack(len(builds), writer.end)[:counts_size] + tables
    checksum = _checksum(_START.pack(MAGIC, version, 0), rest, *writer.parts)
    return [_START.pack(MAGIC, version, checksum), rest, *writer.parts]


def _constants_table(weights: Array) -> Array:
    """A view of each large constant's offset from the start of the weights, and its size."""
    count = int(weights[:8].view(np.int64).sum())
    return weights[8 : 8 + 16 * count].view(np.int64).reshape(count, 2)


def _add_weights(writer: _Writer, build: Sections) -> tuple[Bytes, int]:
    """The code finds large constants through their table, so builds can point at one copy."""
    block, constants = np.frombuffer(build.weights, np.uint8), build.constants
    if not constants and (listed := _constants_table(block).tolist()):
        constants = tuple(block[offset : offset + size] for offset, size in listed)
        block = block[: listed[0][0]]
    own = block.copy()
    start = writer.add(own.data)
    _constants_table(own)[:, 0] = [writer.add_once(x.data) - start for x in constants]
    return own.data, start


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
    if version > NEWEST_VERSION:
        raise ArtifactError(
            f"{name} has format version {version}, but this qcompile reads only up to "
            f"{NEWEST_VERSION}; upgrade qcompile"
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
    listed = _constants_table(views[-1]).tolist() if version > 1 else []
    constants = tuple(whole[table[-2] + offset :][:size] for offset, size in listed)
    manifest, cpu, interface, library, state, weights = (view.data for view in views)
    return Sections(manifest, cpu, interface, library, state, weights, constants)


def copied(data: Array) -> Array:
    copy = aligned_bytes(data.size)
    copy[:] = data
    return copy
