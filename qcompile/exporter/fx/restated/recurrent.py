"""PyTorch's recurrent layers and packed sequences, restated around one marker for a loop.

PyTorch's own definitions unroll the steps, and fix their number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from qcompile import torch_private
from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers
from qcompile.exporter.fx.native.module_ops import MODULE_OPS
from qcompile.torch_private import untraced

Tensor = torch.Tensor
_KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


@dataclass(frozen=True)
class _Weights:
    """Those of one direction of one layer: for the input, and then for the state."""

    matrices: Sequence[Tensor]
    biases: Sequence[Tensor | None] = (None, None)
    projection: Tensor | None = None
    top: int = 0  # the greatest code of the operands, if they are quantized


def _float_weights(flat: Sequence[Tensor], has_biases: bool, count: int) -> list[_Weights]:
    size = len(flat) // count
    return [
        _Weights(own[:2], own[2:4] if has_biases else (None, None), own[-1] if size % 2 else None)
        for own in (flat[at : at + size] for at in range(0, len(flat), size))
    ]


def _unpacked(cell: Any) -> _Weights:
    with untraced():
        kind, _, _, flags, packed = cell.__getstate__()[0]
        matrices, biases = zip(*(each.unpack() for each in packed), strict=True)
    if kind == "quantized_fp16":
        return _Weights(matrices, biases)
    if kind != "quantized_dynamic":
        raise UnsupportedError(f"recurrent weights of the kind {kind!r} are not supported")
    return _Weights([x.dequantize() for x in matrices], biases, None, 127 if any(flags) else 255)


def _stacked(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    first: Sequence[Tensor],
    weights: Sequence[_Weights],
    sides: int,
) -> list[Tensor]:
    lasts = []
    for layer in range(0, len(weights), sides):
        outputs = []
        for side, own in enumerate(weights[layer : layer + sides]):
            states = [each[layer + side] for each in first]
            operands = x, states, *own.matrices, *own.biases, own.projection, lengths
            output, *last = markers.recurrent(*operands, kind, bool(side), own.top)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, 2)
    return [x, *(torch.stack(each) for each in zip(*lasts, strict=True))]


@dataclass(frozen=True)
class _Packing:
    lengths: Tensor
    is_live: Tensor  # [step, batch], over all the steps of the tensor that was packed
    places: Tensor  # where it is true, counted flat

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def padded(self, data: Tensor, value: float) -> Tensor:
        blank = data.new_full((self.is_live.numel(), *data.shape[1:]), value)
        return blank.index_copy(0, self.places, data).unflatten(0, self.is_live.shape)


class RecurrentForms:
    def __init__(self) -> None:
        self._packings = WeakIdKeyDictionary()  # by their tensor of batch sizes

    def find(self, name: str, args: Sequence[Any]) -> Callable[..., Any] | None:
        kind = name.removeprefix("quantized_")
        if kind in _KINDS:
            return partial(self._layers, kind)
        if name == "__getitem__" and args[0] in self._packings and args[1] == 0:
            return lambda sizes, _: self._packings[sizes].is_live.shape[1]
        if name == "_pack_padded_sequence":
            return self._pack
        return self._pad if name == "_pad_packed_sequence" else None

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        is_live = torch.arange(x.shape[0]).unsqueeze(1) < lengths
        packing = _Packing(lengths, is_live, is_live.flatten().nonzero().squeeze(1))
        steps = lengths.max().item()
        torch_private.check(steps <= x.shape[0])
        sizes = is_live.sum(1)[torch.arange(steps)]
        self._packings[sizes] = packing
        return packing.packed(x), sizes

    def _packing(self, sizes: Tensor) -> _Packing:
        if sizes not in self._packings:
            raise UnsupportedError(
                "a packed sequence must be made by pack_padded_sequence, within the model"
            )
        packing: _Packing = self._packings[sizes]
        return packing

    def _pad(
        self, data: Tensor, sizes: Tensor, batch_first: bool, value: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        packing = self._packing(sizes)
        padded = packing.padded(data, value)
        padded = torch.cat([padded, padded.new_full((1, *padded.shape[1:]), value)])
        padded = padded[torch.arange(length).clamp(max=padded.shape[0] - 1)]
        return padded.transpose(0, 1) if batch_first else padded, packing.lengths.clone()

    def _layers(self, kind: str, x: Tensor, *rest: Any, **_: Any) -> tuple[Tensor, ...]:
        packing = None if isinstance(rest[2], bool) else self._packing(rest[0])
        settings: Sequence[Any] = (*rest[1:], False) if packing else rest
        first, flat, has_biases, layers, dropout, trains, is_two_way, batch_first = settings
        if trains and dropout and layers > 1:
            raise UnsupportedError("dropout is random in training mode; call model.eval() first")
        sides = 1 + is_two_way
        weights = (
            _float_weights(flat, has_biases, layers * sides)
            if isinstance(flat[0], Tensor)
            else list(map(_unpacked, flat))
        )
        x = packing.padded(x, 0) if packing else x.transpose(0, 1) if batch_first else x
        states = first if kind == "lstm" else [first]
        x, *last = _stacked(kind, x, packing.lengths if packing else None, states, weights, sides)
        return packing.packed(x) if packing else x.transpose(0, 1) if batch_first else x, *last


def _sums(x: Tensor, hidden: Tensor, packed: Sequence[Any]) -> list[Tensor]:
    """The packed weights hold the biases too."""
    with untraced():
        is_half = not packed[0].unpack()[0].is_quantized
    dynamic = partial(MODULE_OPS["linear_dynamic"], reduce_range=True)
    linear = MODULE_OPS["linear_dynamic_fp16"] if is_half else dynamic
    return [linear(x, packed[0]), linear(hidden, packed[1])]


def _lstm_cell(x: Tensor, states: Sequence[Tensor], *packed: Any) -> tuple[Tensor, Tensor]:
    taken, kept, new, shown = torch.add(*_sums(x, states[0], packed)).chunk(4, 1)
    cell = kept.sigmoid() * states[1] + taken.sigmoid() * new.tanh()
    return shown.sigmoid() * cell.tanh(), cell


def _gru_cell(x: Tensor, hidden: Tensor, *packed: Any) -> Tensor:
    given, recalled = (sums.chunk(3, 1) for sums in _sums(x, hidden, packed))
    reset, update = ((given[at] + recalled[at]).sigmoid() for at in (0, 1))
    new = (given[2] + recalled[2] * reset).tanh()
    return (hidden - new) * update + new


def _plain_cell(
    function: Callable[[Tensor], Tensor], x: Tensor, hidden: Tensor, *packed: Any
) -> Any:
    return function(torch.add(*_sums(x, hidden, packed)))


# By name in `torch.ops.quantized`.
CELL_OPS: dict[str, Callable[..., Any]] = {
    "quantized_lstm_cell_dynamic": _lstm_cell,
    "quantized_gru_cell_dynamic": _gru_cell,
    "quantized_rnn_tanh_cell_dynamic": partial(_plain_cell, torch.tanh),
    "quantized_rnn_relu_cell_dynamic": partial(_plain_cell, torch.relu),
}
