"""A model's inputs, outputs and metadata, in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from qcompile.runtime.calls import flat
from qcompile.signature import Declared, Header, Signature, Value, values_of

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class Options:
    """The defaults of ONNX Runtime's `SessionOptions`, where that is not loaded."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_profiling: bool = False


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str
    domain: str
    description: str
    graph_name: str
    graph_description: str
    version: int

    @classmethod
    def of(cls, header: Header) -> ModelMetadata:
        return cls(
            dict(header.metadata),
            header.producer_name,
            header.domain,
            header.description,
            header.graph_name,
            header.graph_description,
            header.version,
        )


def type_name(dtype: str) -> str:
    return f"tensor({_ONNX_NAMES.get(dtype, dtype.replace('_', ''))})"


def node_args(values: Iterable[Declared]) -> list[NodeArg]:
    return [NodeArg(x.name, type_name(x.dtype), list(x.shape or ())) for x in values]


def header_for(header: Header | None, signature: Signature | None) -> Header:
    """What the file declares, completed by what the compiler found."""
    if signature is None:
        return header or Header()
    inputs, outputs = (values_of(flat.specs_of(x)) for x in (signature.inputs, signature.outputs))
    if header is None:
        return Header(tuple(map(_declared, inputs)), tuple(map(_declared, outputs)))
    names = {dim for x in header.inputs for dim in x.shape or ()}
    return replace(
        header,
        inputs=tuple(_merged(*pair, ()) for pair in zip(header.inputs, inputs, strict=True)),
        outputs=tuple(_merged(*pair, names) for pair in zip(header.outputs, outputs, strict=True)),
    )


def _declared(value: Value) -> Declared:
    return Declared(value.name, value.dtype, value.shape)


def _merged(declared: Declared, found: Value, names: Container[object]) -> Declared:
    """A known size wins over a name, and the file's name over ours."""
    labels = declared.shape or ()
    labels = labels if len(labels) == len(found.shape) else (None,) * len(found.shape)
    shape = tuple(
        dim if isinstance(dim, int) or (label is None and dim in names) else label
        for label, dim in zip(labels, found.shape, strict=True)
    )
    return Declared(found.name, found.dtype, shape)
