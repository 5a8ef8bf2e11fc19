"""How stored tensors become weights: in eager, and as nodes of the IR."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch

from qcompile.exporter.fx import markers
from qcompile.exporter.fx.registry import Call, translates
from qcompile.exporter.fx.tensors import dtype_of
from qcompile.ir import ops
from qcompile.ir.formats import Floats, Number, Part, Table, WeightFormat
from qcompile.ir.graph import Node
from qcompile.ir.types import TensorType

_WEIGHTS_TOGETHER = 1 << 20


@dataclass(frozen=True)
class Coding:
    form: WeightFormat
    terms: int  # the weights of a row
    # For each part of the format: the stored tensor that has it, and how, unless it is that tensor.
    sources: tuple[tuple[int, ops.Unpack | None], ...]

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    def check(self, stored: Sequence[torch.Tensor]) -> None:
        """Raises `GraphError` unless the tensors have the shapes and types that it reads."""
        self.node([ops.Input(0, TensorType(dtype_of(x.dtype), tuple(x.shape)))() for x in stored])

    def node(self, stored: Sequence[Node]) -> Node:
        parts = (op(stored[source]) if op else stored[source] for source, op in self.sources)
        return ops.DecodeWeights(self.form)(*parts)

    def decoded(self, stored: Sequence[torch.Tensor]) -> torch.Tensor:
        """As float32."""
        _codings.setdefault(self._digest, self)  # an op takes only plain values
        return _decode(list(stored), self._digest)


_codings: dict[str, Coding] = {}


def unpacked(op: ops.Unpack, stored: torch.Tensor) -> torch.Tensor:
    word = torch.uint8 if op.dtype.itemsize == 1 else torch.int16
    numbers = stored.new_zeros((*stored.shape[:-1], op.count), dtype=word)
    for *vectors, low in op.picks:
        places, shifts, masks = (torch.from_numpy(x).to(stored.device) for x in vectors)
        numbers |= (stored.gather(-1, places.expand(numbers.shape)) >> shifts & masks).to(
            word
        ) << low
    numbers += torch.tensor(op.origin).to(word)
    return numbers.view(getattr(torch, op.dtype.name))


def _values(number: Number, held: torch.Tensor) -> torch.Tensor:
    if isinstance(number, Table):
        return held.new_tensor(number.levels, dtype=torch.float32)[held.int()]
    if isinstance(number, Floats):
        held = held.view(getattr(torch, number.dtype.name))
    return held.float()


def _rows(coding: Coding, stored: Sequence[torch.Tensor]) -> torch.Tensor:
    def spread(part: Part, source: int, op: ops.Unpack | None) -> torch.Tensor:
        values = _values(part.number, unpacked(op, stored[source]) if op else stored[source])
        if part.group <= 1:
            return values
        return values[..., None].expand(-1, -1, part.group).flatten(1)[:, : coding.terms]

    form = coding.form
    parts = [spread(part, *x) for part, x in zip(form.parts, coding.sources, strict=True)]
    real, zeros, scales, offsets = form.roles(parts)
    real = real - (form.zero if zeros is None else zeros)  # type: ignore[operator]
    real = real * reduce(torch.mul, scales) if scales else real
    return real + reduce(torch.mul, offsets) if offsets else real


def _blank(stored: Sequence[torch.Tensor], key: str) -> torch.Tensor:
    return stored[0].new_empty(*stored[0].shape[:-1], _codings[key].terms, dtype=torch.float32)


def _in_eager(stored: Sequence[torch.Tensor], key: str) -> torch.Tensor:
    coding, weights = _codings[key], _blank(stored, key)
    together = -(-_WEIGHTS_TOGETHER // coding.terms)
    pieces = (x.reshape(-1, x.shape[-1]).split(together) for x in (weights, *stored))
    for made, *given in zip(*pieces, strict=True):
        made.copy_(_rows(coding, given))
    return weights


_decode = markers.define("decode(Tensor[] stored, str coding) -> Tensor", _blank, _in_eager)


@translates("qcompile::decode")
def decode(call: Call, stored: Sequence[Node], key: str) -> Node:
    return _codings[key].node(stored)
