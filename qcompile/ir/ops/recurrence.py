"""Ops of layers that remember a text in state of a fixed size."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompile.ir.graph import Accuracy, Fusion, Op
from qcompile.ir.polynomial import Shape, Substitution
from qcompile.ir.types import F32, F64, Array, TensorType, TupleType, expect


@dataclass(frozen=True)
class Recent(Op):
    """From [row, channel] to [row, length, channel]: each row last, after those before it.

    Before a text's start there are zeros. It stands in a traced step until that gets its state.
    """

    length: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(x.rank == 2, f"{x} is not a list of rows")
        return TensorType(x.dtype, (x.shape[0], self.length, x.shape[1]))


@dataclass(frozen=True)
class Scan(Op):
    """Linear attention, of which state spaces and the delta rule are cases.

    The operands are queries, keys, values, a decay and, for the delta rule, a strength. All
    broadcast against [row, group, head, tile, term, lane]. A state of [term, lane] starts as zeros,
    and each row does this:

        state *= decay
        state += key * (strength * (value - key . state) if corrects else value)
        result = query . state

    It stands in a traced step until that gets its state.
    """

    corrects: bool

    def accuracy(self, *operands: TensorType) -> Accuracy:
        return Accuracy.PRODUCT

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values = (x.shape for x in operands[:3])
        fits = queries == keys == (*values[:2], 1, 1, keys[4], 1) and values[4] == 1
        is_float = all(x.dtype == F32 for x in operands[: 4 + self.corrects])
        expect(fits and is_float, f"{operands[0]} cannot scan {operands[2]}")
        return operands[2]

    @staticmethod
    def state_shape(keys: Shape, values: Shape) -> Shape:
        return *values[1:4], keys[4], values[5]


@dataclass(frozen=True)
class SharedScan(Scan):
    """Each sequence has a run of the rows, and goes on from a slot in a pool of states.

    After the operands of `Scan` come the pool and, for each sequence, its slot, its first row, the
    row after its last, and whether it starts anew. The second result is each one's last state.
    """

    fusion = Fusion.ALONE
    lowering = "scan"

    @property
    def name(self) -> str:
        return "scan"

    def infer(self, *operands: TensorType) -> TensorType:
        pool, slots = operands[-5:-3]
        states = TensorType(F32, (*slots.shape, *pool.shape[1:]))
        return TupleType.of(super().infer(*operands), states)

    def evaluate(self, sizes: Substitution, *operands: Array) -> tuple[Array, Array]:
        queries, keys, values = operands[:3]
        pool, slots, firsts, stops, is_new = operands[-5:]
        decay, *strength = (np.broadcast_arrays(x, values)[0] for x in operands[3:-5])
        shape = (len(slots), *values.shape[1:4], keys.shape[4], values.shape[5])
        states, result = pool[slots].reshape(shape).astype(F64), np.zeros_like(values)
        states[is_new] = 0
        for state, first, stop in zip(states, firsts, stops, strict=True):
            for row in range(first, stop):
                state *= decay[row]
                added = values[row]
                if self.corrects:
                    added = strength[0][row] * (added - (keys[row] * state).sum(3, keepdims=True))
                state += keys[row] * added
                result[row] = (queries[row] * state).sum(3, keepdims=True)
        return result, states.astype(F32).reshape(len(slots), -1)
