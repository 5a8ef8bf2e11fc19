"""Concatenation, padding and choosing between tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx.aten.indexing import Operand, as_element_of, like
from qcompile.exporter.fx.native.value import Native, Value, codes_of, moved, native_from
from qcompile.exporter.fx.registry import Call, axis_of, translates
from qcompile.ir import build, ops, parameters
from qcompile.ir.graph import Node
from qcompile.ir.polynomial import Dim
from qcompile.ir.types import BOOL, I32

_PAD_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@translates("cat.default concat.default concatenate.default", native=True)
def cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    rank = call.result.dim()
    parts = [x for x in tensors if codes_of(x).rank == rank]  # drops placeholders of shape (0,)
    axis = axis_of(dim, rank)
    plain = [build.cast(x, call.dtype) for x in parts if isinstance(x, Node)]
    natives = [x for x in parts if isinstance(x, Native)]
    if not natives:
        return build.concat(plain, axis)
    if plain:
        raise UnsupportedError("quantized and plain tensors cannot be concatenated")
    first = natives[0]
    if first.codes.dtype == I32:
        call.eager_faults.append("eager concatenates qint32 tensors through float32")
    elif rank == 4 and not call.result.is_contiguous() and len({x.scale for x in natives}) > 1:
        call.eager_faults.append("eager's cat rounds differently for channels-last tensors")
    if first.axis is None:
        call.joined.extend(
            (x, y)
            for part in natives
            for x, y in ((first.scale, part.scale), (first.zero, part.zero))
            if x is not y
        )
    if first.axis != axis:
        return first.with_codes(build.concat([first.recode(x) for x in natives], axis))
    if any((x.axis, x.scheme) != (axis, first.scheme) for x in natives):
        raise UnsupportedError(
            "tensors joined along their channel axis must all be per-channel on it"
        )
    scales, zeros = zip(*(x.vectors() for x in natives), strict=True)
    codes = build.concat([x.codes for x in natives], axis)
    return native_from(codes, build.concat(scales, 0), build.concat(zeros, 0), axis)


@translates("stack.default", native=True)
def stack(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    axis = axis_of(dim, call.result.dim())

    def unsqueezed(x: Node) -> Node:
        return build.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    return cat(call, [moved(x, unsqueezed) for x in tensors], axis)


def _widths(x: Value, pad: Sequence[Dim]) -> list[tuple[int, Dim, Dim]]:
    last = codes_of(x).rank - 1
    pairs = ((last - at // 2, pad[at], pad[at + 1]) for at in range(0, len(pad), 2))
    return [pair for pair in pairs if pair[1:] != (0, 0)]


@translates("constant_pad_nd", native=True)
def constant_pad(call: Call, x: Value, pad: Sequence[Dim], value: build.Number = 0) -> Value:
    codes, padding = codes_of(x), as_element_of(x, value, fused=True)
    for axis, before, after in _widths(x, pad):
        if isinstance(x, Native) and axis in (x.axis, *parameters.varying_axes(x.scale)):
            raise UnsupportedError("new channels of a per-channel tensor would have no parameters")
        codes = build.pad_with(codes, axis, before, after, padding)
    return like(x, codes)


@translates("pad", native=True)
def pad(
    call: Call, x: Value, pad: Sequence[Dim], mode: str = "constant", value: float | None = None
) -> Value:
    if mode == "constant":
        return constant_pad(call, x, pad, 0 if value is None else value)

    def padded(codes: Node) -> Node:
        for axis, before, after in _widths(x, pad):
            if mode == "circular" and any(isinstance(n, int) and n < 0 for n in (before, after)):
                raise UnsupportedError("circular padding cannot be negative")
            codes = ops.Pad(axis, before, after, _PAD_MODES[mode])(codes)
        return codes

    return moved(x, padded)


@translates(
    "reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d",
    native=True,
)
def edge_pad(call: Call, x: Value, padding: Sequence[Dim]) -> Value:
    return pad(call, x, padding, "reflect" if call.name.startswith("reflection") else "replicate")


@translates("where.self where.ScalarSelf where.ScalarOther where.Scalar", native=True)
def where(call: Call, mask: Node, then: Operand, otherwise: Operand) -> Value:
    natives = (x for x in (then, otherwise) if isinstance(x, Native))
    model: Value = next(natives, None) or build.scalar(0, call.dtype)
    model = moved(model, lambda codes: build.fitted(codes, call.shape))
    choices = (as_element_of(model, value) for value in (then, otherwise))
    return like(model, build.where(build.cast(mask, BOOL), *choices))
