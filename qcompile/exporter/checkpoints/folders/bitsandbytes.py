"""bitsandbytes' NF4 and FP4. Blocks run over the flattened matrix, and may cross its rows."""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.coding import unpacked
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir import ops
from qcompile.ir.formats import Table

STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
EIGHT_BITS = "SCB"
_HIGH_NIBBLE_FIRST = (ops.Bits(4, 4, ((2, -4),)),)
_CPU_COLUMNS = 32


def read(layer: Layer, settings: Settings) -> PackedWeight:
    if layer.has(EIGHT_BITS):
        raise UnsupportedError("of bitsandbytes' formats, only NF4 and FP4 are supported")
    state = json.loads(bytes(layer.take(next(filter(layer.has, STATES)), torch.uint8, 1).tolist()))
    (rows, terms), size = state["shape"], state["blocksize"]
    codes, scales = building.as_bytes(layer.take("weight")).flatten(), layer.take("weight.absmax")
    if (len(codes), len(scales)) != (-(-rows * terms // 2), -(-rows * terms // size)):
        raise InputError(f"its codes and scales do not fit the shape {[rows, terms]}")
    if layer.has("weight.nested_absmax"):
        levels, outer = (layer.take(f"weight.nested_{key}") for key in ("quant_map", "absmax"))
        factors = outer[torch.arange(len(scales)) // state["nested_blocksize"]]
        scales = levels[scales.long()] * factors + state["nested_offset"]
    group, number = math.gcd(size, terms), Table(tuple(layer.take("weight.quant_map").tolist()))
    scales = scales.repeat_interleave(size // group)[: rows * terms // group].reshape(rows, -1)
    unpack = ops.Unpack(1, _HIGH_NIBBLE_FIRST, terms)
    if terms % 2:
        every = unpacked(ops.Unpack(1, _HIGH_NIBBLE_FIRST, rows * terms), codes)
        codes = _in_pairs(every.reshape(rows, terms))
    return building.scaled(codes.reshape(rows, -1), number, unpack, scales)


def _in_pairs(codes: torch.Tensor) -> torch.Tensor:
    swapped = building.packed(codes, 4)
    return swapped << 4 | swapped >> 4


def tensors_of(module: Any) -> dict[str, torch.Tensor]:
    """Its own `state_dict` changes a layer that has run on some CPUs, and rounds its scales."""
    state = getattr(getattr(module, "weight", None), "quant_state", None)
    if not getattr(state, "packing_format_for_cpu", False):
        return module.state_dict()
    assert state is not None
    (rows, terms), data = state.shape, module.weight.data.reshape(-1, _CPU_COLUMNS)
    pairs = torch.cat([data & 15, data >> 4], 1).reshape(-1, terms // 2, _CPU_COLUMNS, 2)
    found = {f"weight.{key}": x for key, x in state.as_dict(packed=True).items()}
    found["weight"] = _in_pairs(pairs.transpose(1, 2).reshape(rows, terms))
    found["weight.absmax"] = state.absmax.T.flatten()
    return found if module.bias is None else found | {"bias": module.bias.detach()}
