"""Reads packed weights into vectors that run across a panel's columns. All routes decode here."""

from __future__ import annotations

from functools import reduce
from operator import mul, or_
from typing import NamedTuple

import numpy as np

from qcompile.ir.formats import E4M3, E8M0, MOST_LEVELS, Floats, Integers, Part, Table, WeightFormat
from qcompile.ir.types import F16, F32, I8, I16, I32, U8, U16, Array, DType
from qcompile.lowering.codegen.functions import convert
from qcompile.lowering.codegen.memory import Memory
from qcompile.lowering.codegen.values import U32, Index, Value
from qcompile.lowering.cpu.emitter import CpuEmitter
from qcompile.lowering.products.instruction import WORD
from qcompile.lowering.weights.layout import QUAD, Field, Layout, Order

_E4M3_FACTOR = 256.0  # by which it is larger than the float16 with the same bits
_LEAST_POWER = 0x00400000  # the bits of 2^-127


class Group(NamedTuple):
    panel: Value  # where its panel starts
    number: Value
    codes: Value  # where its codes start


class WholeCodes(NamedTuple):
    """The codes as unsigned bytes: each stands for `(byte + origin) * step`."""

    largest: int
    origin: int
    step: float = 1.0
    table: Array | None = None  # the byte for each code


def whole_codes(form: WeightFormat) -> WholeCodes | None:
    """None unless the weights are whole numbers of steps, as an integer product needs."""
    if isinstance(form.codes, Integers):
        return WholeCodes(2**form.codes.bits - 1, form.codes.low)
    for step in 2.0 ** -np.arange(8) if isinstance(form.codes, Table) else ():
        levels = form.codes.values(np.arange(MOST_LEVELS, dtype=U8)) / step
        if (levels == np.rint(levels).clip(-128, 127)).all():
            table = (levels - levels.min()).astype(U8)
            return WholeCodes(max(int(table.max()), 1), int(levels.min()), float(step), table)
    return None


class Decoding:
    def __init__(
        self,
        emitter: CpuEmitter,
        weights: Memory,
        layout: Layout,
        lanes: int,
        whole: WholeCodes | None = None,
    ) -> None:
        """With `whole`, zero points and scales are those of `bytes`; else those of `values`."""
        self._isa, self._code, function = emitter.isa, emitter.code, emitter.function
        self._weights, self._layout, self._lanes = weights, layout, lanes
        self._form = form = layout.form
        _, self._zeros, self._scales, self._offsets = form.roles(range(len(form.parts)))
        self._origin = whole.origin if whole else layout.origin()
        self._factor = whole.step if whole else _E4M3_FACTOR if form.codes == Floats(E4M3) else 1.0
        self._table: Memory | None = None
        if isinstance(form.codes, Table):
            levels = whole.table if whole else form.codes.values(np.arange(MOST_LEVELS, dtype=U8))
            assert levels is not None
            self._table = function.memory(function.constant(levels.tobytes()))
        self.zero = None if isinstance(form.zero, Part) else form.zero - self._origin
        self.unit_bytes = layout.code_bytes * layout.unit // layout.group

    def group(self, panel: Value, number: Value) -> Group:
        start = panel * self._layout.panel_bytes
        return Group(start, number, start + self._layout.codes_start(number))

    def _load(self, start: Value, vector: int, dtype: DType) -> Value:
        return self._weights.load(start + vector * self._lanes * dtype.itemsize, dtype, self._lanes)

    def _slot(self, group: Group, field: Field) -> Value:
        return group.panel + self._layout.slot_start(field, group.number)

    def _entry(self, group: Group, field: Field, vector: int) -> Value:
        """In the low bits, with other entries above it."""
        place = self._load(self._slot(group, field), vector, U32 if field.size == WORD else U8)
        shift = field.shift(group.number)
        return place.to(U32) >> shift.to(U32) if isinstance(shift, Value) else place.to(U32)

    def _floats(self, start: Value, vector: int, dtype: DType) -> Value:
        """Those in E4M3 still lack their factor."""
        if dtype == F16:
            return self._isa.widen_halves(self._load(start, vector, U16))
        if dtype.itemsize > 1:
            return convert(self._load(start, vector, dtype), dtype, F32)
        if dtype == E8M0:
            return (self._load(start, vector, U8).to(U32) << 23).at_least(_LEAST_POWER).bits_as(F32)
        bits = self._load(start, vector, I8).to(I16).bits_as(U16)
        return self._isa.widen_halves(bits << 7 & 0xBF80 if dtype == E4M3 else bits << 8)

    def _parameter(self, group: Group, part: int, vector: int, origin: int = 0) -> Value:
        """Less the origin. As int32 if it is an integer, and else as float32."""
        number, fields = self._form.parts[part].number, self._layout.fields(part)
        if isinstance(number, Floats):
            real = self._floats(self._slot(group, fields[0]), vector, number.dtype)
            real = real * _E4M3_FACTOR if number.dtype == E4M3 else real
            return real - float(origin) if origin else real
        planes = ((self._entry(group, x, vector) & 2**x.width - 1) << x.low for x in fields)
        return reduce(or_, planes).bits_as(I32) + (self._layout.origin(part) - origin)

    def zeros(self, group: Group, vector: int, dtype: DType = F32) -> Value:
        if self._zeros is not None:
            return self._parameter(group, self._zeros, vector, self._origin).to(dtype)
        assert self.zero is not None
        return self._code.constant(self.zero, dtype).spread(self._lanes)

    def scales(self, group: Group, vector: int) -> Value:
        factors = [self._parameter(group, part, vector).to(F32) for part in self._scales]
        if self._factor != 1 or not factors:
            factors.append(self._code.constant(self._factor, F32).spread(self._lanes))
        return reduce(mul, factors)

    def offsets(self, group: Group, vector: int) -> Value:
        return reduce(mul, (self._parameter(group, x, vector).to(F32) for x in self._offsets))

    def _planes(
        self, group: Group, unit: Index, quad: int, vector: int
    ) -> list[tuple[Value, int, int, int]]:
        """For each plane of a quad: its word, its shift in each byte, its low bit and its width."""
        layout, start = self._layout, group.codes + unit * self.unit_bytes
        own = [
            (self._load(start + word * layout.columns * WORD, vector, U32), shift, *plane)
            for (word, shift), plane in zip(
                layout.quad_places(quad), layout.own_planes, strict=True
            )
        ]
        return own + [
            (self._entry(group, x, vector), quad * x.width, x.low, x.width)
            for x in layout.fields(0)
        ]

    def _quad(self, group: Group, unit: Index, quad: int, vector: int) -> Value:
        parts = []
        for word, shift, low, width in self._planes(group, unit, quad, vector):
            moved = word >> shift - low if shift >= low else word << low - shift
            parts.append(moved & ((2**width - 1) << low) * 0x01010101)
        return reduce(or_, parts)

    def bytes(self, group: Group, unit: Index, quad: int, vector: int) -> Value:
        """Four neighbouring codes of each column, unsigned."""
        codes = self._quad(group, unit, quad, vector).bits_as(U8)
        return self._isa.pick_bytes(self._table, codes) if self._table else codes

    @property
    def _is_one_plane(self) -> bool:
        return self._form.codes.bits in (1, 2, 4, 8)

    def _shift(self, term: int) -> int:
        """Of a code within its word: a packed word if there is one plane, and else a quad."""
        bits = self._form.codes.bits
        return 8 * (term % QUAD) + self._is_one_plane * (term // QUAD * bits % 8)

    def left_shift(self, term: int) -> int:
        """How many bits too high `values` leaves a code, if it may."""
        is_counted = self._layout.order is Order.QUADS and not self._table
        return self._shift(term) * (is_counted and self._shift(term) + self._form.codes.bits < 32)

    def values(
        self, group: Group, unit: Index, term: int, vector: int, *, in_place: bool = False
    ) -> Value:
        """One term of each column, as floats, before any zero point or scale.

        With `in_place`, a code is masked where it lies, and the caller scales its data down.
        """
        number, layout = self._form.codes, self._layout
        if layout.order is Order.TERMS:
            start = group.codes + (
                unit * self.unit_bytes + term * layout.columns * number.bits // 8
            )
            if isinstance(number, Floats):
                return self._floats(start, vector, number.dtype)
            return self._load(start, vector, I8).to(F32)
        if self._is_one_plane:
            word = self._planes(group, unit, term // QUAD, vector)[0][0]
        else:
            word = self._quad(group, unit, term // QUAD, vector)
        shift, mask = self._shift(term), 2**number.bits - 1
        if self._table:  # which repeats a short table, so no mask is needed
            return self._isa.pick_floats(self._table, word >> shift)
        code = word & mask << shift if in_place and self.left_shift(term) else word >> shift & mask
        return code.bits_as(I32).to(F32)
