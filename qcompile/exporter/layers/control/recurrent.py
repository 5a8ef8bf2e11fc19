"""One direction of an LSTM, a GRU or a plain recurrent layer.

The inputs of all steps are multiplied at once, and only the state's product is left in the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from qcompile.exporter.layers.control.loops import Turn, flipped, repeated, row_of
from qcompile.exporter.layers.products import matmul_of
from qcompile.exporter.sizes import SizeRecord
from qcompile.ir import build
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim

Function = Callable[[Node], Node]
_add, _mul = partial(build.math, "add"), partial(build.math, "mul")
SIGMOID, TANH = partial(build.math, "sigmoid"), partial(build.math, "tanh")


def _unchanged(x: Node) -> Node:
    return x


@dataclass(frozen=True)
class Linear:
    weights: Node  # [terms, gates * width]
    bias: Node | None = None
    rounding: Function = _unchanged  # quantizes and dequantizes the operand, in a dynamic layer

    def __call__(self, x: Node) -> Node:
        sums = matmul_of(self.rounding(x), self.weights)
        return sums if self.bias is None else _add(sums, self.bias)

    def columns(self, start: Dim, count: Dim) -> Linear:
        bias = self.bias and build.take_slice(self.bias, 0, start, count)
        return Linear(build.take_slice(self.weights, 1, start, count), bias, self.rounding)


def _gates(sums: Node, order: str) -> dict[str, Node]:
    width = floor_divide(sums.shape[1], len(order))
    return {name: build.take_slice(sums, 1, at * width, width) for at, name in enumerate(order)}


@dataclass(frozen=True)
class Lstm:
    """The gates are input, forget, cell and output."""

    hidden: Linear
    order: str
    activations: Sequence[Function] = (SIGMOID, TANH, TANH)
    peepholes: Node | None = None  # for the input, output and forget gates
    is_coupled: bool = False  # whether it forgets as much as it takes in
    projection: Linear | None = None

    def __call__(self, given: Node, states: Sequence[Node]) -> list[Node]:
        (hidden, cell), (gating, squashing, finishing) = states, self.activations
        sums = _gates(_add(self.hidden(hidden), given), self.order)
        peepholes = self.peepholes and _gates(build.along(self.peepholes, 1, 2), "iof")

        def gate(name: str, seen: Node) -> Node:
            return gating(
                _add(sums[name], _mul(peepholes[name], seen)) if peepholes else sums[name]
            )

        taken = gate("i", cell)
        kept = build.math("sub", 1, taken) if self.is_coupled else gate("f", cell)
        cell = _add(_mul(kept, cell), _mul(taken, squashing(sums["c"])))
        hidden = _mul(gate("o", cell), finishing(cell))
        return [self.projection(hidden) if self.projection else hidden, cell]


@dataclass(frozen=True)
class Gru:
    """The gates are reset, update (z) and new, which is the last."""

    hidden: Linear
    order: str
    activations: Sequence[Function] = (SIGMOID, TANH)
    resets_first: bool = False  # whether the reset gate scales the state, and not its product

    def __call__(self, given: Node, states: Sequence[Node]) -> list[Node]:
        (hidden,), (gating, squashing) = states, self.activations
        width, inputs = hidden.shape[1], _gates(given, self.order)
        count = 2 if self.resets_first else 3
        sums = _gates(self.hidden.columns(0, count * width)(hidden), self.order[:count])
        reset, update = (gating(_add(inputs[name], sums[name])) for name in "rz")
        if self.resets_first:
            recalled = self.hidden.columns(2 * width, width)(_mul(reset, hidden))
        else:
            recalled = _mul(reset, sums["n"])
        new = squashing(_add(inputs["n"], recalled))
        return [_add(_mul(build.math("sub", hidden, new), update), new)]


@dataclass(frozen=True)
class Plain:
    hidden: Linear
    activation: Function

    def __call__(self, given: Node, states: Sequence[Node]) -> list[Node]:
        return [self.activation(_add(self.hidden(states[0]), given))]


def over_steps(
    sizes: SizeRecord,
    x: Node,
    first: Sequence[Node],
    inputs: Linear,
    cell: Lstm | Gru | Plain,
    lengths: Node | None,
    *,
    reverse: bool,
) -> list[Node]:
    """For `x` of [step, batch, feature]: the hidden state at each step, and the last states.

    Past its length, a sequence keeps its states and gives zeros.
    """
    given, count, zero = inputs(x), x.shape[0], build.scalar(0, x.dtype)

    def body(step: Dim, states: list[Node]) -> Turn:
        at = count - 1 - step if reverse else step
        if lengths is None:
            after = cell(row_of(given, at), states)
            return Turn(after, after[:1])
        is_live = build.math("lt", at, build.along(lengths, 0, 2))
        # Zeros keep an idle sequence out of the range of a dynamic quantize.
        after = cell(row_of(given, at), [build.where(is_live, states[0], zero), *states[1:]])
        kept = [build.where(is_live, *pair) for pair in zip(after, states, strict=True)]
        return Turn(kept, [build.where(is_live, after[0], zero)])

    last, (outputs,) = repeated(sizes, count, first, body)
    return [flipped(outputs) if reverse else outputs, *last]
