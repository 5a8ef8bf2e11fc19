"""A failure, cut down to the one op that shows it."""

from __future__ import annotations

import io
import os
import zipfile
from dataclasses import replace
from importlib import metadata

import numpy as np

from qcompile import api
from qcompile.exporter.captured import Captured
from qcompile.files import replacing
from qcompile.ir import ops
from qcompile.ir.graph import Graph, Node, SizeSource, substituted, topological
from qcompile.ir.printer import graph_text
from qcompile.ir.types import Array
from qcompile.runtime.format import artifact
from qcompile.signature import Signature, SizeSpec, Structure, TensorSpec
from qcompile.validation.probing.probe import Divergence, Probe

_INSTRUCTIONS = """\
{text}

To see it again:  qcompile run op.qcm --inputs inputs.npz -o actual.npy
The reference gives expected.npy for those inputs.

Compiled for {target} by {versions}, from this graph:

{graph}
"""


def _alone(probe: Probe, node: Node) -> tuple[Captured, dict[str, Array]]:
    """The steps from the nearest known values to the node, and those values."""
    known, sizes = (
        {x: value for x, value in probe.evaluation.known.items() if x is not node},
        probe.evaluation.sizes,
    )
    operands = list(
        dict.fromkeys(x for step in topological([node], known) for x in step.inputs if x in known)
    )
    inputs = {x: ops.Input(position, x.type)() for position, x in enumerate(operands)}
    given = tuple((symbol.value, SizeSource(f"size_{at}")) for at, symbol in enumerate(sizes))
    graph = Graph(
        tuple(inputs.values()),
        (substituted(node, inputs) if inputs else node,),
        given,
        hints=probe.captured.graph.hints,
    )
    arrays = {f"input_{at}": known[x] for at, x in enumerate(operands)}
    specs = [
        TensorSpec(name, x.dtype.name, x.shape, tuple(range(x.ndim))) for name, x in arrays.items()
    ]
    numbers = {f"size_{at}": np.array(size) for at, size in enumerate(sizes.values())}
    result = TensorSpec(
        "actual", node.dtype.name, tuple(map(str, node.shape)), tuple(range(node.rank))
    )
    names = (*arrays, *numbers)
    signature = Signature(
        names,
        (Structure(),) * len(names),
        (*specs, *map(SizeSpec, numbers)),
        Structure(),
        (result,),
    )
    return replace(
        probe.captured, graph=graph, signature=signature, state=(), unsized={}
    ), arrays | numbers


def save(path: str | os.PathLike[str], probe: Probe, divergence: Divergence) -> None:
    captured, inputs = _alone(probe, divergence.node)
    arrays, expected = io.BytesIO(), io.BytesIO()
    np.savez(arrays, allow_pickle=False, **inputs)
    np.save(expected, divergence.expected)
    versions = ", ".join(f"{x} {metadata.version(x)}" for x in ("qcompile", "apache-tvm", "torch"))
    members = {
        "README.txt": _INSTRUCTIONS.format(
            text=divergence.text,
            target=probe.target.name,
            versions=versions,
            graph=graph_text(captured.graph),
        ).encode(),
        "op.qcm": b"".join(
            artifact.encode(api.compile_captured(captured, [probe.target]).contents)
        ),
        "inputs.npz": arrays.getvalue(),
        "expected.npy": expected.getvalue(),
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
