"""Lowers each stored node to the launches that compute it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from qcompile.ir import ops
from qcompile.ir.arithmetic import Loop, flat_index
from qcompile.ir.graph import Node, topological
from qcompile.ir.polynomial import Dim, Substitution, product, symbols_of, total
from qcompile.ir.types import BOOL, I64
from qcompile.lowering import tables
from qcompile.lowering.emit import Emitter
from qcompile.lowering.expand import Expander
from qcompile.lowering.fusion import is_given, without_reshapes
from qcompile.lowering.nests import Nest, linearize, stride
from qcompile.lowering.products import winograd
from qcompile.lowering.products.product import Product, Streamed
from qcompile.lowering.products.schedule import ProductSchedule
from qcompile.lowering.products.streamed import StreamedSchedule
from qcompile.lowering.routine import Launch, Routine
from qcompile.lowering.scalar import Apply, Checked, Reduction, Segment, walk
from qcompile.lowering.schedules import SCHEDULES
from qcompile.lowering.schedules.job import Job
from qcompile.lowering.schedules.loops import PIECE_BYTES, piece_count, serially, shared_out
from qcompile.lowering.tir import Variable
from qcompile.report import Kernel
from qcompile.targets import Target

# The cost of one element, in bytes of a plain copy.
_SCALAR_COST = 8


@dataclass
class Lowered:
    """One kernel. Its launches run in order."""

    result: Node
    fused: list[Node]
    launches: list[Launch] = field(default_factory=list)
    schedules: list[str] = field(default_factory=list)
    checks: list[Node] = field(default_factory=list)

    def described(self) -> Kernel:
        unnamed = ops.Reshape | ops.CheckIndex | ops.Iota | ops.Size | ops.Broadcast
        names = [node.op.name for node in self.fused if not isinstance(node.op, unnamed)]
        schedule = "; ".join(dict.fromkeys(self.schedules)) or "nothing to write"
        heavy = Product | Streamed | winograd.WinogradOutput | ops.Reduce | ops.SumSegments
        main = [node.origin for node in self.fused if isinstance(node.op, heavy)]
        origins = [*main, *(node.origin for node in reversed(self.fused))]
        place = next((x.module for x in origins if x.module), origins[0].location)
        sources = tuple(dict.fromkeys(node.origin.name for node in self.fused))
        return Kernel(
            "+".join(dict.fromkeys(names)) or "copy",
            schedule,
            str(self.result.type),
            place,
            (),
            sources,
        )


class ProductLike(Protocol):
    def launch(self, result: Node) -> Launch: ...


class KernelBuilder:
    def __init__(self, target: Target, stored: Container[Node], typical: Substitution) -> None:
        self._target, self._stored, self._typical = target, stored, typical
        self._checked: set[Node] = set()

    def _emitter(self) -> Emitter:
        return Emitter(Routine(self._target))

    def _product(self, expander: Expander, node: Node) -> ProductLike:
        if isinstance(node.op, Streamed):
            return StreamedSchedule(Routine(self._target), expander, node)
        return ProductSchedule(Routine(self._target), expander, node, self._typical)

    def _shared_out(self, emitter: Emitter, loops: Sequence[Loop]) -> AbstractContextManager[None]:
        return shared_out(emitter, loops)

    def _pieces(self, elements: Dim) -> Dim:
        return piece_count(elements * _SCALAR_COST)

    def lower(self, result: Node) -> Lowered:
        fused = [x for x in topological(result.inputs, self._stored) if not is_given(x)]
        kernel = Lowered(result, [*fused, result])
        expander = Expander(self._stored)
        anchor = next(
            (
                x
                for x in kernel.fused
                if isinstance(x.op, Product | Streamed | winograd.WinogradOutput)
            ),
            None,
        )
        if isinstance(result.op, winograd.WinogradInput):
            image = without_reshapes(result.inputs[0])
            kernel.launches.append(
                winograd.input_launch(Routine(self._target), expander, result, image)
            )
            kernel.schedules.append("6 x 6 windows")
        elif anchor is not None and isinstance(anchor.op, winograd.WinogradOutput):
            kernel.launches.append(
                winograd.output_launch(Routine(self._target), expander, anchor, result)
            )
            kernel.schedules.append("4 x 4 blocks")
        elif anchor is not None:
            schedule = self._product(expander, anchor)
            kernel.launches.append(schedule.launch(result))
            kernel.schedules.append(str(schedule))
        elif isinstance(result.op, ops.Positions):
            self._positions(kernel, expander)
        elif isinstance(result.op, ops.Scatter | ops.Write):
            self._scatter(kernel, expander, result.op)
        else:
            loops, at = expander.loops(result.shape, fuse_checks=True)
            if result.type.size != 0:
                self._run(
                    kernel,
                    expander,
                    Nest(loops, flat_index(at, result.shape), expander.compute(result, at)),
                )
        kernel.checks = [
            x for x in kernel.fused if isinstance(x.op, ops.CheckIndex) and x not in self._checked
        ]
        self._checked.update(kernel.checks)
        unfused = [x for x in kernel.checks if x not in expander.fused_checks and x.type.size != 0]
        kernel.launches[:0] = filter(None, map(self._check, unfused))
        return kernel

    def _run(
        self, kernel: Lowered, expander: Expander, whole: Nest, *, accumulate: bool = False
    ) -> None:
        """All the nests of a kernel share each piece, so they touch the same memory at one time."""
        routine = Routine(self._target)
        emitter, work = Emitter(routine), []
        nests = linearize(whole, expander.loop)
        for nest in nests:
            job = Job(emitter, nest, kernel.result, expander.loop, accumulate)
            with (
                routine.code.when(routine.code.value(emitter.index(nest.size)) > 0),
                emitter.guarded(),
            ):
                name = next(filter(None, (schedule(job) for schedule in SCHEDULES)))
            is_scalar = name.startswith("single")
            kernel.schedules.append(", ".join([name, *self._table_methods(nest, is_scalar)]))
            work.append(nest.size * (_SCALAR_COST if is_scalar else kernel.result.dtype.itemsize))
            for item in walk(nest.value):
                if isinstance(item, Reduction):
                    rows = (loop.extent for loop in nest.loops if loop in item.symbols)
                    work.append(product(rows) * product(item.dims) * item.dtype.itemsize)
                elif isinstance(item, Segment) and nest.loops:
                    work.append(item.loop.extent * nest.loops[-1].extent * item.dtype.itemsize)
        pieces = piece_count(total(work), PIECE_BYTES * (1 + len(nests) // 8))
        kernel.launches.append(routine.launch(pieces, whole.size))

    def _table_methods(self, nest: Nest, is_scalar: bool) -> list[str]:
        lookups = [(x.op, x.children[0]) for x in walk(nest.value) if isinstance(x, Apply)]
        methods = (
            "table" if is_scalar else tables.method(op, codes.dtype, self._target)
            for op, codes in lookups
            if isinstance(op, ops.Lookup)
        )
        return list(dict.fromkeys(methods))

    def _scatter(self, kernel: Lowered, expander: Expander, op: ops.Scatter | ops.Write) -> None:
        data, values, *indices = kernel.result.inputs
        if data.type.size == 0:
            return
        if isinstance(op, ops.Scatter):
            loops, at = expander.loops(data.shape)
            self._run(
                kernel, expander, Nest(loops, flat_index(at, data.shape), expander.read(data, at))
            )
        if values.type.size != 0:
            loops, at = expander.loops(values.shape)
            place = expander.indexed(
                data, op.axis if isinstance(op, ops.Scatter) else 0, indices, at
            )
            ordered = frozenset(
                x for x in loops if not any(_follows(each, x, loops) for each in place)
            )
            nest = Nest(loops, flat_index(place, data.shape), expander.read(values, at), ordered)
            self._run(kernel, expander, nest, accumulate=op.accumulate)

    def _check(self, check: Node) -> Launch | None:
        expander, emitter = Expander(self._stored), self._emitter()
        loops, at = expander.loops(check.shape)
        index = expander.compute(check, at)
        if not isinstance(index, Checked):  # proved to be in range
            return None
        with self._shared_out(emitter, loops):
            emitter.value(Checked(check, index.name, index.children[0], reports=True))
        return emitter.routine.launch(self._pieces(check.type.size), check.type.size)

    def _positions(self, kernel: Lowered, expander: Expander) -> None:
        if kernel.result.inputs[0].type.size != 0:
            emitter = self._emitter()
            with self._shared_out(emitter, []):
                self._scan(kernel, expander, emitter)
            kernel.launches.append(emitter.routine.launch(1, kernel.result.type.size))
            kernel.schedules.append("serial scan")

    def _scan(self, kernel: Lowered, expander: Expander, emitter: Emitter) -> None:
        (weights,), routine, code = kernel.result.inputs, emitter.routine, emitter.code
        loops, at = expander.loops(weights.shape)
        memory, last = (
            routine.memory(kernel.result),
            code.value(emitter.index(kernel.result.shape[0] - 1)),
        )
        written = Variable(code, code.constant(0))
        with serially(emitter, loops):
            weight, start = emitter.value(expander.read(weights, at)).to(I64), written.get()
            position = code.value(emitter.index(at[0]))
            if (
                weights.dtype == BOOL
            ):  # written whether or not the bit is set: no branch to mispredict
                with code.when(start <= last):
                    memory.store(start * 8, position)
            else:
                with code.loop(weight.at_most(last + 1 - start), start) as slot:
                    memory.store(slot * 8, position)
            written.set(start + weight)
        # Only if another thread changed the weights since they were counted.
        with code.loop(last + 1 - written.get(), written.get()) as slot:
            memory.store(slot * 8, code.constant(0))


def _follows(coordinate: Dim, loop: Loop, loops: tuple[Loop, ...]) -> bool:
    """Whether this loop alone moves the coordinate, so that it never meets an element twice."""
    step = stride(coordinate, loop)
    return isinstance(step, int) and step != 0 and symbols_of(coordinate) & set(loops) == {loop}
