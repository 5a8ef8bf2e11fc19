"""The graph that is compiled, as text that depends on no machine and no version of PyTorch."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from qcompile.errors import InputError
from qcompile.exporter.diagnostics import layer_of
from qcompile.files import replacing
from qcompile.ir import ops
from qcompile.ir.evaluate import known_value
from qcompile.ir.graph import Graph, Node
from qcompile.ir.printer import constant_text, graph_text
from qcompile.passes.driver import rewrite
from qcompile.passes.pipeline import optimize
from qcompile.report import printable
from qcompile.runtime.model import CompiledModel

VERSION = 2
_HEADER = "qcompile graph snapshot, version "


def _one_native_rounding(node: Node) -> Node | None:
    """Which of these a native quantize uses depends on the version of PyTorch."""
    op = node.op
    if isinstance(op, ops.Quantize) and op.rounding in (ops.Rounding.FUSED, ops.Rounding.ADD_FIRST):
        return replace(op, rounding=ops.Rounding.MULTIPLY)(*node.inputs)
    return None


def _source_graph(compiled: CompiledModel) -> Graph:
    captured = compiled.source.captured if isinstance(compiled, CompiledModel) else None
    if captured is None:
        raise InputError("this needs a model from qcompile.compile; a loaded one has no graph")
    return rewrite(captured.graph, [_one_native_rounding])


def optimized_graph(compiled: CompiledModel) -> Graph:
    """Tables are filled by NumPy here, since PyTorch's last bits vary."""
    return optimize(_source_graph(compiled), {})[0]


def snapshot_text(compiled: CompiledModel, version: int = VERSION) -> str:
    """A fold may leave no trace of a scale, so the source's parameters are listed as well."""
    source = _source_graph(compiled)
    if version == 1:  # it names no layers, and leaves out the parameters of branches and loops
        lines = [text for _, text in _parameters(source)]
    else:
        named = (x for graph in source.graphs() for x in _parameters(graph))
        lines = [f"{printable(layer)}: {text}" if layer else text for layer, text in named]
    parts = [
        f"{_HEADER}{version}",
        graph_text(optimized_graph(compiled)),
        "\n".join(["parameters", *lines]),
    ]
    return "\n\n".join(parts) + "\n"


def _parameters(graph: Graph) -> Iterator[tuple[str, str]]:
    """Each with its layer. That is never a line of source, which any edit would move."""
    for node in graph.nodes:
        if isinstance(node.op, ops.Quantize | ops.Dequantize | ops.DecodeWeights):
            values = [
                "at run time" if x is None else constant_text(x)
                for x in map(known_value, node.inputs[1:])
            ]
            if isinstance(node.op, ops.DecodeWeights):
                text = ", ".join([str(node.op.form), *values])
            else:
                text = "scale {}, zero point {}".format(*values)
            place = node.origin.location
            layer = layer_of(graph, node) or (place if place.startswith("node ") else "")
            yield layer, f"{node.op.name}: {text}"


def _stored_lines(path: Path) -> list[str]:
    data = path.read_bytes()
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    return [line.rstrip() for line in text.rstrip().splitlines()]


def check(compiled: CompiledModel, path: Path, *, update: bool) -> None:
    __tracebackhide__ = True
    stored = _stored_lines(path) if path.is_file() else None
    header = re.fullmatch(rf"{_HEADER}(\d{{1,9}})", stored[0]) if stored else None
    version = int(header[1]) if header else VERSION
    if version > VERSION:
        raise AssertionError(
            f"{path} has version {version}, but this qcompile knows only up to {VERSION}; "
            "upgrade qcompile"
        )
    text = snapshot_text(compiled, 1 if version == 1 and not update else VERSION)
    if stored == text.splitlines():
        return
    if update:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text.encode())
    elif stored is None:
        raise AssertionError(f"there is no snapshot {path}; write it with pytest --qcompile-update")
    else:
        changes = difflib.unified_diff(
            stored, text.splitlines(), str(path), "now", n=2, lineterm=""
        )
        cause = "the graph changed" + (
            ", or this snapshot of version 1 left out some of the passes" * (version == 1)
        )
        raise AssertionError(
            "\n".join([f"{cause}; to accept this one, run pytest --qcompile-update", *changes])
        )
