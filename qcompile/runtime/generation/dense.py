"""The cache of a step that takes one sequence: each text has whole buffers of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from qcompile.errors import InputError, UnsupportedError
from qcompile.runtime.generation.caches import ELEMENT_BYTES, Cache, Part, Text
from qcompile.runtime.generation.homes import Buffer, Step
from qcompile.runtime.memory import Array, address_of
from qcompile.runtime.model import CompiledModel


class DenseCache(Cache):
    def __init__(self, step: CompiledModel) -> None:
        super().__init__(step)
        self._runs = WeakKeyDictionary[Text, Step]()
        specs: Sequence[Any] = step.entry.signature.inputs
        # Of each buffer: its runs of tokens, and the bytes of a token in one.
        self._shapes = [
            (math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]) * ELEMENT_BYTES[x.dtype])
            for x, axis in ((specs[at], axis) for at, axis in self.decoding.state)
        ]

    @property
    def used_bytes(self) -> int:
        return sum(x.cached for x in list(self._runs)) * sum(map(math.prod, self._shapes))

    def reserve(self, text: Text) -> None:
        super().reserve(text)
        if not text.memory:
            text.memory = [self._buffer(math.prod(shape)) for shape in self._shapes]
        if text not in self._runs:
            self._runs[text] = self._home.stepping([x.address for x in text.memory])

    def _buffer(self, token_bytes: int) -> Buffer:
        buffer, size = self._home.buffer(), token_bytes * self.decoding.max_length
        try:
            buffer.grow(size)
        except OSError:
            raise InputError(
                f"max_length needs a cache of over {size:,} bytes, which is too many"
            ) from None
        return buffer

    def fork(self, text: Text) -> Text:
        other = Text(text.tokens.copy(), 0, text.is_long)
        if text.cached:
            self.reserve(other)
            for new, old, (runs, size) in zip(other.memory, text.memory, self._shapes, strict=True):
                for run in range(runs):
                    start = run * size * self.decoding.max_length
                    new.copy(start, old.address + start, text.cached * size)
            other.cached, other.is_long = text.cached, text.is_long
        return other

    def compute(self, parts: Sequence[Part]) -> Array:
        logits = np.empty((sum(x.rows for x in parts), self.logit_count), np.float32)
        rows = iter(logits)
        for text, stop, count in parts:
            for end in range(stop - count + 1, stop + 1):  # a step gives only its last row
                self._advance(text, end, next(rows))
        return logits

    def _advance(self, text: Text, stop: int, logits: Array) -> None:
        # A step takes the long factors only if it ends past the switch.
        first = max((self.decoding.switch or 0) + 1 - text.cached, 0) if text.is_long else 0
        if text.cached + first > stop:
            raise UnsupportedError("this decoder gives no logits from both sides of its switch")
        for piece in _pieces(text.tokens[text.cached : stop], first, self.decoding.piece):
            self._runs[text]((len(piece), text.cached), [piece], address_of(logits))
            text.cached += len(piece)


def _pieces(tokens: list[int], first: int, most: int) -> list[list[int]]:
    """One of `first` tokens, if that is not zero, and then even ones of at most `most`."""
    if len(tokens) <= max(first, most):
        return [tokens]
    count = -(-(rest := len(tokens) - first) // most)
    ends = (first + rest * at // count for at in range(count + 1))
    return [tokens[a:b] for a, b in pairwise((0, *ends)) if b > a]
