"""Makes packed weights from the pieces that the formats have in common."""

from __future__ import annotations

import math

import torch

from qcompile.errors import InputError
from qcompile.exporter.checkpoints.weights.coding import Coding, unpacked
from qcompile.exporter.checkpoints.weights.tensor import PackedWeight
from qcompile.ir import ops
from qcompile.ir.formats import E4M3, E5M2, E8M0, Floats, Integers, Number, Part, WeightFormat
from qcompile.ir.types import BF16, F16, F32, I8, U8

FLOATS = {getattr(torch, x.name): Floats(x) for x in (E4M3, E5M2, E8M0, BF16, F16, F32)}


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().view(torch.uint8)


def held(x: torch.Tensor) -> torch.Tensor:
    """As a weight format holds floats."""
    return as_bytes(x) if x.itemsize == 1 else x


def end_to_end(number: Integers, count: int, block_bytes: int = 0) -> ops.Unpack:
    """Codes with their lowest bits first. With `block_bytes`, none runs on into the next block."""
    bits, block_bytes = number.bits, block_bytes or math.lcm(number.bits, 8) // 8
    steps = ((8 * block_bytes // bits, bits),)
    width = 1 if 8 % bits else bits
    fields = tuple(ops.Bits(low, width, steps, low) for low in range(0, bits, width))
    return ops.Unpack(block_bytes, fields, count, I8 if number.low < 0 else U8, number.low)


def codes_in(
    words: torch.Tensor, number: Integers, count: int, block_bytes: int = 0
) -> torch.Tensor:
    return unpacked(end_to_end(number, count, block_bytes), as_bytes(words))


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned codes, as `end_to_end` reads them."""
    each = 8 // math.gcd(bits, 8)
    runs = torch.nn.functional.pad(codes, (0, -codes.shape[1] % each)).unflatten(1, (-1, each))
    runs = runs if 8 % bits == 0 else runs.long()
    words = sum((runs[..., at] << at * bits for at in range(1, each)), runs[..., 0])
    return as_bytes(words[..., None])[..., : each * bits // 8].flatten(1)


def plain(matrix: torch.Tensor) -> PackedWeight:
    """Floats that stay at their own width."""
    coding = Coding(WeightFormat(FLOATS[matrix.dtype]), matrix.shape[-1], ((0, None),))
    return PackedWeight.of(coding, [held(matrix)])


def scaled(
    codes: torch.Tensor,
    number: Number,
    unpack: ops.Unpack | None,
    scales: torch.Tensor,
    zeros: tuple[torch.Tensor, Integers] | None = None,
    block: tuple[int, int] = (0, 0),
    order: torch.Tensor | None = None,
) -> PackedWeight:
    """`(code - zero) * scale`, for a matrix.

    Scales and zero points have an element for each `block` of rows and terms. Where that has a 0,
    their shape tells its size.
    """
    shape = len(codes), unpack.count if unpack else codes.shape[1]
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    height, width = (
        size if count == 1 else given or size // max(count, 1)
        for size, count, given in zip(shape, scales.shape, block, strict=False)
    )
    if not (height > 0 < width) or scales.shape != (-(-shape[0] // height), -(-shape[1] // width)):
        raise InputError(f"its scales are {list(scales.shape)}, for {list(shape)} weights")
    if scales.dtype not in FLOATS or (zeros and zeros[0].numel() != scales.numel()):
        raise InputError("its scales must be floats, and as many as its zero points")
    group = width * (scales.shape[1] > 1)
    tables = [zeros[0].reshape(scales.shape), held(scales)] if zeros else [held(scales)]
    tables = [x.repeat_interleave(height, 0)[: shape[0]] if height > 1 else x for x in tables]
    zero = Part(zeros[1], group) if zeros else 0
    form = WeightFormat(number, zero, (Part(FLOATS[scales.dtype], group),))
    sources = ((0, unpack), *((1 + at, None) for at in range(len(tables))))
    return PackedWeight.of(Coding(form, shape[1], sources), [codes, *tables], order)


def sorted_by_group(groups: torch.Tensor, count: int) -> tuple[torch.Tensor | None, int]:
    """An order of the terms that makes plain groups, unless they are plain, and their size."""
    ranked, order = groups.long().sort(stable=True)
    size = int((ranked == 0).sum())
    if (
        not size
        or not torch.equal(ranked, torch.arange(len(groups)) // size)
        or ranked[-1] >= count
    ):
        raise InputError(f"its g_idx does not put the terms in {count} groups of one size")
    return None if torch.equal(ranked, groups.long()) else order, size
