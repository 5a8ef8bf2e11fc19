"""Restates each contraction as the operands that a GPU's kernels read."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from qcompile.ir import build, ops
from qcompile.ir.evaluate import precomputed
from qcompile.ir.graph import Node
from qcompile.ir.types import F32, I8, I16, Array, DType
from qcompile.lowering.products import low_bit
from qcompile.lowering.products.microkernels import WORD, Microkernel
from qcompile.lowering.products.prepare import MOST_STREAMED_ROWS, Preparation

TENSOR_CORE_BYTES = 16
_FEWEST_TERMS, _FEWEST_COLUMNS = 13, 8


def _kernel(name: str, data: DType, word: int) -> Microkernel:
    return Microkernel(
        name, data, F32 if data == F32 else I8, 1, 1, 1, lambda sums, *_: sums, word=word
    )


def _limbs(x: Node) -> list[tuple[Node, int]]:
    """A difference of two codes has nine bits, and so is two bytes with their weights."""
    if x.dtype != I16:
        return [(x, 1)]
    high, low = build.math("shift_right", x, 1), build.math("and", x, 1)
    return [(build.cast(high, I8), 2), (build.cast(low, I8), 1)]


class DevicePreparation(Preparation):
    allows_any_alignment = False

    def product(self) -> Node:
        node, data, weights = self._node, self._data, self._weights
        if I16 in (data.dtype, weights.dtype):
            parts = (
                build.math("mul", self.of(node.op(x, precomputed(w))).result(), a * b)
                for x, a in _limbs(data)
                for w, b in _limbs(weights)
            )
            return reduce(partial(build.math, "add"), parts)
        if data.dtype != F32:
            terms = weights.shape[2] if isinstance(node.op, ops.Convolution) else weights.shape[-2]
            columns = self._typical.integer(node.shape[-1]) // getattr(node.op, "groups", 1)
            suits = self._typical.integer(terms) >= _FEWEST_TERMS and columns >= _FEWEST_COLUMNS
            return self._tiled(
                _kernel("tensor cores", data.dtype, TENSOR_CORE_BYTES)
                if suits
                else _kernel("dp4a", data.dtype, WORD)
            )
        if isinstance(node.op, ops.MatMul):
            has_few_rows = self._typical.integer(node.shape[-2]) <= MOST_STREAMED_ROWS
            if (packed := low_bit.pack(weights, 1)) is not None:
                form, words = packed[0], packed[1][..., 0]
                if has_few_rows:
                    return self._by_packed_rows(form, words)
                decoded = build.concat(
                    [build.reshape(x, (*x.shape, 1)) for x in _decoded(form, words)], 3
                )
                matrix = build.reshape(decoded, (len(words), words.shape[1] * form.group))
                self._weights = build.permute(
                    build.take_slice(matrix, 1, 0, weights.shape[0]), (1, 0)
                )
            elif has_few_rows and self._known is None:
                return self._as_reduction()
        return self._tiled(_kernel("float", F32, WORD))

    def _tiled(self, kernel: Microkernel) -> Node:
        data, weights, walk = self._geometry(kernel)
        columns = build.permute(weights, (0, 2, 1))
        operands = data, precomputed(columns) if self._known is not None else columns
        self._stored.update(operands)
        return walk(*operands)

    def _as_reduction(self) -> Node:
        """The weights are read where they lie, as attention's keys and values should be."""
        data, weights = self._data, self._weights
        self._stored.add(data)
        terms = build.math(
            "mul",
            build.reshape(data, (*data.shape, 1)),
            build.reshape(weights, (*weights.shape[:-2], 1, *weights.shape[-2:])),
        )
        return build.reshape(build.reduce("add", terms, [data.rank - 1]), self._node.shape)

    def _by_packed_rows(self, form: low_bit.Format, words: Array) -> Node:
        """A warp sums each column, and each of its threads takes a word of codes at a time."""
        data, decoded = self._data, _decoded(form, words)
        padded = build.pad_with(
            data, 1, 0, words.shape[1] * form.group - data.shape[1], build.scalar(0, F32)
        )
        self._stored.add(padded)
        shape = (data.shape[0], 1, *decoded[0].shape[1:])
        split = build.reshape(padded, (*shape, len(decoded)))
        terms = (
            build.math("mul", build.reshape(build.take_slice(split, 4, at, 1), shape), x)
            for at, x in enumerate(decoded)
        )
        return build.reshape(
            build.reduce("add", reduce(partial(build.math, "add"), terms), [2, 3]), self._node.shape
        )


def _decoded(form: low_bit.Format, words: Array) -> list[Node]:
    """The weights as [column, group, word], for each place in a word."""
    codes = build.constant(np.ascontiguousarray(words[..., form.header_words :]))
    scale, *stored = (
        build.constant(np.ascontiguousarray(words[..., at : at + 1]).view(F32))
        for at in range(form.header_words)
    )
    zero = stored[0] if stored else build.scalar(form.zero or 0, F32)
    places = []
    for shift in range(0, 32, form.bits):
        field = build.cast(build.math("shift_right", codes, shift), I8)
        places.append(
            ops.Dequantize(F32, F32)(
                build.math("and", field, 15) if form.bits == 4 else field, scale, zero
            )
        )
    return places
