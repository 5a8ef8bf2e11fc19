"""GGUF's types of block. Each is a weight format, and where its parts lie."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from qcompile.exporter.checkpoints.weights.coding import Coding
from qcompile.ir.formats import E8M0, Floats, Integers, Number, Part, Table, WeightFormat
from qcompile.ir.ops import Bits, Unpack
from qcompile.ir.types import F16, I8, U8

_SIGN_BIT = 0x8000
_NON_LINEAR = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FLOAT4 = Table((*_SIZES, *(0.0 - x for x in _SIZES)))


class _Numbers(NamedTuple):
    number: Number
    group: int
    fields: tuple[Bits, ...]
    origin: int = 0


def _at(byte: int, width: int, *steps: tuple[int, int], low: int = 0, first: int = 0) -> Bits:
    return Bits(8 * byte, width, steps, low, first)


def _in_runs(byte: int, width: int, length: int, runs: int = 1, low: int = 0) -> Bits:
    """A run of bytes has as many numbers in its lowest bits, then the next ones above those."""
    return _at(byte, width, (runs, 8 * length), (8 // width, width), (length, 8), low=low)


def _half(byte: int, group: int, origin: int = 0) -> _Numbers:
    return _Numbers(Floats(F16), group, (_at(byte, 8), _at(byte + 1, 8, low=8)), origin)


def _codes(*fields: Bits) -> _Numbers:
    return _Numbers(Integers(sum(x.width for x in fields)), 1, fields)


def _levels(table: Table, field: Bits) -> _Numbers:
    return _Numbers(table, 1, (field,))


def _signed_bytes(byte: int, count: int, group: int) -> _Numbers:
    return _Numbers(Integers(8, -128), group, (_at(byte, 8, (count, 8)),))


def _less_32(group: int, *fields: Bits) -> _Numbers:
    return _Numbers(Integers(6, -32), group, fields, -32)


def _six_bits(byte: int, nibble: int) -> _Numbers:
    """Four lie in the low bits of bytes. The other four have their top bits above those."""
    tops = Bits(8 * byte + 6, 2, ((4, 8),), low=4, first=4)
    nibbles = Bits(8 * 12 + 4 * nibble, 4, ((4, 8),), first=4)
    return _Numbers(Integers(6), 32, (_at(byte, 6, (4, 8)), nibbles, tops))


class Block(NamedTuple):
    size: int  # in bytes
    codes: _Numbers
    scales: tuple[_Numbers, ...]
    zero: int = 0
    offsets: tuple[_Numbers, ...] = ()

    def coding(self, terms: int) -> Coding:
        def unpacking(x: _Numbers) -> Unpack:
            op = Unpack(self.size, x.fields, terms // x.group, U8, x.origin)
            is_signed = isinstance(x.number, Integers) and x.number.low < 0
            return replace(op, dtype=I8 if is_signed else x.number.holders[0])

        scales, offsets = (
            tuple(Part(x.number, x.group) for x in each) for each in (self.scales, self.offsets)
        )
        sources = ((0, unpacking(x)) for x in (self.codes, *self.scales, *self.offsets))
        form = WeightFormat(self.codes.number, self.zero, scales, offsets)
        return Coding(form, terms, tuple(sources))


def _fifth_bits(byte: int) -> Bits:
    return _at(byte, 1, (32, 1), low=4)


_ONE_SCALE, _MINIMUM = (_half(0, 32),), (_half(2, 32),)
_K_SCALES = _half(0, 256), _six_bits(4, 0)
_K_MINIMA = _half(2, 256, _SIGN_BIT), _six_bits(8, 1)

BLOCKS = {
    "Q4_0": Block(18, _codes(_in_runs(2, 4, 16)), _ONE_SCALE, 8),
    "Q4_1": Block(20, _codes(_in_runs(4, 4, 16)), _ONE_SCALE, 0, _MINIMUM),
    "Q5_0": Block(22, _codes(_in_runs(6, 4, 16), _fifth_bits(2)), _ONE_SCALE, 16),
    "Q5_1": Block(24, _codes(_in_runs(8, 4, 16), _fifth_bits(4)), _ONE_SCALE, 0, _MINIMUM),
    "Q8_0": Block(34, _signed_bytes(2, 32, 1), _ONE_SCALE),
    "Q2_K": Block(
        84,
        _codes(_in_runs(16, 2, 32, 2)),
        (_half(80, 256), _Numbers(Integers(4), 16, (Bits(0, 4, ((16, 8),)),))),
        0,
        (_half(82, 256, _SIGN_BIT), _Numbers(Integers(4), 16, (Bits(4, 4, ((16, 8),)),))),
    ),
    "Q3_K": Block(
        110,
        _codes(_in_runs(32, 2, 32, 2), _in_runs(0, 1, 32, low=2)),
        (_half(108, 256), _less_32(16, _in_runs(96, 4, 8), _in_runs(104, 2, 4, low=4))),
        4,
    ),
    "Q4_K": Block(144, _codes(_in_runs(16, 4, 32, 4)), _K_SCALES, 0, _K_MINIMA),
    "Q5_K": Block(
        176, _codes(_in_runs(48, 4, 32, 4), _in_runs(16, 1, 32, low=4)), _K_SCALES, 0, _K_MINIMA
    ),
    "Q6_K": Block(
        210,
        _codes(_in_runs(0, 4, 64, 2), _in_runs(128, 2, 32, 2, low=4)),
        (_half(208, 256), _signed_bytes(192, 16, 16)),
        32,
    ),
    "IQ4_NL": Block(18, _levels(_NON_LINEAR, _in_runs(2, 4, 16)), _ONE_SCALE),
    "IQ4_XS": Block(
        136,
        _levels(_NON_LINEAR, _in_runs(8, 4, 16, 8)),
        (_half(0, 256), _less_32(32, _at(4, 4, (8, 4)), _at(2, 2, (8, 2), low=4))),
    ),
    "MXFP4": Block(
        17, _levels(_FLOAT4, _in_runs(1, 4, 16)), (_Numbers(Floats(E8M0), 32, (_at(0, 8),)),)
    ),
}
