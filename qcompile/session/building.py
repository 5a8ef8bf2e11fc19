"""The part of a session that needs the compiler."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import helper

from qcompile import api
from qcompile.exporter.decoders.onnx_files import capture_appending
from qcompile.exporter.onnx.capture import capture
from qcompile.exporter.onnx.files import external_files, parse_model
from qcompile.exporter.onnx.header import header_of
from qcompile.runtime.executable import MAIN
from qcompile.runtime.model import CompiledModel
from qcompile.session.feeds import Feeds
from qcompile.session.recipes import Recipe
from qcompile.signature import Header
from qcompile.targets import Target


def outline(data: bytes, file: Path | None) -> tuple[Header, list[str]]:
    """Also gives the files of the model's external data."""
    model = parse_model(data, file)
    return header_of(model), external_files(model)


def compiled(
    data: bytes, file: Path | None, recipe: Recipe, feeds: Feeds | None, target: Target
) -> CompiledModel:
    model = parse_model(data, file)
    if recipe.appends:
        captured = capture_appending(model, file)
    else:
        sizes = _specialise(model.graph, recipe)
        values = {name: feeds[name] for name, _ in recipe.values} if feeds else None
        captured = capture(model, feeds, sizes, file, values)
    executable = api.executable_of({MAIN: captured}, [target], uses_cache=False)
    return CompiledModel(executable, captured.state)  # its graph would keep the file's weights


def _specialise(graph: onnx.GraphProto, recipe: Recipe) -> dict[str, int]:
    """Gives the fixed sizes, by names of their own.

    In the graph, onnx's shape inference would refuse them for the branch that they rule out.
    """
    shapes, sizes = dict(recipe.shapes), dict[str, int]()
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in shapes:
            del graph.initializer[at]
    for value in graph.input:
        if value.name in shapes:
            tensor, shape = value.type.tensor_type, list(shapes[value.name])
            declared = [dim.dim_value for dim in tensor.shape.dim]
            for axis, size in enumerate(shape):
                if isinstance(size, int) and not (size and declared[axis : axis + 1] == [size]):
                    sizes[name := f"fixed at {size}"] = size
                    shape[axis] = name
            value.type.CopyFrom(helper.make_tensor_type_proto(tensor.elem_type, shape))
    return sizes
