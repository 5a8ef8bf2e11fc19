"""ONNX Runtime's mixtures of experts, in float or quantized."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from qcompile.errors import UnsupportedError
from qcompile.exporter.layers.control.experts import mixed
from qcompile.exporter.layers.control.loops import row_of
from qcompile.exporter.layers.precision import single
from qcompile.exporter.layers.selection import top_k
from qcompile.exporter.onnx.operators import low_bit
from qcompile.exporter.onnx.operators.products import matrix_product, transposed, with_bias
from qcompile.exporter.onnx.registry import MICROSOFT, Call, translates
from qcompile.exporter.sizes import static
from qcompile.ir import build
from qcompile.ir.arithmetic import floor_divide
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import product

Operand = Node | None
# Takes the number of an expert, and its rows.
Layer = Callable[[int, Node], Node]


@dataclass(frozen=True)
class _Mixture:
    """The attributes that both ops share."""

    k: int = 1
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf

    def activated(self, x: Node) -> Node:
        match self.activation_type:
            case "identity":
                return x
            case "relu":
                return build.math("max", x, 0)
            case "silu":
                return build.math("silu", x)
            case "gelu":
                return build.math("gelu_tanh", x)
            case "swiglu" if self.swiglu_fusion in (1, 2):
                half = floor_divide(x.shape[1], 2)
                second, step = (1, 2) if self.swiglu_fusion == 1 else (half, 1)
                gate, linear = (
                    build.math("min", build.take_slice(x, 1, at, half, step), self.swiglu_limit)
                    for at in (0, second)
                )
                linear = build.math("max", linear, -self.swiglu_limit)
                opening = build.math("sigmoid", build.math("mul", gate, self.activation_alpha))
                shifted = build.math("add", linear, self.activation_beta)
                return build.math("mul", build.math("mul", gate, opening), shifted)
        raise UnsupportedError(
            f"the activation {self.activation_type!r}, with swiglu_fusion={self.swiglu_fusion}, "
            "is not supported"
        )

    def run(
        self, call: Call, x: Node, logits: Node, up: Layer, down: Layer, *, normalises: bool
    ) -> Node:
        rows = build.reshape(single(x), (product(x.shape[:-1]), x.shape[-1]))
        count = static(logits.shape[-1], "the number of experts")
        scores = build.reshape(single(logits), (rows.shape[0], count))
        weights, chosen = top_k(build.softmax(scores, 1, safe=False)[0], 1, self.k, largest=True)
        if normalises:
            weights = build.math("div", weights, build.reduce("add", weights, [1]))

        def expert(number: int, own: Node) -> Node:
            return down(number, self.activated(up(number, own)))

        sums = mixed(call.sizes, rows, chosen, weights, count, expert)
        return build.cast(build.reshape(sums, x.shape), x.dtype)


def _own(stack: Node, number: int) -> Node:
    known = build.value_of(stack)
    return row_of(stack, number) if known is None else build.constant(known[number])


def _mixture(attributes: dict[str, Any], *unsupported: Operand) -> _Mixture:
    if any(unsupported):
        raise UnsupportedError("a third matrix, router weights and global scales are not supported")
    attributes = {key: x for key, x in attributes.items() if x or key in _Mixture.__annotations__}
    if unknown := attributes.keys() - _Mixture.__annotations__.keys():
        raise UnsupportedError(f"the attribute {min(unknown)!r} is not supported")
    return _Mixture(**attributes)


@translates("MoE", MICROSOFT)
def in_float(
    call: Call,
    x: Node,
    logits: Node,
    up: Node,
    up_bias: Operand,
    down: Node,
    down_bias: Operand = None,
    *rest: Operand,
    **attributes: Any,
) -> Node:
    def layer(weights: Node, bias: Operand) -> Layer:
        return lambda at, rows: with_bias(
            matrix_product(rows, transposed(single(_own(weights, at)))), bias and _own(bias, at)
        )

    mixture = _mixture(attributes, *rest)
    layers = layer(up, up_bias), layer(down, down_bias)
    return mixture.run(call, x, logits, *layers, normalises=bool(mixture.normalize_routing_weights))


@translates("QMoE", MICROSOFT, ignores="weights_prepacked")
def quantized(
    call: Call,
    x: Node,
    logits: Node,
    *operands: Operand,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    accuracy_level: int = 0,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    **attributes: Any,
) -> Node:
    for name in (f"fc{number}_expert_weight_bits" for number in (1, 2, 3)):
        if attributes.pop(name, expert_weight_bits) != expert_weight_bits:
            raise UnsupportedError("matrices of different widths are not supported")
    given: list[Any] = [*operands, *[None] * 11]

    def layer(packed: Node, scales: Node, bias: Operand, zeros: Operand) -> Layer:
        def multiplied(at: int, rows: Node) -> Node:
            terms, outputs = (
                static(n, "an expert's size") for n in (rows.shape[1], packed.shape[1])
            )
            own = (each and _own(each, at) for each in (packed, scales, zeros, None, bias))
            # Blocks of 8 bits have only a kernel for rounded activations.
            level = low_bit.EIGHT_BIT_LEVEL if expert_weight_bits == 8 else accuracy_level
            size, level = (block_size, level) if scales.rank == 3 else (terms, 0)
            if zeros and scales.rank == 2:
                raise UnsupportedError("zero points are supported only for blocks")
            sizes = {"K": terms, "N": outputs, "block_size": size, "bits": expert_weight_bits}
            return low_bit.matmul(call, rows, *own, **sizes, accuracy_level=level)  # type: ignore[arg-type]

        return multiplied

    mixture = _mixture(attributes, *given[6:9], *given[11:])
    layers = [layer(given[at], given[at + 1], given[at + 2], given[9 + at // 3]) for at in (0, 3)]
    return mixture.run(call, x, logits, *layers, normalises=True)
