"""The ways of quantizing that a config may name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from qcompile.exporter.checkpoints.folders import awq, bitsandbytes, compressed_tensors, fp8, gptq
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight


def _state_dict(module: Any) -> Mapping[str, torch.Tensor]:
    return module.state_dict()


class Method(NamedTuple):
    marks: tuple[str, ...]  # a quantized layer has a tensor with one of these names
    read: Callable[[Layer, Settings], PackedWeight]
    tensors_of: Callable[[Any], Mapping[str, torch.Tensor]] = _state_dict  # of a loaded layer

    def layers(self, keys: Iterable[str]) -> dict[str, str]:
        """Each with the key that marks it."""
        pairs = ((key.removesuffix(f".{mark}"), key) for key in keys for mark in self.marks)
        return {name: key for name, key in pairs if name != key}


def _auto_round(layer: Layer, settings: Settings) -> PackedWeight:
    """It writes the layouts of the others."""
    packing = str(settings.get("packing_format", settings.get("backend", "")))
    if "awq" in packing:
        return awq.read(layer, {})
    is_first = "gptq" in packing and "gptqmodel" not in packing
    return gptq.read(layer, settings | {"checkpoint_format": "gptq" if is_first else "gptq_v2"})


METHODS = {
    "gptq": Method(("qweight",), gptq.read),
    "awq": Method(("qweight",), awq.read),
    "auto-round": Method(("qweight",), _auto_round),
    "compressed-tensors": Method(("weight_scale",), compressed_tensors.read),
    "fp8": Method(fp8.SCALES, fp8.read),
    "bitsandbytes": Method(
        (*bitsandbytes.STATES, bitsandbytes.EIGHT_BITS), bitsandbytes.read, bitsandbytes.tensors_of
    ),
}


def classes_of(module: torch.nn.Module) -> tuple[str, ...]:
    return tuple(x.__name__ for x in type(module).__mro__)
