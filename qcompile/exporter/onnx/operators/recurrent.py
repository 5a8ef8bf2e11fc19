"""LSTM, GRU and RNN, and ONNX Runtime's dynamically quantized LSTM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.control.loops import row_of
from qcompile.exporter.layers.control.recurrent import (
    Function,
    Gru,
    Linear,
    Lstm,
    Plain,
    over_steps,
)
from qcompile.exporter.layers.precision import single
from qcompile.exporter.onnx.operators.quantization import dequantized, dynamic_quantize
from qcompile.exporter.onnx.registry import MICROSOFT, Call, translates
from qcompile.exporter.onnx.values import node_of
from qcompile.ir import build, ops
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I64, expect

# The ops that may be activations, and how many of alpha and beta each takes.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["HardSigmoid", "Affine", "ScaledTanh"], 2),
}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
Operand = Node | None


def _activation(call: Call, name: str, settings: dict[str, float], x: Node) -> Node:
    if name == "Affine":
        return build.math("add", build.math("mul", x, settings["alpha"]), settings["beta"])
    if name == "ScaledTanh":
        squashed = build.math("tanh", build.math("mul", x, settings["beta"]))
        return build.math("mul", squashed, settings["alpha"])
    return node_of(call.standard(name, [x], settings))


@dataclass(frozen=True)
class _Layer:
    """The attributes that the three ops share."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[bytes] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None  # the weights show it too
    layout: int = 0

    def functions(self, call: Call, usual: Sequence[str]) -> Iterator[Function]:
        """Those of one direction, and then those of the next."""
        spelled = {name.lower(): name for name in _ACTIVATIONS}
        values = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        for given in [x.decode() for x in self.activations] or [*usual, *usual]:
            if (name := spelled.get(given.lower())) is None:
                raise UnsupportedError(f"the activation {given!r} is not supported")
            taken = {key: next(values[key], None) for key in list(values)[: _ACTIVATIONS[name]]}
            settings = {key: value for key, value in taken.items() if value is not None}
            yield partial(_activation, call, name, settings)

    def clipping(self, function: Function) -> Function:
        if (limit := self.clip) is None:
            return function
        return lambda x: function(build.math("min", build.math("max", x, -limit), limit))

    def run(
        self,
        call: Call,
        x: Node,
        weights: Callable[[int], Sequence[Linear]],
        bias: Operand,
        lengths: Operand,
        first: Sequence[Operand],
        cell: Callable[[int, Linear], Lstm | Gru | Plain],
    ) -> list[Node]:
        """`weights` and `cell` take the number of a direction."""
        turned = partial(build.permute, order=(1, 0, 2) if self.layout else range(3))
        steps, results = turned(single(x)), []
        if lengths is not None:
            check = ops.CheckValue(steps.shape[0] + 1, False, "a length exceeds the sequence")
            lengths = build.fitted(check(build.cast(lengths, I64)), steps.shape[1:2])
        for side, reverse in enumerate(_DIRECTIONS[self.direction]):
            inputs, hidden = weights(side)
            if bias is not None:
                both = build.reshape(single(row_of(bias, side)), (2, hidden.weights.shape[1]))
                inputs, hidden = (
                    replace(each, bias=row_of(both, at)) for at, each in enumerate((inputs, hidden))
                )
            shape, zero = (steps.shape[1], hidden.weights.shape[0]), build.scalar(0, F32)
            expect(self.hidden_size in (None, shape[1]), "hidden_size does not fit the weights")
            states = [
                build.broadcast(row_of(turned(single(each)), side) if each else zero, shape)
                for each in first
            ]
            outputs, *last = over_steps(
                call.sizes, steps, states, inputs, cell(side, hidden), lengths, reverse=reverse
            )
            if lengths is not None:  # ONNX Runtime drops the first states of an empty sequence
                is_empty = build.math("eq", build.along(lengths, 0, 2), 0)
                last = [build.where(is_empty, zero, each) for each in last]
            outputs = build.reshape(outputs, (steps.shape[0], 1, *shape))
            results.append([outputs, *(build.reshape(each, (1, *shape)) for each in last)])
        every, *finals = zip(*results, strict=True)
        joined = build.permute(build.concat(every, 1), (2, 0, 1, 3) if self.layout else range(4))
        whole = (joined, *(turned(build.concat(each, 0)) for each in finals))
        return [build.cast(each, x.dtype) for each in whole]


def _floats(w: Node, r: Node, side: int) -> list[Linear]:
    return [Linear(build.permute(single(row_of(x, side)), (1, 0))) for x in (w, r)]


def _lstm(
    call: Call,
    x: Node,
    weights: Callable[[int], Sequence[Linear]],
    operands: Sequence[Operand],
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Node]:
    bias, lengths, hidden, cell, peepholes = [*operands, *[None] * 5][:5]
    layer = _Layer(**attributes)
    functions = layer.functions(call, ("Sigmoid", "Tanh", "Tanh"))

    def lstm(side: int, product: Linear) -> Lstm:
        own = layer.clipping(next(functions)), layer.clipping(next(functions)), next(functions)
        seen = peepholes and single(row_of(peepholes, side))
        return Lstm(product, "iofc", own, seen, bool(input_forget))

    return layer.run(call, x, weights, bias, lengths, (hidden, cell), lstm)


@translates("LSTM")
def lstm(call: Call, x: Node, w: Node, r: Node, *rest: Operand, **attributes: Any) -> list[Node]:
    return _lstm(call, x, partial(_floats, w, r), rest, **attributes)


@translates("DynamicQuantizeLSTM", MICROSOFT)
def quantized_lstm(
    call: Call, x: Node, w: Node, r: Node, *rest: Any, **attributes: Any
) -> list[Node]:
    """The inputs are quantized together, and the state again at each step."""

    def rounding(real: Node) -> Node:
        codes, scale, zero = dynamic_quantize(call, real)
        return dequantized(codes, scale, zero)

    def weights(side: int) -> list[Linear]:
        matrices = (
            dequantized(row_of(codes, side), row_of(scale, side), row_of(zero, side))
            for codes, scale, zero in ((w, *rest[5:7]), (r, *rest[7:9]))
        )
        return [Linear(matrix, rounding=rounding) for matrix in matrices]

    return _lstm(call, x, weights, rest[:5], **attributes)


@translates("GRU RNN")
def gru_or_rnn(
    call: Call,
    x: Node,
    w: Node,
    r: Node,
    bias: Operand = None,
    lengths: Operand = None,
    first: Operand = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Node]:
    layer = _Layer(**attributes)
    usual = ("Sigmoid", "Tanh") if call.name == "GRU" else ("Tanh",)
    functions = map(layer.clipping, layer.functions(call, usual))

    def cell(_: int, product: Linear) -> Gru | Plain:
        if call.name == "RNN":
            return Plain(product, next(functions))
        return Gru(product, "zrn", (next(functions), next(functions)), not linear_before_reset)

    return layer.run(call, x, partial(_floats, w, r), bias, lengths, (first,), cell)
