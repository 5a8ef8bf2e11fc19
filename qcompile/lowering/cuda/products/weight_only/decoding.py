"""A warp decodes steps of packed weights in its registers, and multiplies them on tensor cores.

The weights are the instruction's 16 rows and the data its 8 columns, so few rows waste little.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from qcompile.ir.types import BF16, F16, F32, U8
from qcompile.lowering.codegen.values import Value
from qcompile.lowering.cuda.code import WARP, DeviceFunction
from qcompile.lowering.cuda.fragments import (
    CHUNK,
    WORD,
    Lanes,
    Sums,
    fma,
    limbs_of,
    pair,
    pick_bytes,
    subtract_pairs,
    twice,
    unpair,
)
from qcompile.lowering.cuda.products.finishing import Slab
from qcompile.lowering.cuda.products.weight_only.panels import (
    COUNTING,
    HALF_STEP,
    LANE_TERMS,
    PANEL,
    STEP,
    Field,
    Format,
    is_exact,
)

ROWS = 8  # of the data, in one instruction
Read = Callable[[Value, int], list[Value]]  # this many words, at this offset in a step
# For a run of rows and a half step, four words of each limb.
Data = Callable[[int, int], Sequence[Sequence[Value]]]


class Step:
    """What a lane needs of one step of one panel. All of it is read at once."""

    def __init__(self, form: Format, lanes: Lanes, read: Read) -> None:
        self._form, self._code = form, lanes.lane.code
        self._level = self._code.constant(0, F32)  # each of the first lanes holds one
        for number, level in enumerate(form.levels):
            self._level = lanes.lane.equals(number).select(level, self._level)
        self._codes = [
            word
            for start in range(0, form.code_bytes, WARP * CHUNK)
            for word in read(lanes.lane * CHUNK + start, CHUNK // WORD)
        ]
        self._fields: dict[tuple[Field, int], list[Value]] = {}
        start, own = form.code_bytes, lanes.member * LANE_TERMS / form.group * form.group_bytes
        for name, dtype in form.fields:
            first = lanes.group * (2 * dtype.itemsize) + start
            # A lane needs the zero points of its own terms, but the scales of all.
            size = max(form.group, HALF_STEP) if name == "zero" else form.group
            for term in range(0, STEP, size):
                place = first + term // form.group * form.group_bytes
                is_own = name == "zero" and form.group < HALF_STEP
                self._fields[name, term] = read(
                    place + own if is_own else place, dtype.itemsize // 2
                )
            start += PANEL * dtype.itemsize

    def parameters(self, name: Field, term: int) -> Sequence[Value] | None:
        """Of the lane's two columns."""
        if (words := self._fields.get((name, term))) is None:
            return None
        dtype = dict(self._form.fields)[name]
        return [x.bits_as(F32) for x in words] if dtype == F32 else unpair(dtype, words[0])

    def fragments(self, half: int) -> list[list[list[Value]]]:
        """For each limb of the weights, the operands of two instructions."""
        columns = [[self._pair(half, column, at) for at in range(4)] for column in (0, 1)]
        return [
            [[columns[at % 2][first + at // 2][limb] for at in range(4)] for first in (0, 2)]
            for limb in range(len(columns[0][0]))
        ]

    def _pair(self, half: int, column: int, at: int) -> list[Value]:
        form, code = self._form, self._code
        number, place = divmod(((half * 2 + column) * 4 + at) * form.bits, 16)
        codes, dtype = self._codes[number] >> place, form.operands
        if form.levels:
            picks = (codes & 15, codes >> 16 & 15)
            low, high = (code.extern("qc::from_lane", self._level, x, dtype=F32) for x in picks)
            is_short = is_exact(np.array(form.levels, F32), dtype)
            return [pair(dtype, low, high)] if is_short else limbs_of(low, high, 3)
        if form.number != U8:
            return (
                limbs_of(*unpair(F16, codes), 2) if (form.number, dtype) == (F16, BF16) else [codes]
            )
        counting = twice(code, dtype, COUNTING[dtype])
        mask = 0x7F if form.is_signed else 2**form.bits - 1
        values = codes & mask * 0x10001 | counting
        if form.is_signed:  # the sign bit turns this 128 into 256
            values = subtract_pairs(dtype, values, codes & 0x800080 | counting)
        if zeros := self._fields.get(("zero", half * HALF_STEP * (form.group < STEP))):
            return [
                subtract_pairs(dtype, values, pick_bytes(zeros[0], 0, 0x1010 + 0x2222 * column))
            ]
        zero = float(form.subtrahend(form.zero))
        return [subtract_pairs(dtype, values, twice(code, dtype, zero)) if zero else values]


class Totals:
    """A warp's sums. Tensor cores add one group, and its scale is applied in float32."""

    def __init__(self, function: DeviceFunction, form: Format, rows: int, panels: int) -> None:
        self._code, self._form, self._lanes = function.code, form, Lanes(function)
        self._sums = [[Sums(self._code, F32) for _ in range(panels)] for _ in range(rows // ROWS)]

    def add(self, steps: Sequence[Step], data: Data) -> None:
        """One step of each of the warp's panels."""
        group = self._form.group
        for halves in [(0, 1)] if group == STEP else [(0,), (1,)]:
            weights = [[step.fragments(half) for half in halves] for step in steps]
            for number, totals in enumerate(self._sums):
                words = [data(number, half) for half in halves]
                for first in range(0, HALF_STEP, group):
                    self._add_group(
                        totals,
                        steps,
                        weights,
                        self._of_group(words, first),
                        halves[0] * HALF_STEP + first,
                    )

    def _of_group(
        self, words: Sequence[Sequence[Sequence[Value]]], first: int
    ) -> Sequence[Sequence[Sequence[Value]]]:
        """Where a half step has several groups, the lanes of the others give zeros."""
        if (group := self._form.group) >= HALF_STEP:
            return words
        is_own = (self._lanes.member * LANE_TERMS & -group).equals(first)
        return [[[is_own.select(x, 0) for x in limb] for limb in half] for half in words]

    def _products(
        self, weights: Sequence[list[list[list[Value]]]], data: Sequence[Sequence[Sequence[Value]]]
    ) -> list[Value]:
        """The smallest limbs go first, as tensor cores may round toward zero."""
        sums = Sums(self._code, F32)
        pairs = sorted(product(range(len(weights[0])), range(len(data[0]))), key=sum, reverse=True)
        for (a, b), half, at in product(pairs, range(len(data)), (0, 1)):
            if a + b < 3:
                terms = data[half][b][2 * at : 2 * at + 2]
                sums.add_product(self._form.operands, weights[half][a][at], terms)
        return sums.get()

    def _add_group(
        self,
        totals: Sequence[Sums],
        steps: Sequence[Step],
        weights: Sequence[Sequence[list[list[list[Value]]]]],
        data: Sequence[Sequence[Sequence[Value]]],
        term: int,
    ) -> None:
        ones = [[[[twice(self._code, self._form.operands, 1)] * 4] * 2]] * len(data)
        has_bias = "bias" in dict(self._form.fields)
        row_sums = self._products(ones, data) if has_bias else []
        for total, step, own in zip(totals, steps, weights, strict=True):
            scales, biases = step.parameters("scale", term), step.parameters("bias", term)
            values = []
            for at, (x, before) in enumerate(
                zip(self._products(own, data), total.get(), strict=True)
            ):
                value = fma(x, scales[at // 2], before) if scales else x + before
                values.append(fma(row_sums[at], biases[at // 2], value) if biases else value)
            total.set(values)

    def put(self, slab: Slab, top: Value, left: Value) -> None:
        row, column = top + self._lanes.member * 2, left + self._lanes.group * 2
        for number, each in enumerate(self._sums):
            for panel, sums in enumerate(each):
                values = sums.get()
                for at in (0, 1):
                    slab.put(row, column, values[at::2], number * ROWS + at, panel * PANEL)
