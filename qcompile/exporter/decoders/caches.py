"""Gives a traced step its cache, and the signature that goes with that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qcompile.exporter.captured import Captured
from qcompile.ir import build, ops
from qcompile.ir.graph import Graph, Node, State, at_most
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import TensorType, replaced
from qcompile.signature import Leaf, Signature, Structure, TensorSpec


def spec_of(name: str, x: Node) -> TensorSpec:
    shape = tuple(n if isinstance(n, int) else str(n) for n in x.shape)
    return TensorSpec(name, x.dtype.name, shape, tuple(range(x.rank)))


def _with_graph(captured: Captured, graph: Graph, inputs: Sequence[Leaf]) -> Captured:
    """The last inputs are the state."""
    signature, first = captured.signature, len(inputs) - len(graph.state)
    state = [x for x in inputs[first:] if isinstance(x, TensorSpec)]
    signature = replace(
        signature,
        names=tuple(x.name for x in inputs),
        arguments=(Structure(),) * len(inputs),
        inputs=tuple(inputs),
        outputs=(spec_of(signature.outputs[0].name, graph.outputs[0]),),
        updates=tuple(enumerate(state, first)),
    )
    return replace(captured, graph=graph, signature=signature)


def with_pools(captured: Captured, graph: Graph, names: Sequence[str], recurrent: int) -> Captured:
    """`graph` is the step as many sequences share it."""
    step = _with_graph(captured, graph, list(map(spec_of, names, graph.inputs)))
    decoding = step.signature.decoding
    assert decoding is not None
    piece = min(decoding.piece, decoding.max_length)  # the trace may hold for no more rows
    decoding = replace(decoding, piece=piece, block=graph.block_tokens, recurrent=recurrent)
    return replace(step, signature=replace(step.signature, decoding=decoding))


def as_encoder(captured: Captured, graph: Graph, name: str) -> Captured:
    """`graph` takes the source, and gives its length and its blocks of keys and values."""
    names = ["length", *(f"blocks_{at}" for at in range(len(graph.outputs) - 1))]
    result = Structure("tuple", (Structure(),) * len(names))
    inputs, outputs = (spec_of(name, graph.inputs[0]),), tuple(map(spec_of, names, graph.outputs))
    sizes = tuple((size, replace(place, input=name)) for size, place in graph.given_sizes)
    signature = Signature((name,), (Structure(),), inputs, result, outputs)
    return Captured(replace(graph, given_sizes=sizes), signature, functions=captured.functions)


def appended(buffer: Node, new: Node, past: Dim) -> tuple[Node, Node]:
    """The buffer with these keys or values written in place, and its part that is in use."""
    places = [build.iota(size, axis, 4) for axis, size in enumerate(new.shape)]
    places[2] = build.math("add", places[2], past)
    written = ops.Write(accumulate=False)(buffer, new, *places)
    return written, build.take_slice(written, 2, 0, past + new.shape[2])


def with_own_cache(captured: Captured) -> Captured:
    """A step for one sequence, which writes its cache in place and gives its last row's logits."""
    graph, decoding = captured.graph, captured.signature.decoding
    assert decoding is not None
    found = [x for x in graph.nodes if isinstance(x.op, ops.History)]
    roles = ([x for x in found if getattr(x.op, "role", None) == role] for role in (0, 1))
    uses = [node for pair in zip(*roles, strict=True) for node in pair]
    inputs = {
        node: ops.Input(at, TensorType(node.dtype, replaced(node.shape, 2, decoding.max_length)))()
        for at, node in enumerate(uses, len(graph.inputs))
    }
    names = [f"{role}_{layer}" for layer in range(len(uses) // 2) for role in ("keys", "values")]
    written, (count, end) = dict(inputs), (uses[0].inputs[0].shape[2], uses[0].shape[2])

    def visit(old: Node, node: Node) -> Node:
        if isinstance(node.op, ops.IsLong):
            is_long = build.math("lt", node.op.switch, ops.Size(end)())
            return build.broadcast(is_long, node.shape)
        if not isinstance(node.op, ops.History):
            return node
        written[old], every = appended(inputs[old], node.inputs[0], node.op.past)
        return every

    graph = graph.map_nodes(visit)
    last = build.flatten(build.take_slice(graph.outputs[0], 0, count - 1, 1))
    graph = replace(
        graph,
        inputs=(*graph.inputs, *inputs.values()),
        outputs=(last, *written.values()),
        conditions=(*graph.conditions, at_most(end, decoding.max_length), at_most(count, end)),
        updates=tuple((1 + at, len(graph.inputs) + at) for at in range(len(inputs))),
        state=tuple(State(len(graph.inputs) + at, 2) for at in range(len(inputs))),
    )
    return _with_graph(
        captured, graph, [*captured.signature.inputs, *map(spec_of, names, inputs.values())]
    )
