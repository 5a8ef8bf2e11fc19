"""Language models in ONNX, which take their past keys and values and give them back longer.

Such a graph is captured for one sequence without padding. Each past is then only appended to, so it
can be a decoder's cache, or be extended in place.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx

from qcompile.errors import UnsupportedError
from qcompile.exporter.captured import Captured
from qcompile.exporter.decoders.caches import appended, spec_of
from qcompile.exporter.decoders.lengths import TYPICAL_TOKENS, require_every_size
from qcompile.exporter.decoders.onnx_tidying import tidied
from qcompile.exporter.onnx.capture import capture
from qcompile.exporter.onnx.half import without_inner_rounding
from qcompile.exporter.onnx.header import header_of
from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, SizeSource, at_most
from qcompile.ir.polynomial import Dim, Symbol, symbols_of
from qcompile.ir.types import DTYPES, F32, TensorType, replaced
from qcompile.ir.views import without_reshapes
from qcompile.signature import Decoding, Leaf, Signature, SizeSpec, Structure

_COUNT, _PAST, _ROOM = "tokens", "past", Symbol("room")
_TYPICAL = {_COUNT: TYPICAL_TOKENS, _PAST: TYPICAL_TOKENS // 2}
# The inputs that follow from those two sizes. The first nodes give the sizes.
_DERIVED = """
<ir_version: 8, opset_import: ["": 11]>
derived () => () {
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    two = Constant<value = int64 {2}>()
    ones = Constant<value = int64[1] {1}>()
    row = Constant<value = int64[2] {1, -1}>()
    token_sizes = Shape(input_ids)
    past_sizes = Shape(first_past)
    count = Gather(token_sizes, one)
    past = Gather(past_sizes, two)
    total = Add(past, count)
    totals = Reshape(total, ones)
    mask_sizes = Concat<axis = 0>(ones, totals)
    attention_mask = ConstantOfShape<value = int64[1] {1}>(mask_sizes)
    positions = Range(past, total, one)
    position_ids = Reshape(positions, row)
    use_cache_branch = Constant<value = bool[1] {1}>()
}
"""


class _Step(NamedTuple):
    captured: Captured  # it takes the tokens and the pasts, and gives the logits first
    rows: Dim
    past: Dim
    joins: dict[Node, str]  # each past with its new part, and the name of that past


def _for_one_sequence(model: onnx.ModelProto, pasts: list[str]) -> None:
    graph = model.graph
    given = {x.name: x for x in graph.input}
    for name in "input_ids", *pasts:
        dims = given[name].type.tensor_type.shape.dim
        dims[0].dim_value = 1
        dims[1 if name == "input_ids" else 2].dim_param = _COUNT if name == "input_ids" else _PAST
    names, nodes = {"input_ids": "input_ids", "first_past": pasts[0]}, []
    for node in onnx.parser.parse_model(_DERIVED).graph.node:
        (own,) = node.output
        names[own] = node.output[0] = f"qcompile/{own}"
        node.input[:] = [names[x] for x in node.input]
        nodes.append(node)
        if own in given and own in ("attention_mask", "position_ids", "use_cache_branch"):
            kind = given[own].type.tensor_type.elem_type
            nodes.append(onnx.helper.make_node("Cast", [names[own]], [own], to=kind))
            graph.input.remove(given[own])
    for node in reversed(nodes):
        graph.node.insert(0, node)
    del graph.value_info[:]  # they name sizes that are gone
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")


def _step_of(model: onnx.ModelProto, file: Path | None) -> _Step:
    """It changes the model."""
    if not (caches := header_of(model).caches):
        raise UnsupportedError(
            "it is no language model with a cache: it must take input_ids and past_key_values.*, "
            "and give logits and present.*"
        )
    _for_one_sequence(model, list(caches))
    captured = capture(model, None, None, file, finish=lambda graph: graph)
    graph, signature = captured.graph, captured.signature
    inputs = dict(zip(signature.names, graph.inputs, strict=False))
    outputs = {x.name: node for x, node in zip(signature.outputs, graph.outputs, strict=True)}
    joins = {}
    for past, present in caches.items():
        join = without_reshapes(outputs[present])
        if join.op != ops.Concat(2) or join.inputs[:-1] != (inputs[past],):
            raise UnsupportedError(f"its {present} is not {past} with the new tokens after it")
        joins[join] = past
    graph = replace(graph, inputs=(inputs["input_ids"],), outputs=(outputs["logits"],))
    count, past_size = inputs["input_ids"].shape[1], next(iter(joins)).inputs[0].shape[2]
    own = symbols_of(count) | symbols_of(past_size)
    readers = (x for node in joins for x in graph.users.get(node.inputs[0], [None]))
    if set(readers) != set(joins) or signature.state or len(own) != 2:
        raise UnsupportedError("it does more with its past than attend to it")
    if any(symbols_of(size) - own for size, _ in graph.given_sizes):
        raise UnsupportedError("the sizes of its heads do not follow from its graph")
    graph = replace(
        graph,
        given_sizes=((count, SizeSource("tokens", 0)), (past_size, SizeSource("past"))),
        hints={**graph.hints, **{x: _TYPICAL[x.key] for x in own}},
    )
    return _Step(replace(captured, graph=graph, calls=(), tensors={}), count, past_size, joins)


def _rejoined(step: _Step, join: Callable[[str, Node], Node]) -> Graph:
    """With a row of tokens for its input. `join` takes a past's name and its new part."""
    graph = step.captured.graph
    tokens = ops.Input(0, TensorType(graph.inputs[0].dtype, (step.rows,)))()

    def visit(old: Node, node: Node) -> Node:
        if old is graph.inputs[0]:
            return build.reshape(tokens, old.shape)
        return join(step.joins[old], node.inputs[1]) if old in step.joins else node

    return replace(graph.map_nodes(visit), inputs=(tokens,))


def _captured(step: _Step, graph: Graph, buffers: list[str], decoding: Decoding | None) -> Captured:
    tokens, *state = map(spec_of, ["tokens", *buffers], graph.inputs)
    inputs: tuple[Leaf, ...] = (tokens, SizeSpec("past"), *state)
    signature = Signature(
        tuple(x.name for x in inputs),
        (Structure(),) * len(inputs),
        inputs,
        Structure(),
        (spec_of("logits", graph.outputs[0]),),
        updates=tuple(enumerate(state, 2)),
        decoding=decoding,
    )
    return Captured(
        without_inner_rounding(tidied(graph)), signature, functions=step.captured.functions
    )


def capture_decoder(
    model: onnx.ModelProto, file: Path | None, decoding: Decoding, cache_dtype: str | None
) -> Captured:
    """As `capture.capture` gives it. It fills in the size of the vocabulary."""
    step = _step_of(model, file)

    def history(name: str, new: Node) -> Node:
        kept = build.cast(new, DTYPES[cache_dtype] if cache_dtype else new.dtype)
        return build.cast(ops.History(step.past, int(name.endswith("value")))(kept), new.dtype)

    graph = _rejoined(step, history)
    tokens = ops.Input(0, TensorType(DTYPES["int64"], (step.rows,)))()
    given = graph.inputs[0]
    graph = graph.map_nodes(lambda old, x: build.cast(tokens, x.dtype) if old is given else x)
    (logits,) = graph.outputs
    if logits.shape[:2] != (1, step.rows) or not isinstance(words := logits.shape[2], int):
        raise UnsupportedError(f"its logits are {logits.type}, and not a row for each token")
    rows = build.cast(build.reshape(logits, logits.shape[1:]), F32)
    graph = replace(graph, inputs=(tokens,), outputs=(rows,))
    require_every_size(graph, decoding.max_length)
    return _captured(step, graph, [], replace(decoding, vocabulary=words))


def capture_appending(model: onnx.ModelProto, file: Path | None) -> Captured:
    """It takes the tokens, the length of the past, and a buffer with room for each cache."""
    step, buffers, written = _step_of(model, file), dict[str, Node](), dict[str, Node]()
    for at, (node, name) in enumerate(step.joins.items(), 1):
        buffers[name] = ops.Input(
            at, TensorType(node.dtype, replaced(node.shape, 2, _ROOM.value))
        )()

    def extended(name: str, new: Node) -> Node:
        written[name], every = appended(buffers[name], new, step.past)
        return every

    graph = _rejoined(step, extended)
    graph = replace(
        graph,
        inputs=(*graph.inputs, *buffers.values()),
        outputs=(*graph.outputs, *map(written.__getitem__, buffers)),
        given_sizes=(*graph.given_sizes, *((_ROOM.value, SizeSource(x, 2)) for x in buffers)),
        conditions=(*graph.conditions, at_most(step.past + step.rows, _ROOM.value)),
        hints={**graph.hints, _ROOM: 4 * sum(_TYPICAL.values())},
        updates=tuple((at, at) for at in range(1, 1 + len(buffers))),
    )
    return _captured(step, graph, list(buffers), None)
