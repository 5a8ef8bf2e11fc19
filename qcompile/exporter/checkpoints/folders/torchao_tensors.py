"""torchao's safetensors. Its own classes rebuild the weights, and the exporter knows those."""

from __future__ import annotations

import json
from typing import Any

import torch

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir.formats import Integers

_PLAIN_LAYOUTS = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")


def rebuilt(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> dict[str, Any]:
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    for name in json.loads(metadata["tensor_names"]):
        if (kind := json.loads(metadata[name])["_type"]) not in ("Tensor", *_PLAIN_LAYOUTS):
            raise UnsupportedError(f"its tensor {name!r} is an {kind}, which is laid out for a GPU")
    found, rest = unflatten_tensor_state_dict(tensors, metadata)
    for name in rest:
        raise InputError(f"its tensor {name!r} is part of no whole weight")
    return found


def as_packed(x: Any) -> Any:
    """For a layer that is to treat its activations in another way than torchao's."""
    if type(x).__name__ not in _PLAIN_LAYOUTS or x.dim() != 2:
        return x
    if getattr(x, "act_pre_scale", None) is not None:
        raise UnsupportedError("a layer scales its activations, so they must be left as stated")
    block: Any = x.block_size or (0, 0)
    if x.qdata.is_floating_point():
        number = building.FLOATS[x.qdata.dtype]
        return building.scaled(building.held(x.qdata), number, None, x.scale, block=block)
    bits = int(str(getattr(x, "target_dtype", torch.int8)).removeprefix("torch.int"))
    zeros = None if x.zero_point is None else (x.zero_point.to(torch.int8), Integers(8, -128))
    scales = x.scale.reshape(-(-x.shape[0] // block[0]), -1)
    weight: PackedWeight = building.scaled(
        x.qdata, Integers(bits, -(1 << bits - 1)), None, scales, zeros, block
    )
    return weight
