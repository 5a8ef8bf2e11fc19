"""One direction of a recurrent layer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from qcompile.exporter.fx.native.range_parameters import SMALLEST_SCALE
from qcompile.exporter.fx.native.value import Native
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.layers.control.recurrent import TANH, Gru, Linear, Lstm, Plain, over_steps
from qcompile.exporter.layers.precision import single
from qcompile.ir import build
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, F64, I64, U8


def _rounded(top: int, x: Node) -> Node:
    """As a dynamically quantized linear layer rounds its operand."""
    least, most = (
        build.cast(
            build.math(name, build.reshape(build.reduce(name, x, range(x.rank)), ()), 0), F64
        )
        for name in ("min", "max")
    )
    exact = build.math("div", build.math("sub", most, least), top)
    step = build.where(build.math("eq", build.cast(exact, F32), 0), build.scalar(0.1, F64), exact)
    zero = build.math("round", build.math("div", build.math("neg", least), step))
    zero = build.cast(build.math("min", zero, top), I64)
    native = Native(build.scalar(0, U8), build.math("max", step, SMALLEST_SCALE), zero)
    codes = native.encode(x)
    return native.with_codes(codes if top == 255 else build.math("min", codes, top)).dequantized()


@translates("qcompile::recurrent")
def recurrent(
    call: Call,
    x: Node,
    first: list[Node],
    for_input: Node,
    for_state: Node,
    input_bias: Node | None,
    state_bias: Node | None,
    projection: Node | None,
    lengths: Node | None,
    kind: str,
    reverse: bool,
    top: int,
) -> list[Node]:
    def linear(weights: Node, bias: Node | None = None) -> Linear:
        layer = Linear(build.permute(single(weights), (1, 0)), bias and single(bias))
        return replace(layer, rounding=partial(_rounded, top)) if top else layer

    hidden = linear(for_state, state_bias)
    cells: dict[str, Lstm | Gru | Plain] = {
        "lstm": Lstm(hidden, "ifco", projection=linear(projection) if projection else None),
        "gru": Gru(hidden, "rzn"),
        "rnn_tanh": Plain(hidden, TANH),
        "rnn_relu": Plain(hidden, lambda sums: build.math("max", sums, 0)),
    }
    states = [build.reshape(single(each), (x.shape[1], each.shape[1])) for each in first]
    inputs = linear(for_input, input_bias)
    results = over_steps(
        call.sizes, single(x), states, inputs, cells[kind], lengths, reverse=reverse
    )
    return [build.cast(each, x.dtype) for each in results]
