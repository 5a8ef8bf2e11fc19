"""The description of a compiled model, as JSON data. `docs/artifacts.md` specifies it."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.report import Chain, Kernel, Report
from qcompile.runtime.executable import Build
from qcompile.runtime.frame import Failure, Layout
from qcompile.runtime.memory import Array
from qcompile.runtime.program import Program
from qcompile.signature import (
    Bound,
    Declared,
    Decoding,
    FixedSpec,
    Header,
    Leaf,
    Parameters,
    Signature,
    SizeSpec,
    Structure,
    TensorSpec,
)
from qcompile.targets import Target

Json = dict[str, Any]
_DETAILS = ("title", "arithmetic", "multiplies")  # which the format lists apart from the kernels


class NamedItems(tuple[Any, ...]):
    """Stands for a named tuple of the source's, whose class an artifact cannot hold."""

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_fields", ()):
            raise AttributeError(name)
        return self[self._fields.index(name)]


class NamedValues(dict[Any, Any]):
    """Stands for a dataclass or a dict subclass of the source's.

    Like the results of transformers models, it also takes positions and slices.
    """

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return self.to_tuple()[key] if is_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _rebuilt(kind: str, keys: tuple[Any, ...], items: list[Any]) -> Any:
    if kind == "dict":
        return NamedValues(zip(keys, items, strict=True))
    result = NamedItems(items)
    vars(result)["_fields"] = keys
    return result


def describe(signature: Signature, build: Build) -> Json:
    program, report = build
    target, reported = program.target, asdict(report)
    details = [{key: kernel.pop(key) for key in _DETAILS} for kernel in reported["kernels"]]
    return {
        "target": {"name": target.name, "machine": target.machine, "features": target.flags},
        "signature": describe_signature(signature),
        "layout": asdict(program.layout),
        "failures": list(map(asdict, program.failures)),
        "report": reported | {"details": details},
    }


def describe_signature(signature: Signature) -> Json:
    return {
        "source": signature.source,
        "names": signature.names,
        "arguments": list(map(_structure_data, signature.arguments)),
        "inputs": list(map(_leaf_data, signature.inputs)),
        "result": _structure_data(signature.result),
        "outputs": list(map(_leaf_data, signature.outputs)),
        "state": list(map(_leaf_data, signature.state)),
        "updates": [[position, _leaf_data(spec)] for position, spec in signature.updates],
        "bounds": list(map(asdict, signature.bounds)),
        "parameters": list(map(asdict, signature.parameters)),
        **({"decoding": asdict(signature.decoding)} if signature.decoding else {}),
        **({"header": asdict(signature.header)} if signature.header else {}),
    }


def _structure_data(structure: Structure) -> Json:
    return {
        "kind": structure.kind,
        "children": list(map(_structure_data, structure.children)),
        "keys": list(map(_value_data, structure.keys)),
        "named": structure.rebuild is not None,
    }


def _leaf_data(leaf: Leaf) -> Json:
    if isinstance(leaf, FixedSpec):
        return {"kind": "fixed", "name": leaf.name, "value": _value_data(leaf.value)}
    return {"kind": "size" if isinstance(leaf, SizeSpec) else "tensor", **asdict(leaf)}


def _value_data(value: Any) -> Any:
    if type(value) is float:  # JSON has no NaN and no infinity
        return {"float": repr(value)}
    if type(value) is tuple:
        return list(map(_value_data, value))
    if value is None or type(value) in (bool, int, str):
        return value
    raise UnsupportedError(
        f"the model cannot be saved, as its inputs or results hold a {type(value).__name__}; "
        "only tensors, numbers, strings and None can be described"
    )


def _value(data: Any) -> Any:
    if isinstance(data, dict):
        return float(data["float"])
    return tuple(map(_value, data)) if isinstance(data, list) else data


def _frozen(data: Json) -> Json:
    return {key: _value(value) for key, value in data.items() if key != "kind"}


def _leaf(data: Json) -> Any:
    return {"tensor": TensorSpec, "size": SizeSpec, "fixed": FixedSpec}[data["kind"]](
        **_frozen(data)
    )


def _structure(data: Json) -> Structure:
    kind, keys = data["kind"], _value(data["keys"])
    rebuild = partial(_rebuilt, kind, keys) if data["named"] else None
    return Structure(kind, tuple(map(_structure, data["children"])), keys, rebuild)


def restore_header(data: Json) -> Header:
    lists: Json = {
        key: tuple(Declared(**_frozen(x)) for x in data[key])
        for key in ("inputs", "outputs", "defaults")
    }
    return Header(**_frozen({key: x for key, x in data.items() if key not in lists}) | lists)


def _decoding(signature: Json) -> Decoding:
    # A file that lists no state has keys and values, after the tokens and their number.
    implied = {"state": [[at, 2] for at in range(2, len(signature["inputs"]))]}
    return Decoding(**_frozen(implied | signature["decoding"]))


def restore(manifest: Json, library: bytes, weights: Array) -> tuple[Signature, Build]:
    cpu, given, report = manifest["target"], manifest["signature"], manifest["report"]
    program = Program(
        Target(cpu["name"], cpu["machine"], tuple(cpu["features"])),
        library,
        weights,
        Layout(**_frozen(manifest["layout"])),
        tuple(Failure(**failure) for failure in manifest["failures"]),
    )
    signature = Signature(
        tuple(given["names"]),
        tuple(map(_structure, given["arguments"])),
        tuple(map(_leaf, given["inputs"])),
        _structure(given["result"]),
        tuple(map(_leaf, given["outputs"])),
        tuple(map(_leaf, given["state"])),
        tuple((position, _leaf(spec)) for position, spec in given["updates"]),
        tuple(Bound(**bound) for bound in given["bounds"]),
        tuple(Parameters(**_frozen(each)) for each in given["parameters"]),
        given["source"],
        _decoding(given) if "decoding" in given else None,
        restore_header(given["header"]) if "header" in given else None,
    )
    folded, unfolded = (
        [Chain(**_frozen(x)) for x in report[kind]] for kind in ("folded", "unfolded")
    )
    details = report.get("details", [{}] * len(report["kernels"]))
    kernels = [Kernel(**_frozen(a | b)) for a, b in zip(report["kernels"], details, strict=True)]
    return signature, Build(
        program,
        Report(folded, unfolded, kernels, report["arena_bytes"], tuple(report["diagnostics"])),
    )
