"""GPTQ. Codes are packed along the terms, and zero points along the outputs."""

from __future__ import annotations

import torch

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir.formats import Integers


def read(layer: Layer, settings: Settings) -> PackedWeight:
    """A layer's shapes tell its bits and its groups, which the config may change by patterns."""
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise UnsupportedError(f"the layout {layout!r} is not supported, only gptq and gptq_v2")
    words, zero_words = (layer.take(key, torch.int32, 2) for key in ("qweight", "qzeros"))
    scales, groups = layer.take("scales", rank=2), layer.take_any("g_idx")
    bits, rest = divmod(32 * zero_words.shape[1], scales.shape[1])
    if rest or not 2 <= bits <= 8 or words.shape[1] != scales.shape[1]:
        raise InputError(f"its qweight, qzeros and scales do not fit {scales.shape[1]} outputs")
    number, terms = Integers(bits), 32 * len(words) // bits if groups is None else len(groups)
    codes, order, size = building.as_bytes(words.T), None, settings.get("group_size", 0)
    if groups is not None:
        order, size = building.sorted_by_group(groups, len(scales))
    elif settings.get("desc_act"):
        raise InputError("the config says desc_act, but the layer has no g_idx")
    if order is not None:
        codes = building.packed(building.codes_in(codes, number, terms)[:, order], bits)
    zeros = building.codes_in(zero_words, number, scales.shape[1])
    if layout == "gptq":
        zeros = _one_more(zeros, bits, settings)
    block = 1, size if size > 0 and -(-terms // size) == len(scales) else 0
    unpack = building.end_to_end(number, terms)
    return building.scaled(codes, number, unpack, scales.T, (zeros.T, number), block, order)


def _one_more(stored: torch.Tensor, bits: int, settings: Settings) -> torch.Tensor:
    """The first version stores a zero point less one, and so has no form for a zero point of 0."""
    most = (1 << bits) - 1
    if not (stored == most).any():
        return stored + 1
    if "gptqmodel" not in str(settings.get("meta")).lower() or 32 % bits:
        raise InputError(
            "it has a zero point of 0, which the tools that write GPTQ's first version store in "
            "different ways; convert the checkpoint to gptq_v2 with the tool that wrote it"
        )
    # GPTQModel takes one from every field of a word at once, so its fields borrow.
    fields, carry = stored.int().unflatten(1, (-1, 32 // bits)), 0
    for field in fields.unbind(2):
        field += 1 + carry
        carry = field >> bits
    return (fields & most).flatten(1).to(torch.uint8)
