"""A matrix unit in plain vectors, for machines without one."""

import numpy as np

from qcompile.ir.types import BF16, F32, I8, I16, I32, I64, U16
from qcompile.lowering.codegen.values import U32, joined, shuffle
from qcompile.lowering.cpu.isa.record import MatrixUnit

LINE = 64


def _flushed(x):
    return (x.call("llvm.fabs") < float(np.finfo(F32).tiny)).select(0.0, x)


class SoftwareUnit(MatrixUnit):
    def __init__(self, code, rows, row_bytes):
        self._code, self._rows, self._words = code, code.opaque(rows), row_bytes // 4
        self._sums, self._zero = code.stack(4 * self.ROWS * LINE), code.constant(0, I32).spread(16)
        with code.loop(4 * self.ROWS, step=LINE) as line:
            self._sums.store(line, self._zero)

    def _line(self, down, across, row):
        return ((2 * down + across) * self.ROWS + row) * LINE

    def _multiply(self, down, across, data, weights, dtype):
        code, count = self._code, 4 // dtype.itemsize
        with code.loop(self._rows) as row, code.loop(code.opaque(self._words)) as word:
            line = self._line(down, across, row)
            sums = self._sums.load(line, F32 if dtype == BF16 else I32, 16)
            own = data.memory.load(data.offset + row * data.stride + word * 4, dtype, count)
            start = weights.offset + word * weights.stride
            columns = weights.memory.load(start, U16 if dtype == BF16 else I8, 16 * count)
            for term in range(count):
                a, b = own.part(term, 1), shuffle([columns], range(term, 16 * count, count))
                if dtype == BF16:
                    a, b = (_flushed((x.to(U32) << 16).bits_as(F32)) for x in (a, b))
                    sums = _flushed(sums + a * b)
                else:
                    sums += a.to(I32) * b.to(I32)
            self._sums.store(line, sums)

    def step(self, data, weights, dtype):
        for down, rows in enumerate(data):
            for across, columns in enumerate(weights):
                self._multiply(down, across, rows, columns, dtype)

    def add_parts(self, across, data, weights, dtype):
        for part, columns in enumerate(weights):
            for rows in data[: self.MOST_PARTS - part]:
                self._multiply(0, across, rows, columns, dtype)

    def pick_parts(self, table, places):
        memory = self._code.stack(LINE)
        memory.store(0, table)
        return joined([memory.load(at.to(I64) * 2, I16) for at in (places & 31).parts(1)])

    def take(self, down, across, target):
        with self._code.loop(self._rows) as row:
            line = self._line(down, across, row)
            target.memory.store(target.offset + row * target.stride, self._sums.load(line, I32, 16))
            self._sums.store(line, self._zero)
