"""How llama.cpp's converter changes the tensors of recurrent layers, and the way back."""

from __future__ import annotations

from typing import Any

import torch

from qcompile.errors import InputError
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight

# Layers with one input may be stored as one tensor.
MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
# Their last rows belong to the heads of values, each with one row or with one for each element.
_BY_HEADS = ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
_BY_ELEMENTS = ("attn_qkv", "attn_gate", "ssm_conv1d")


def merged_rows(kind: str, config: Any) -> list[int]:
    heads, groups = config.linear_num_value_heads, config.linear_num_key_heads
    values, keys = heads * config.linear_value_head_dim, groups * config.linear_key_head_dim
    return [heads, heads] if kind == "ssm_beta_alpha" else [2 * keys + values, values]


def restored(x: torch.Tensor, kind: str, config: Any) -> torch.Tensor:
    """`kind` is the tensor's name within its block."""
    if kind == "ssm_a":
        if not (x <= 0).all():
            raise InputError("its tensor ssm_a has a rate of decay that is not negative")
        x = (-x.float()).log()
    heads, groups = (getattr(config, f"linear_num_{x}_heads", 1) for x in ("value", "key"))
    if heads == groups or kind not in (*_BY_HEADS, *_BY_ELEMENTS, "ssm_out"):
        return x
    # The file has the first head of every group, and then the second. transformers goes by groups.
    width = 1 if kind in _BY_HEADS else config.linear_value_head_dim
    order = torch.arange(heads * width).view(groups, -1, width).transpose(0, 1).flatten()
    if kind == "ssm_out":
        if isinstance(x, PackedWeight):
            return PackedWeight(x.parts | {"order": order[None]}, x.recipe)
        return x[:, order.argsort()]
    first = x.shape[0] - len(order)
    rows = torch.cat([torch.arange(first), first + order.argsort()])
    return x.with_rows(lambda part: part[rows]) if isinstance(x, PackedWeight) else x[rows]
