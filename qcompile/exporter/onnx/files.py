"""Reads an ONNX model and its weights, and says exactly why when it cannot."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from qcompile.errors import InputError, UnsupportedError
from qcompile.files import existing_file, first_bytes, kind_of, refuse_lfs_pointer
from qcompile.ir.types import Array

MOST_NESTING = 32
_MOST_PROTOBUF_BYTES = 2**31 - 1


def read_model(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Without its external data."""
    file = existing_file(path)
    if file.stat().st_size > _MOST_PROTOBUF_BYTES:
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
    except DecodeError:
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
        raise UnsupportedError(f"subgraphs may be nested at most {MOST_NESTING} deep")
    nodes = list(nodes)
    yield from nodes
    for graph in subgraphs(nodes):
        yield from all_nodes(graph.node, depth + 1)


def array_of(tensor: onnx.TensorProto, model_file: Path | None) -> Array:
    """`model_file` is None for a model that was given in memory."""
    name = f"the tensor {tensor.name!r}"
    try:
        if uses_external_data(tensor):
            inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
            inline.raw_data = _external_bytes(tensor, name, model_file)
            tensor = inline
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        return numpy_helper.to_array(tensor)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise InputError(f"the data of {name} is damaged or incomplete: {error}") from None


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
    length = int(entries.get("length", size - offset))
    if min(offset, length) < 0 or offset + length > size:
        raise InputError(
            f"the external data {str(path)!r} is truncated: it has {size:,} bytes, and {name} "
            f"ends at {offset + max(length, 0):,}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
