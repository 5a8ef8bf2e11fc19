"""`qcompile_run`, which launches a stage's kernels and stops at the first that fails."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from qcompile.ir import ops
from qcompile.ir.graph import Node
from qcompile.ir.verify import size_conditions
from qcompile.lowering.codegen.entry.launch_list import LaunchList, Slot, Sum, Table, Term
from qcompile.lowering.codegen.entry.tables import SizeReader, Tables
from qcompile.lowering.codegen.llvm import LlvmCode
from qcompile.lowering.codegen.memory import BufferWords, Variable
from qcompile.lowering.codegen.numbering import Numbering
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.planning.kernel import (
    Argument,
    CallFrame,
    CheckNumber,
    Launch,
    LoweredKernel,
    ThreadScratch,
)
from qcompile.lowering.planning.plan import (
    Arm,
    Conditional,
    Dispatch,
    Plan,
    Repetition,
    Step,
    kernels_of,
)
from qcompile.runtime import frame
from qcompile.runtime.frame import Failure


class Device(Protocol):
    """The part of a back end that the host's code needs."""

    weight_table_slot: int

    def failure_address(self, call: BufferWords, call_address: Value) -> Value: ...

    def read_word(self, code: LlvmCode, call: BufferWords, address: Value) -> Value: ...


class RunFunction:
    def __init__(
        self,
        plan: Plan,
        tables: Tables,
        device: Device,
        numbering: Numbering,
        timed: Sequence[Sequence[LoweredKernel]],
    ) -> None:
        """Each group in `timed` has a timer, and one more serves the kernels in none."""
        self._plan, self._tables, self._device = plan, tables, device
        self._timers = {kernel: at for at, group in enumerate(timed) for kernel in group}
        self._spare_timer = len(timed)
        self._check_numbers: dict[Node, int] = {}
        self._moving: dict[Node, Value] = {}  # addresses that differ between runs of a region
        self._outputs = {node: at for at, node in reversed(list(enumerate(plan.outputs)))}
        self._stage_of = {x: at for at, stage in enumerate(plan.stages) for x in stage.arena.below}
        self._number_of = numbering
        self.numbers: dict[LoweredKernel, list[int]] = {}

        code = self._code = LlvmCode()
        self._call_address, stage_number = code.integer_parameter(), code.integer_parameter()
        self._call = code.words_at(self._call_address)
        self._sizes = code.words_at(self._call.load(frame.SIZES))
        counts = (len(x.arguments) for kernel in kernels_of(plan.steps) for x in kernel.launches)
        self._list = LaunchList(code, self._call, code.stack_words(max(counts, default=1)))
        self._failure_address = device.failure_address(self._call, self._call_address)
        for number, stage in enumerate(plan.stages):
            with code.when(stage_number.equals(number)):
                self._stage = number
                self._steps(stage.steps, tables.reader(code, self._sizes, number))
                if stage.measures is not None:
                    self._sizes.store(
                        tables.slots[stage.measures[0]], self._read(stage.measures[1])
                    )
        self.function = code.function()

    def _read(self, scalar: Node) -> Value:
        return self._device.read_word(self._code, self._call, self._address(scalar))

    def _steps(self, steps: Sequence[Step], size: SizeReader) -> None:
        for step in steps:
            if not isinstance(step, LoweredKernel):
                self._list.flush()
            if isinstance(step, Conditional):
                arms = (partial(self._arm, arm, size.nested()) for arm in step.arms)
                self._code.either(self._read(step.choice) > 0, *arms)
            elif isinstance(step, Repetition):
                self._repeat(step, size)
            elif isinstance(step, Dispatch):
                self._dispatch(step, size)
            else:
                self._refuse_empty_axes(step.checks, size)
                for launch in step.launches:
                    self._launch(step, launch, size)
        self._list.flush()

    def _arm(self, arm: Arm, size: SizeReader) -> None:
        for condition in size_conditions(arm.region):
            self._tables.require(self._code, condition, size, self._call)
        self._steps(arm.steps, size)

    def _repeat(self, loop: Repetition, size: SizeReader) -> None:
        op, code, (body, end) = loop.node.op, self._code, loop.arms
        assert isinstance(op, ops.Loop)
        taken, limit = Variable(code, size(op.start)), size(op.limit)
        reading = [Variable(code, self._address(state.first)) for state in loop.states]

        def is_going() -> Value:
            going = taken.get() < limit
            if op.stops_early:
                going &= self._device.read_word(code, self._call, reading[0].get()) > 0
            return going

        def enter() -> SizeReader:
            for state, address in zip(loop.states, reading, strict=True):
                self._moving |= dict.fromkeys(state.readers, address.get())
            return size.nested({op.step: taken.get()})

        going = Variable(code, is_going())
        with code.while_(going):
            inner, is_odd = enter(), (taken.get() & 1) > 0
            for state in (x for x in loop.states if x.buffers):
                self._moving[state.writer] = is_odd.select(*map(self._address, state.buffers))
            for row, stack in loop.stacks.items():
                self._moving[row] = self._address(stack) + inner(op.step.value * row.type.nbytes)
            self._arm(body, inner)
            for state, address in zip(loop.states, reading, strict=True):
                address.set(self._moving[state.writer])
            taken.set(taken.get() + 1)
            going.set(is_going() & self._call.load(frame.STATUS).equals(0))
        self._arm(end, enter())

    def _dispatch(self, step: Dispatch, size: SizeReader) -> None:
        op, code, start = step.node.op, self._code, self._code.constant(0)
        assert isinstance(op, ops.Experts)
        for at, (arm, writer) in enumerate(zip(step.arms, step.writers, strict=True)):
            end = self._device.read_word(code, self._call, self._address(step.ends) + 8 * at)
            with code.when(end > start):
                before = size.nested({op.rows: start})
                for part, whole in ((arm.region.inputs[0], step.matrix), (writer, step.result)):
                    self._moving[part] = self._address(whole) + before(part.type.nbytes)
                self._arm(arm, size.nested({op.rows: end - start}))
            start = end

    def _launch(self, kernel: LoweredKernel, launch: Launch, size: SizeReader) -> None:
        self.numbers.setdefault(kernel, []).append(number := self._number_of(launch))
        self._list.add(
            number,
            self._timers.get(kernel, self._spare_timer),
            size.pieces(launch.work, launch.pieces),
            [self._value_of(argument, size) for argument in launch.arguments],
            may_fail=CallFrame() in launch.arguments,
        )

    def _value_of(self, argument: Argument, size: SizeReader) -> Sum:
        if isinstance(argument, Node):
            return self._place(argument)
        if isinstance(argument, CallFrame):
            return self._failure_address, 0
        if isinstance(argument, ThreadScratch):
            if argument.part == "stride":
                return self._plan.stages[self._stage].scratch_bytes, 0
            return Slot(Table.CALL, self._tables.layout.arenas_slot + self._stage), 0
        if not isinstance(argument, CheckNumber):
            return argument if isinstance(argument, int) else size(argument), 0
        if (check := argument.check) not in self._check_numbers:
            failure = Failure("index", str(check.origin))
            if isinstance(check.op, ops.CheckValue):
                failure = Failure("value", f"{check.origin}: {check.op.problem}")
            self._check_numbers[check] = self._tables.number(failure)
        return self._check_numbers[check], 0

    def _refuse_empty_axes(self, checks: Sequence[Node], size: SizeReader) -> None:
        """Kernels force a bad index into range, but an empty axis has no element to force it to."""
        for check in checks:
            assert isinstance(check.op, ops.CheckIndex)
            if not isinstance(check.op.size, int) or check.op.size == 0:
                self._list.flush()
                failure = Failure(
                    "empty", f"{check.origin}: every index is out of range for an axis of size 0"
                )
                self._tables.fail_if(
                    self._code,
                    size(check.op.size).equals(0) & (size(check.type.size) > 0),
                    self._call,
                    self._tables.number(failure),
                )

    def _address(self, node: Node) -> Value:
        start, offset = self._place(node)
        return self._value(start) + self._value(offset)

    def _value(self, term: Term) -> Value:
        if not isinstance(term, Slot):
            return self._code.value(term)
        if term.table is Table.WEIGHTS:
            table = self._call.load(self._device.weight_table_slot)
            return self._code.words_at(table).load(term.number)
        return (self._call if term.table is Table.CALL else self._sizes).load(term.number)

    def _place(self, node: Node) -> Sum:
        plan, layout = self._plan, self._tables.layout
        while node in plan.aliases and node not in self._moving:
            node = plan.aliases[node]
        if node in self._moving:
            return self._moving[node], 0
        node = plan.aliases.home(node)
        if isinstance(node.op, ops.Constant):
            block, slot = Slot(Table.CALL, frame.WEIGHTS), plan.weights.slots.get(node)
            if slot is None:
                return block, plan.weights.offsets[node]
            return block, Slot(Table.WEIGHTS, slot)
        if isinstance(node.op, ops.Input):
            return Slot(Table.CALL, frame.INPUTS + node.op.position), 0
        if node in self._outputs:
            return Slot(Table.CALL, layout.outputs_slot + self._outputs[node]), 0
        arena = Slot(Table.CALL, layout.arenas_slot + self._stage_of[node])
        return arena, Slot(Table.SIZES, self._tables.offset_slots[node])
