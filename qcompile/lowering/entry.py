"""The two functions that a caller sees: one derives and checks sizes, one runs the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qcompile.ir import ops
from qcompile.ir.evaluate import solve_sizes
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Atom, Dim, Symbol, symbols_of
from qcompile.ir.types import F64, I64
from qcompile.ir.verify import size_conditions
from qcompile.lowering.arena import ALIGNMENT
from qcompile.lowering.indices import emit_atom, emit_polynomial
from qcompile.lowering.kernels import Lowered
from qcompile.lowering.plan import Plan
from qcompile.lowering.routine import Argument, CallFrame, CheckNumber, Launch
from qcompile.lowering.tir import Code, Index, Value, Words
from qcompile.lowering.writes import in_place_outputs, memory_of
from qcompile.runtime import frame
from qcompile.runtime.frame import Failure, Layout
from qcompile.targets import Target

MOST_BYTES = 2**48


class _Sizes:
    """Emits polynomials of the symbols in a size table."""

    def __init__(self, code: Code, table: Words, slots: dict[Atom, int]) -> None:
        self._code, self._table, self._slots = code, table, slots
        self._known: dict[Atom, Value] = {}

    def __call__(self, dim: Dim) -> Value:
        return self._code.value(emit_polynomial(dim, self._atom))

    def _atom(self, atom: Atom) -> Index:
        if atom not in self._known:
            slot = self._slots.get(atom)
            self._known[atom] = (
                emit_atom(self._code, atom, self) if slot is None else self._table.load(slot)
            )
        return self._known[atom]


class Entry:
    def __init__(self, plan: Plan, target: Target) -> None:
        self._on_gpu = target.is_cuda
        self._plan, graph = plan, plan.graph
        self.failures: list[Failure] = []
        self._given = [Symbol(f"given{at}", -(2**63)) for at in range(len(graph.given_sizes))]
        self._solved = solve_sizes(
            (f, g.value) for (f, _), g in zip(graph.given_sizes, self._given, strict=True)
        )
        symbols = [*self._solved, *(symbol for symbol, _ in graph.measured_sizes)]
        self._results = [
            *(dim for node in graph.outputs for dim in node.shape if not isinstance(dim, int)),
            *graph.size_outputs,
        ]
        scratch = [node for stage in plan.stages for node in stage.arena.below]
        self.layout = Layout(
            given=len(self._given),
            symbols=tuple(map(repr, symbols)),
            results=len(self._results),
            stages=len(plan.stages),
            scratch=len(scratch),
            inputs=len(graph.inputs),
            output_shapes=tuple(
                tuple(d if isinstance(d, int) else None for d in node.shape)
                for node in graph.outputs
            ),
            in_place=in_place_outputs(graph),
        )
        self._slots = {
            atom: slot for slot, atom in enumerate([*self._given, *symbols], frame.GIVEN_SIZES)
        }
        self._offset_slots = {
            node: slot for slot, node in enumerate(scratch, self.layout.scratch_slot)
        }
        self._check_numbers: dict[Node, int] = {}

    def _number(self, failure: Failure) -> int:
        self.failures.append(failure)
        return len(self.failures)

    def _fail_if(self, code: Code, failed: Value, table: Words, number: int) -> None:
        with code.when(failed):
            table.store(frame.STATUS, number)
            code.leave()

    def sizes_function(self) -> Any:
        """`(sizes, stage)`: fills in the symbols, the size of the stage's arena and the results."""
        code, graph = Code(), self._plan.graph
        table, stage_number = code.words_at(code.integer_parameter()), code.integer_parameter()
        conditions = list(size_conditions(graph))
        tensors = [node for node in graph.nodes if any(map(symbols_of, node.shape))]
        known: set[Atom] = set(self._solved)
        for number, stage in enumerate(self._plan.stages):
            with code.when(stage_number.equals(number)):
                size = _Sizes(code, table, self._slots)
                if number == 0:
                    self._bind_symbols(code, table, size)
                for condition in [c for c in conditions if symbols_of(c.margin) <= known]:
                    conditions.remove(condition)
                    failure = Failure(
                        "input", f"the model was compiled for sizes with {condition.text}"
                    )
                    self._fail_if(code, size(condition.margin) < 0, table, self._number(failure))
                # In double, which cannot wrap around as the products of sizes could.
                too_large = self._number(
                    Failure("input", f"a tensor would have more than {MOST_BYTES:,} elements")
                )
                for shape in dict.fromkeys(
                    x.shape for x in tensors if all(symbols_of(d) <= known for d in x.shape)
                ):
                    elements = code.constant(1.0, F64)
                    for dim in shape:
                        elements = elements * size(dim).to(F64)
                    self._fail_if(code, elements > float(MOST_BYTES), table, too_large)
                ends: dict[Node, Value] = {}
                top = code.constant(0)
                for node, below in stage.arena.below.items():
                    offset = code.constant(0)
                    for other in below:
                        offset = offset.at_least(ends[other])
                    table.store(self._offset_slots[node], offset)
                    ends[node] = (offset + size(node.type.nbytes) + (ALIGNMENT - 1)) & -ALIGNMENT
                    top = top.at_least(ends[node])
                table.store(self.layout.arena_bytes_slot, top)
                for slot, dim in enumerate(
                    self._results if stage.measures is None else (), self.layout.results_slot
                ):
                    table.store(slot, size(dim))
            known |= {stage.measures[0]} if stage.measures else set()
        return code.function()

    def _bind_symbols(self, code: Code, table: Words, size: _Sizes) -> None:
        for symbol, value in self._solved.items():
            table.store(self._slots[symbol], size(value))
        for at, (formula, phrase) in enumerate(self._plan.graph.given_sizes):
            fits = size(formula).equals(size(self._given[at].value))
            for symbol in symbols_of(formula):
                fits = (
                    fits
                    & (size(symbol.value) >= max(symbol.interval[0], -MOST_BYTES))
                    & (size(symbol.value) <= MOST_BYTES)
                )
            failure = Failure("input", f"{phrase} must be {formula}", frame.GIVEN_SIZES + at)
            self._fail_if(code, ~fits, table, self._number(failure))

    def run_function(
        self, number_of: Callable[[Launch], int], listed: Sequence[Sequence[Lowered]]
    ) -> Any:
        """`(call, stage)`: launches the stage's kernels, and stops at the first that fails.

        Each group in `listed` has a timer, and one more serves the kernels in none.
        """
        timers = {kernel.result: at for at, group in enumerate(listed) for kernel in group}
        code = Code()
        call_address, stage_number = code.integer_parameter(), code.integer_parameter()
        call = code.words_at(call_address)
        table = code.words_at(call.load(frame.SIZES))
        launches = [launch for kernel in self._plan.kernels for launch in kernel.launches]
        arguments = code.stack_words(max((len(launch.arguments) for launch in launches), default=1))
        for number, stage in enumerate(self._plan.stages):
            with code.when(stage_number.equals(number)):
                size = _Sizes(code, table, self._slots)

                def value_of(argument: Argument, size: _Sizes = size) -> Value:
                    if isinstance(argument, Node):
                        return self._address(argument, call, table)
                    if isinstance(argument, CheckNumber):
                        return code.constant(self._check_number(argument.check))
                    if isinstance(argument, CallFrame):
                        return call.load(frame.FLAG) if self._on_gpu else call_address
                    return size(argument)

                for kernel in stage.kernels:
                    self._refuse_empty_axes(code, call, kernel.checks, size)
                    for launch in kernel.launches:
                        for slot, argument in enumerate(launch.arguments):
                            arguments.store(slot, value_of(argument))
                        pieces = (size(launch.work) > 0).select(size(launch.pieces), 0)
                        code.extern(
                            "qcompile_launch",
                            call,
                            code.constant(number_of(launch)),
                            arguments,
                            pieces,
                            code.constant(timers.get(kernel.result, len(listed))),
                        )
                        if CallFrame() in launch.arguments:
                            with code.when(call.load(frame.STATUS) > 0):
                                code.leave()
                if stage.measures is not None:
                    symbol, node = stage.measures
                    if self._on_gpu:
                        measured = code.extern("qcompile_measure", call, value_of(node), dtype=I64)
                    else:
                        measured = code.words_at(value_of(node)).load(0)
                    table.store(self._slots[symbol], measured)
        return code.function()

    def _refuse_empty_axes(
        self, code: Code, call: Words, checks: Sequence[Node], size: _Sizes
    ) -> None:
        """Kernels force a bad index into range, but an empty axis has no element to force it to."""
        for check in checks:
            assert isinstance(check.op, ops.CheckIndex)
            if not isinstance(check.op.size, int) or check.op.size == 0:
                failure = Failure(
                    "empty", f"{check.origin}: every index is out of range for an axis of size 0"
                )
                self._fail_if(
                    code,
                    size(check.op.size).equals(0) & (size(check.type.size) > 0),
                    call,
                    self._number(failure),
                )

    def _check_number(self, check: Node) -> int:
        if check not in self._check_numbers:
            self._check_numbers[check] = self._number(Failure("index", str(check.origin)))
        return self._check_numbers[check]

    def _address(self, node: Node, call: Words, table: Words) -> Value:
        plan, layout, node = self._plan, self.layout, memory_of(node)
        if isinstance(node.op, ops.Constant):
            return call.load(frame.WEIGHTS) + plan.weights[node]
        if isinstance(node.op, ops.Input):
            return call.load(frame.INPUTS + node.op.position)
        if node in plan.outputs:
            return call.load(layout.outputs_slot + plan.outputs.index(node))
        stage = next(
            number for number, stage in enumerate(plan.stages) if node in stage.arena.below
        )
        return call.load(layout.arenas_slot + stage) + table.load(self._offset_slots[node])
