"""The cache of a step that sequences share: each text has a list of blocks from one pool."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qcompile.runtime.generation.blocks import Block, Pool
from qcompile.runtime.generation.caches import ELEMENT_BYTES, Cache, FullError, Part, Text
from qcompile.runtime.generation.homes import Step
from qcompile.runtime.memory import Array, address_of
from qcompile.runtime.model import CompiledModel

_IDLE_LENGTHS = 4  # the tokens of the texts that are kept only for their starts, in `max_length`s


class PagedCache(Cache):
    most_idle = 64

    def __init__(self, step: CompiledModel) -> None:
        super().__init__(step)
        self._state = [step.entry.signature.inputs[at] for at, _ in self.decoding.state]
        self._pool = self._new_pool(self._state[: len(self._state) - self.decoding.recurrent])
        self._state_pools = [self._pool]  # in the order of the step's inputs
        self.most_rows = self.decoding.piece
        self._idle = deque[Text]()  # the oldest first
        self._retired = deque[Text]()
        self._addresses: list[int] = []
        self._sizes: list[int] = []  # the capacity of each buffer
        self._run: Step | None = None

    def _new_pool(self, inputs: Sequence[Any]) -> Pool:
        return Pool(self._home, [math.prod(x.shape[1:]) * ELEMENT_BYTES[x.dtype] for x in inputs])

    @property
    def used_bytes(self) -> int:
        return sum(x.used * x.block_bytes for x in self._state_pools)

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.decoding.block)

    def forget(self, text: Text, kept: int) -> None:
        super().forget(text, kept)
        del text.memory[self._blocks(text.cached) :]

    def fork(self, text: Text) -> Text:
        return self._sharing(text.tokens.copy(), text, text.cached)

    def _sharing(self, tokens: list[int], other: Text, count: int) -> Text:
        blocks = other.memory[: self._blocks(count)]
        for block in blocks:
            block.is_shared = True
        return Text(tokens, count, other.is_long, blocks)

    def started(self, tokens: list[int], others: Sequence[Text]) -> Text:
        self._tidy()
        best, count, is_long = None, 0, self.is_long(len(tokens))
        for other in (*others, *self._idle):
            most = min(other.cached, len(tokens) - 1)  # the last token must still give its logits
            same = _common(tokens, other.tokens, count, most) if other.is_long == is_long else 0
            if self._reusable(other, same) > count:
                best, count = other, same
        if best is None:
            return Text(tokens)
        if best in self._idle:
            self._idle.remove(best)
            self._idle.append(best)
        return self._sharing(tokens, best, count)

    def _reusable(self, other: Text, count: int) -> int:
        """How many of the tokens that it has in common with a new text."""
        return count

    def retire(self, text: Text) -> None:
        if self.most_idle:
            self._retired.append(text)

    def _tidy(self) -> None:
        while self._retired:
            text = self._retired.popleft()
            self.forget(text, text.cached)
            longer = [
                x
                for x in self._idle
                if x.tokens[: x.cached] != text.tokens[: min(x.cached, text.cached)]
            ]
            self._idle = deque([*longer, text])
        most = _IDLE_LENGTHS * self._blocks(self.decoding.max_length)
        while len(self._idle) > self.most_idle or sum(len(x.memory) for x in self._idle) > most:
            self.forget(self._idle.popleft(), 0)

    def reserve(self, text: Text) -> None:
        super().reserve(text)
        blocks, (whole, rest) = text.memory, divmod(text.cached, self.decoding.block)
        more = self._blocks(len(text.tokens)) - len(blocks)
        if more > 0 or (rest and blocks[whole].is_shared):
            count = more + bool(rest and blocks[whole].is_shared)
            self._make_room(count * self._pool.block_bytes, text)
            if rest and blocks[whole].is_shared:
                blocks[whole] = self._pool.copy_of(blocks[whole], self.budget)
            blocks.extend(self._pool.take(self.budget) for _ in range(more))

    def _make_room(self, needed: int, taker: Text | str) -> None:
        if self.used_bytes + needed > self.budget:
            self._tidy()
        while self.used_bytes + needed > self.budget:
            if not self._idle:
                if isinstance(taker, Text):
                    taker = f"a text of {len(taker.tokens):,} tokens"
                raise FullError(
                    f"{taker} needs {needed:,} more bytes of cache, "
                    f"but {self.used_bytes:,} are in use, and cache_budget is {self.budget:,}"
                )
            self.forget(self._idle.popleft(), 0)

    def compute(self, parts: Sequence[Part]) -> Array:
        logits = np.empty((sum(x.rows for x in parts), self.logit_count), np.float32)
        addresses, self._sizes = [], []
        for pool in self._state_pools:
            addresses += (own := pool.addresses)
            self._sizes += [pool.capacity] * len(own)
        if addresses != self._addresses:
            self._run, self._addresses = self._home.stepping(addresses), addresses
        done = 0
        for piece in _pieces(parts, self.decoding.piece):
            self._step(piece, address_of(logits) + done * logits.strides[0])
            done += sum(x.rows for x in piece)
        return logits

    def _step(self, parts: Sequence[Part], logits: int) -> None:
        pages = max(self._blocks(x.stop) for x in parts)
        tokens, positions, owners, table, wanted = inputs = [list[int]() for _ in range(5)]
        for owner, (text, stop, rows) in enumerate(parts):
            shift = self.decoding.max_length * text.is_long
            tokens += text.tokens[text.cached : stop]
            positions += range(text.cached + shift, stop + shift)
            owners += [owner] * (stop - text.cached)
            table += table_row(text.memory, pages)
            wanted += range(len(tokens) - rows, len(tokens))
        more, more_sizes = self._more_inputs(parts)
        sizes = [*[len(tokens)] * 3, len(parts), pages, len(wanted), *more_sizes, *self._sizes]
        assert self._run is not None
        self._begin(parts)
        self._run(sizes, inputs + more, logits)
        for text, stop, _ in parts:
            text.cached = stop

    def _more_inputs(self, parts: Sequence[Part]) -> tuple[list[list[int]], list[int]]:
        """Those that come before the pools, and their sizes."""
        return [], []

    def _begin(self, parts: Sequence[Part]) -> None:
        """Just before the step runs."""


def table_row(blocks: Sequence[Block], pages: int) -> list[int]:
    """A short row is filled with its first block."""
    own = [block.number for block in blocks[:pages]]
    return own + own[:1] * (pages - len(own))


def _common(a: list[int], b: list[int], least: int, most: int) -> int:
    """The length of their common start, up to `most`. It may say 0 for any up to `least`."""
    if most <= least or a[: least + 1] != b[: least + 1]:
        return 0
    return next((at for at in range(least, most) if a[at] != b[at]), most)


def _pieces(parts: Sequence[Part], most: int) -> Iterator[list[Part]]:
    """Even ones, of at most this many tokens."""
    total = sum(x.stop - x.text.cached for x in parts)
    size = -(-total // -(-total // most))
    piece, room = list[Part](), size
    for text, stop, rows in parts:
        start = text.cached
        while start < stop:
            end = min(stop, start + room)
            piece.append(Part(text, end, max(end - max(stop - rows, start), 0)))
            start, room = end, room - (end - start)
            if not room:
                yield piece
                piece, room = [], size
    if piece:
        yield piece
