"""A tensor that is replaced by a gather of its own rows changes in place, as a cache of beams does.

A short stretch of all the rows moves at a time, so those in the way wait in the first cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.ir import ops
from qcompile.ir.arithmetic import ceil_divide, interval
from qcompile.ir.graph import Graph, Node
from qcompile.ir.polynomial import Substitution, product
from qcompile.ir.types import I64, U8, Array, TensorType
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.code import Code
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.cpu.isa.record import InstructionSet
from qcompile.lowering.cpu.pieces import piece_count

_LINE = 64
_MOST_ROWS, _LONGEST_STRETCH, _WAITING_BYTES = 4096, 4096, 1 << 14


@dataclass(frozen=True)
class _Reorder(ops.Write):
    """Operands: the tensor, and for each place along the axis the one that it takes."""

    axis: int
    lowering = "reorder"

    @property
    def name(self) -> str:
        return "gather"

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, sizes: Substitution, *operands: Array) -> Array:
        return ops.Gather(self.axis).evaluate(sizes, *operands)


def reordered_in_place(graph: Graph) -> Graph:
    typical = Substitution(graph.hints)

    def suits(node: Node, given: Node) -> bool:
        if type(node.op) is not ops.Gather or node.inputs[0] is not given:
            return False
        rows, *rest = given.shape[node.op.axis :]
        return (
            [x.shape for x in node.inputs[1:]] == [(rows,)]
            and interval(rows)[1] <= _MOST_ROWS
            and typical.integer(product(rest)) * given.dtype.itemsize >= _LINE
        )

    updated = ((graph.outputs[output], graph.inputs[at]) for output, at in graph.updates)
    if not (found := {node for node, given in updated if suits(node, given)}):
        return graph
    found.difference_update(graph.needed_by_checks())

    def restated(old: Node, node: Node) -> Node:
        if old in found and isinstance(node.op, ops.Gather):
            return _Reorder(False, node.op.axis)(*node.inputs)
        return node

    return graph.map_nodes(restated)


def _copy(code: Code, to: Memory, start: Value, source: Memory, first: Value, size: Value) -> None:
    with code.loop(size >> _LINE.bit_length() - 1, step=_LINE) as at:
        to.store(start + at, source.load(first + at, U8, _LINE))
    with code.loop(size & _LINE - 1, size & -_LINE) as at:
        to.store(start + at, source.load(first + at, U8))


def lower_reorder(isa: InstructionSet, builder: KernelBuilder, node: Node) -> None:
    assert isinstance(node.op, _Reorder)
    if (size := node.type.size) == 0:
        return
    emitter, expander, axis = CpuEmitter(isa), builder.expander, node.op.axis
    code, rows = emitter.code, node.shape[axis]
    most, pitch = int(interval(rows)[1]), product(node.shape[axis + 1 :]) * node.dtype.itemsize
    stretch = min(max(_WAITING_BYTES // most & -_LINE, _LINE), _LONGEST_STRETCH)
    memory, waiting = emitter.function.memory(node), emitter.function.scratch(most * stretch)
    outer, part, row = map(
        expander.loop, (product(node.shape[:axis]), ceil_divide(pitch, stretch), rows)
    )
    index = expander.read(node.inputs[1], (row.value,))

    def source_of(place: Value) -> Value:
        with emitter.at(row, place):
            return emitter.value(index).to(I64)

    @contextmanager
    def changed_rows() -> Iterator[tuple[Value, Value, Value]]:
        """Each with its source, and whether that is overwritten too."""
        with code.loop(emitter.index(rows)) as place, emitter.guarded():
            source = source_of(place)
            with code.when(~source.equals(place)), emitter.guarded():
                yield place, source, ~source_of(source).equals(source)

    with emitter.shared_out([outer, part]):
        step = emitter.index_value(pitch)
        first = emitter.index_value(outer.value * rows * pitch + part.value * stretch)
        length = emitter.index_value(pitch - part.value * stretch).at_most(stretch)
        with changed_rows() as (place, source, waits), code.when(waits):
            _copy(code, waiting, place * stretch, memory, first + source * step, length)
        with changed_rows() as (place, source, waits):
            start = first + place * step
            code.either(
                waits,
                lambda: _copy(code, memory, start, waiting, place * stretch, length),
                lambda: _copy(code, memory, start, memory, first + source * step, length),
            )
    launch = emitter.function.launch(piece_count(size * node.dtype.itemsize), size)
    builder.add(launch, "changed rows, in place")
