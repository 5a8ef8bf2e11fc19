"""Reads an ONNX model and its weights, and says exactly why when it cannot."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.onnx.values import width_of
from qcompile.files import existing_file, first_bytes, kind_of, refuse_lfs_pointer
from qcompile.ir.types import Array
from qcompile.report import printable

MOST_NESTING = 32
_TOO_DEEP = f"subgraphs may be nested at most {MOST_NESTING} deep"
MOST_PROTOBUF_BYTES = 2**31 - 1


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Without its external data."""
    file = existing_file(path)
    if file.stat().st_size > MOST_PROTOBUF_BYTES:
        _refuse_other_kind(repr(str(file)), first_bytes(file))
        raise InputError(f"{str(file)!r} is over 2 GiB; save its weights as external data")
    try:
        return parse_model(file.read_bytes(), file)
    except OSError as error:
        raise InputError(f"cannot read {str(file)!r}: {error.strerror}") from None


def parse_model(data: bytes, file: Path | None) -> onnx.ModelProto:
    name = repr(str(file)) if file else "the model"
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):  # protobuf has no other sign of it
            raise UnsupportedError(_TOO_DEEP) from None
        model = None
    # The opsets are stored last, so a file that is cut between two fields lacks them.
    if model is None or not model.HasField("graph") or not model.opset_import:
        _refuse_other_kind(name, data)
        other = "" if not file or file.suffix == ".onnx" else ", nor a whole .pt2 file"
        raise InputError(f"{name} is truncated or damaged, or is not an ONNX model{other}")
    return model


def _refuse_other_kind(name: str, start: bytes) -> None:
    """For a file that cannot be read, since a model's own bytes may look like any mark."""
    if not start:
        raise InputError(f"{name} is empty; it may have been truncated")
    if kind := kind_of(start):
        advice = "; give the .onnx file that it was made from" * (".ort" in kind)
        raise InputError(f"{name} is {kind}, and not an ONNX model in binary form{advice}")


def subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[onnx.NodeProto]:
    """These nodes, and then those of their subgraphs."""
    if depth > MOST_NESTING:
        raise UnsupportedError(_TOO_DEEP)
    nodes = list(nodes)
    yield from nodes
    for graph in subgraphs(nodes):
        yield from all_nodes(graph.node, depth + 1)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and attributes, at any depth and in functions too."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        yield from getattr(body, "initializer", ())
        defaults = getattr(body, "attribute_proto", ())
        for attribute in (*defaults, *(x for node in body.node for x in node.attribute)):
            yield from (attribute.t, *attribute.tensors)
            bodies += [attribute.g] if attribute.HasField("g") else attribute.graphs


def stored_bytes(tensor: onnx.TensorProto) -> int:
    """Of its raw data. Elements that are narrower than a byte are packed."""
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise InputError(f"the tensor {tensor.name!r} has the unknown type {tensor.data_type}")
    bits = width_of(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    return -(-math.prod(tensor.dims) * bits // 8)


def array_of(tensor: onnx.TensorProto, model_file: Path | None) -> Array:
    """`model_file` is None for a model that was given in memory."""
    name = f"the tensor {tensor.name!r}"
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if uses_external_data(tensor):
            inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
            inline.raw_data = _external_bytes(tensor, name, model_file)
            tensor = inline
        return numpy_helper.to_array(tensor)
    except InputError:
        raise
    except MemoryError:
        raise UnsupportedError(f"{name} does not fit in this machine's memory") from None
    except (ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
        cause = f"the data of {name} is damaged or incomplete: {error}"
        raise InputError(printable(cause)) from None


def _external_bytes(tensor: onnx.TensorProto, name: str, model_file: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_file is None:
        raise InputError(
            f"{name} has external data in {location!r}; pass the model's path, or load that data"
        )
    path = model_file.parent / location
    # Hugging Face's cache links a model and its data to one folder of blobs.
    homes = (model_file.parent.resolve(), model_file.resolve().parent)
    leaves = Path(location).is_absolute() or ".." in Path(location).parts
    if leaves or not any(map(path.resolve().is_relative_to, homes)):
        raise InputError(
            f"the external data of {name}, {location!r}, is outside the model's folder"
        )
    if not path.is_file():
        raise InputError(f"the external data of {name} is missing: there is no file {str(path)!r}")
    refuse_lfs_pointer(path)
    offset, size = int(entries.get("offset", 0)), path.stat().st_size
    length = stored_bytes(tensor)
    if (stated := int(entries.get("length", 0))) not in (0, length):  # ONNX Runtime ignores a 0
        raise ValueError(f"its external data has a length of {stated:,} bytes, not {length:,}")
    if offset < 0:
        raise ValueError(f"its external data has the offset {offset}")
    if offset + length > size:
        raise InputError(
            f"the external data {str(path)!r} is truncated: it has {size:,} bytes, and {name} "
            f"ends at {offset + length:,}"
        )
    checksum = entries.get("checksum", "").lower()
    if checksum and checksum != _digest(path.resolve(), path.stat().st_ctime_ns):
        raise ValueError(f"{str(path)!r} does not have the checksum that the model gives for it")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


@lru_cache
def _digest(path: Path, changed: int) -> str:
    """Many tensors share a file, which is hashed again only once it has `changed`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def external_files(model: onnx.ModelProto) -> list[str]:
    entries = (entry for tensor in all_tensors(model) for entry in tensor.external_data)
    return sorted({x.value for x in entries if x.key == "location"})
