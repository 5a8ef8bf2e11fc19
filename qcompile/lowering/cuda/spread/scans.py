"""Kernels in which a team of threads scans each row: running sums, and the positions of a mask."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, ceil_divide, flat_index
from qcompile.ir.graph import Node
from qcompile.ir.ops.reduction import Combiner, identity
from qcompile.ir.polynomial import product
from qcompile.ir.types import F32, F64, I64, DType, TensorType, is_float, replaced
from qcompile.lowering.backend import KernelBuilder
from qcompile.lowering.codegen.functions import FUNCTIONS
from qcompile.lowering.codegen.memory import Variable
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cuda.code import BLOCK_THREADS, WARP
from qcompile.lowering.cuda.emitter import DeviceEmitter
from qcompile.lowering.cuda.moves.schedules import blocks_for, team_for, team_name
from qcompile.lowering.kernels import running
from qcompile.lowering.loops.scalar import Scalar


@dataclass(frozen=True)
class PositionsInParts(ops.Positions):
    """Operands: the vector as rows, and for each row where its positions end."""

    lowering = "positions in parts"

    @property
    def name(self) -> str:
        return "positions"

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(I64, (self.count,))


@contextmanager
def _scanning(
    emitter: DeviceEmitter, along: Loop, element: Scalar, function: Combiner, carried: Variable
) -> Iterator[tuple[Value, Value]]:
    """For each step of the loop: all that comes before its element, and that with the element."""
    code, combine, dtype = emitter.code, FUNCTIONS[function], carried.dtype
    neutral, length = identity(function, dtype), emitter.index(along.extent)
    turns = emitter.index(ceil_divide(along.extent, emitter.team))
    with code.loop(turns, emitter.function.thread & emitter.team - 1, emitter.team) as at:
        own = Variable(code, code.constant(neutral, dtype))
        with code.when(at < length), emitter.at(along, at), emitter.guarded():
            own.set(emitter.value(element).to(dtype))
        before, total = emitter.scanned(combine, own.get(), neutral)
        before = combine(carried.get(), before)
        carried.set(combine(carried.get(), total))
        with code.when(at < length), emitter.at(along, at), emitter.guarded():
            yield before, combine(before, own.get())


def lower_running(builder: KernelBuilder, node: Node) -> None:
    op, expander, emitter = node.op, builder.expander, DeviceEmitter()
    assert isinstance(op, ops.Running)
    length, columns = node.shape[op.axis], product(node.shape[op.axis + 1 :])
    is_short = isinstance(length, int) and length < WARP
    is_ordered = op.function == "mul" and is_float(node.dtype)  # a part of it may overflow
    if node.type.size == 0 or is_short or is_ordered or builder.typical.integer(columns) > 1:
        return running.lower_running(builder, node)
    along, (rows, at) = expander.loop(length), expander.loops(replaced(node.shape, op.axis, 1))
    at, count = replaced(at, op.axis, along.value), product(x.extent for x in rows)
    wide: DType = F64 if node.dtype == F32 and op.function == "add" else node.dtype
    emitter.team = team = team_for(*map(builder.typical.integer, (count, length)))
    element, code = expander.read(node.inputs[0], at), emitter.code
    with emitter.across_grid(rows, team):
        carried = Variable(code, code.constant(identity(op.function, wide), wide))
        with _scanning(emitter, along, element, op.function, carried) as (_, value):
            place = emitter.index(flat_index(at, node.shape) * node.dtype.itemsize)
            emitter.function.memory(node).store(place, value.to(node.dtype))
    launch = emitter.function.launch(blocks_for(count * team), node.type.size)
    builder.add(launch, f"one pass, {team_name(team)}")


def lower_positions(builder: KernelBuilder, node: Node) -> None:
    """Each part fills just its own share, even if the weights changed since they were counted."""
    (weights, ends), expander, emitter = node.inputs, builder.expander, DeviceEmitter()
    part, along = map(expander.loop, weights.shape)
    code, memory, emitter.team = emitter.code, emitter.function.memory(node), BLOCK_THREADS
    with emitter.across_grid([part], BLOCK_THREADS):
        number, count = emitter.index_value(part.value), emitter.index_value(node.shape[0])
        written = Variable(code, code.constant(0))
        with code.when(number > 0), emitter.at(part, number - 1), emitter.guarded():
            written.set(emitter.value(expander.read(ends, (part.value,))))
        end = emitter.value(expander.read(ends, (part.value,))).at_most(count)
        end = number.equals(emitter.index(part.extent - 1)).select(count, end)
        weight = expander.read(weights, (part.value, along.value))
        with _scanning(emitter, along, weight, "add", written) as (start, stop):
            position = emitter.index_value(flat_index((part.value, along.value), weights.shape))
            with emitter.stepping(start, stop.at_most(end), 1) as slot:
                memory.store(slot * 8, position)
        with emitter.stepping(written.get() + emitter.function.thread, end, BLOCK_THREADS) as slot:
            memory.store(slot * 8, code.constant(0))
    launch = emitter.function.launch(blocks_for(part.extent * BLOCK_THREADS), node.type.size)
    builder.add(launch, "a block for each part")
