"""Settles which version of each domain a model is in."""

from __future__ import annotations

from collections.abc import Iterable

import onnx
from onnx import defs, helper

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.onnx.files import all_nodes
from qcompile.exporter.onnx.old_opsets import OLDEST_OPSET
from qcompile.exporter.onnx.registry import MICROSOFT, domain_of
from qcompile.report import printable


def _versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of several entries for one domain, ONNX Runtime takes the last."""
    return {domain_of(x.domain): x.version for x in imports}


def settle_imports(model: onnx.ModelProto) -> int:
    """Gives the model and its functions one list, and returns the standard domain's version."""
    versions = _versions(model.opset_import)
    for function in model.functions:
        own = _versions(function.opset_import)
        versions = own | versions
        for node in all_nodes(function.node):
            domain = domain_of(node.domain)
            pair = (own.get(domain), versions.get(domain))
            if None not in pair and len({_since(node.op_type, domain, x or 0) for x in pair}) > 1:
                raise InputError(
                    printable(
                        f"the ONNX model is invalid: it has opset {pair[1]} and its function "
                        f"{function.name!r} has {pair[0]}, but {node.op_type} changed between them"
                    )
                )
    if "" not in versions and any(not domain_of(x.domain) for x in all_nodes(model.graph.node)):
        raise InputError(
            "the ONNX model is invalid: it has standard ops, but names no opset for them"
        )
    opset = versions.setdefault("", OLDEST_OPSET)
    if opset > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {opset}, but the installed onnx knows only up to "
            f"{defs.onnx_opset_version()}; upgrade onnx"
        )
    if opset < 1:
        raise InputError(f"the ONNX model is invalid: there is no opset {opset}")
    if versions.setdefault(MICROSOFT, 1) > 1:
        raise UnsupportedError(f"only version 1 of {MICROSOFT} is known, not {versions[MICROSOFT]}")
    for imports in (model.opset_import, *(f.opset_import for f in model.functions)):
        del imports[:]
        imports.extend(helper.make_opsetid(*entry) for entry in versions.items())
    return opset


def _since(op: str, domain: str, version: int) -> int | None:
    """The version that gave the op the form which it has in this one."""
    is_known = 0 < version <= defs.onnx_opset_version() and defs.has(op, version, domain)
    return defs.get_schema(op, version, domain).since_version if is_known else None
