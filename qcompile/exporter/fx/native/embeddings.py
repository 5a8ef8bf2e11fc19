"""Native quantized embeddings and embedding bags, restated while the model is traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from qcompile.errors import UnsupportedError
from qcompile.exporter.fx import markers
from qcompile.torch_private import FakeTensor, untraced

Tensor = torch.Tensor


def _unpacked(packed: Any, bits: int) -> tuple[Tensor, Tensor, int]:
    """The codes, each row's scale and bias, and the bits, from either of fbgemm's forms."""
    if isinstance(packed, FakeTensor):
        raise UnsupportedError("a packed embedding table must be a weight, not an input")
    with untraced():
        if isinstance(packed, Tensor):  # each row ends in its two parameters
            end = -8 if bits == 8 else -4
            data, tail = packed[:, :end], packed[:, end:].contiguous()
            parameters = tail.view(torch.float32 if bits == 8 else torch.float16)
        else:
            table = torch.ops.quantized.embedding_bag_unpack(packed)
            bits = 8 if table.dtype == torch.quint8 else 4
            scales, zeros = table.q_per_channel_scales(), table.q_per_channel_zero_points()
            parameters = torch.stack([scales, -zeros * scales], 1)
            parameters = parameters if bits == 8 else parameters.half()
            # Its own bytes: `int_repr` takes minutes for a large 4-bit table.
            shape = len(scales), table.shape[1] * bits // 8
            data = torch.empty(0, dtype=torch.uint8).set_(
                table.untyped_storage(), 0, shape, (shape[1], 1)
            )
        fields = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        codes = data if bits == 8 else torch.stack(fields, 2).flatten(1)
        return codes.contiguous(), parameters.float(), bits


def _rows(packed: Any, bits: int, indices: Tensor, weights: Tensor | None = None) -> Tensor:
    *tables, true_bits = _unpacked(packed, bits)
    codes, parameters = (F.embedding(indices, table) for table in tables)
    parameters = parameters if weights is None else parameters * weights[..., None]
    return markers.scaled_codes(
        codes.float(), parameters[..., :1], parameters[..., 1:], bits != true_bits
    )


def _embedding(bits: int, weight: Any, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return _rows(weight, bits, indices)


def _bag(
    bits: int,
    weight: Any,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """As in PyTorch, every mode sums."""
    if offsets is None:
        offsets = torch.arange(indices.shape[0] + 1) * indices.shape[1]
        include_last_offset = True
    weights = None if per_sample_weights is None else per_sample_weights.flatten().float()
    indices, mapping = indices.flatten(), compressed_indices_mapping
    # A mapping of one entry marks a table from which nothing was pruned.
    if pruned_weights and mapping is not None and mapping.numel() != 1:
        indices = mapping.index_select(0, indices)
        is_kept = indices != -1
        weights, indices = (
            is_kept.float() if weights is None else weights.where(is_kept, 0),
            indices * is_kept,
        )
    rows = _rows(weight, bits, indices, weights)
    return markers.sum_bags(rows, offsets, include_last_offset)


# By name in `torch.ops.quantized`.
TABLE_OPS: dict[str, Callable[..., Tensor]] = {
    name: partial(op, bits)
    for bits, size in ((8, "byte"), (4, "4bit"))
    for name, op in (
        (f"embedding_{size}", _embedding),
        (f"embedding_bag_{size}", _bag),
        (f"embedding_bag_{size}_rowwise_offsets", _bag),
    )
} | {"embedding_bag_2bit_rowwise_offsets": partial(_bag, 2)}
