"""compressed-tensors: packed integers, int8 and float8, each with its scheme for activations."""

from __future__ import annotations

import re
from typing import Any

import torch

from qcompile.errors import InputError, UnsupportedError
from qcompile.exporter.checkpoints.folders.layer import Layer, Settings
from qcompile.exporter.checkpoints.weights import building
from qcompile.exporter.checkpoints.weights.rounding import Scheme
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir.formats import Integers

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_NOT_YET_ROUNDED = ("dense", "fakequant", "mixed-precision", None)


def read(layer: Layer, settings: Settings) -> PackedWeight:
    scheme = _scheme_of(layer, settings)
    layout = scheme.get("format") or settings.get("format")
    if layout not in (*_FORMATS, *_NOT_YET_ROUNDED):
        raise UnsupportedError(f"the format {layout!r} is not supported; {', '.join(_FORMATS)} are")
    if (settings.get("transform_config") or {}).get("config_groups"):
        raise UnsupportedError("a transform_config is not supported")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError("weights that are stored sparse are not supported")
    if scheme.get("output_activations") and not layer.name.endswith(("k_proj", "v_proj")):
        raise UnsupportedError("output_activations are not supported")
    for unused in ("output_scale", "output_zero_point"):  # of a cache, which stays float here
        layer.take_any(unused)
    weight = _weight(layer, scheme["weights"])
    if not (data := scheme.get("input_activations")):
        return weight
    fixed = [] if data.get("dynamic") else [layer.take("input_scale").float()]
    if (zero := layer.take_any("input_zero_point")) is not None and not data.get("symmetric", True):
        fixed.append(zero.to(torch.int8))
    return weight.rounding(_rounding(data, weight.shape[1]), *fixed)


def _scheme_of(layer: Layer, settings: Settings) -> Any:
    """A name counts before a pattern, and that before a class."""
    schemes = {x: each for each in settings["config_groups"].values() for x in each["targets"]}
    patterns = (x for x in sorted(schemes) if x.startswith("re:") and re.match(x[3:], layer.name))
    for target in (layer.name, *patterns, *layer.classes):
        if target in schemes:
            return schemes[target]
    raise InputError("it has scales, but none of the config's groups names it")


def _rounding(data: Settings, terms: int) -> Scheme:
    is_float8, is_symmetric = data.get("type") == "float", data.get("symmetric", True)
    span = data.get("group_size") if data["strategy"] == "group" else data["strategy"]
    span = span if data.get("dynamic") else "stored" if span == "tensor" else None
    is_known = span in ("stored", "tensor", "token") or (
        isinstance(span, int) and terms % span == 0
    )
    if data["num_bits"] != 8 or not is_known or (is_float8 and not is_symmetric):
        kind = f"{data.get('type')}{data['num_bits']} by {data['strategy']}"
        raise UnsupportedError(f"activations of {kind} are not supported")
    return Scheme(is_float8, is_symmetric, span)  # type: ignore[arg-type]


def _weight(layer: Layer, args: Settings) -> PackedWeight:
    bits, is_float = args["num_bits"], args.get("type") == "float"
    if args.get("type", "int") not in ("int", "float") or (is_float and bits != 8):
        raise UnsupportedError(f"weights of {args['type']}{bits} are not supported")
    number, scales = Integers(bits, -(1 << bits - 1)), layer.take("weight_scale")
    height, width = args.get("block_structure") or (1, max(args.get("group_size") or 0, 0))
    shape, zeros = layer.take_any("weight_shape"), layer.take_any("weight_zero_point")
    zeros = None if args.get("symmetric", True) else zeros
    if zeros is None and not args.get("symmetric", True):
        raise InputError("it is asymmetric, but has no weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpacked(zeros.T, number, len(scales)).T
    paired = None if zeros is None else (zeros.to(torch.int8), number)
    groups, order = layer.take_any("weight_g_idx"), None
    if groups is not None and not (groups < 0).any():
        order, width = building.sorted_by_group(groups, scales.shape[-1])
    if layer.has("weight_packed"):
        if shape is None:
            raise InputError("it has no weight_shape")
        words, terms = layer.take("weight_packed", torch.int32, 2), int(shape[1])
        codes, is_plain = building.as_bytes(words), not _has_gaps(words, bits, terms)
        if order is not None or not is_plain:
            codes = _unpacked(words, number, terms)[:, slice(None) if order is None else order]
            codes = building.packed((codes - number.low).view(torch.uint8), bits)
        unpack = building.end_to_end(number, terms)
        return building.scaled(codes, number, unpack, scales, paired, (height, width), order)
    codes = layer.take("weight", rank=2)
    codes = codes if order is None else codes[:, order]
    if codes.itemsize > 1:
        like = building.scaled(codes.to(torch.int8), number, None, scales, paired, (height, width))
        codes = _rounded(codes, like, number, is_float)
    if codes.is_floating_point() != is_float:
        raise InputError(f"its weight is {codes.dtype}, against its config")
    kind = building.FLOATS[codes.dtype] if is_float else number
    codes = building.held(codes) if is_float else codes
    return building.scaled(codes, kind, None, scales, paired, (height, width), order)


def _has_gaps(words: torch.Tensor, bits: int, count: int) -> bool:
    """Older versions let no code run on into the next word."""
    plain, spaced = -(-count * bits // 32), -(-count // (32 // bits))
    if words.shape[1] not in (plain, spaced):
        raise InputError(f"{words.shape[1]} words do not fit {count} codes of {bits} bits")
    if plain == spaced and 32 % bits and count > 32 // bits:
        raise InputError(f"{count} codes of {bits} bits fit both the old and the new packing")
    return words.shape[1] != plain


def _unpacked(words: torch.Tensor, number: Integers, count: int) -> torch.Tensor:
    return building.codes_in(words, number, count, 4 * _has_gaps(words, number.bits, count))


def _rounded(
    real: torch.Tensor, like: PackedWeight, number: Integers, is_float: bool
) -> torch.Tensor:
    """For a layer that holds floats: before it is compressed, or after transformers has run it."""
    group, (_, *tables) = like.recipe.coding.form.scales[0].group, like.parts.values()
    *zeros, scales = (x.repeat_interleave(group or 1, 1)[:, : real.shape[1]] for x in tables)
    steps = real.float() / scales.float() + sum(zeros)
    if is_float:
        return steps.clamp(-448, 448).to(torch.float8_e4m3fn)
    return steps.round().clamp(number.low, number.high).to(torch.int8)
