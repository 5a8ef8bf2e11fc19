"""The cache of an encoder-decoder model: each text also has the keys and values of its source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qcompile.errors import InputError
from qcompile.runtime.executable import ENCODER
from qcompile.runtime.generation.blocks import Block
from qcompile.runtime.generation.caches import Part, Text
from qcompile.runtime.generation.paged import PagedCache, table_row
from qcompile.runtime.generation.tokens import checked_tokens
from qcompile.runtime.memory import address_of
from qcompile.runtime.model import CompiledModel


@dataclass(frozen=True)
class Encoded:
    """It never changes, so forks share it."""

    length: int
    blocks: list[Block]


class SourceCache(PagedCache):
    most_idle = 0  # a text's start is of no use with another source

    def __init__(self, step: CompiledModel) -> None:
        super().__init__(step)
        self._input = step.executable.entries[ENCODER].signature.inputs[0]
        first = self.decoding.state[0][0]
        count = len(step.executable.entries[ENCODER].signature.outputs) - 1
        self._sources = self._new_pool(step.entry.signature.inputs[first - count : first])
        self._state_pools.insert(0, self._sources)

    @cached_property
    def _encoder(self) -> CompiledModel:
        return CompiledModel(self.step.executable, entry=ENCODER)

    def checked_source(self, source: Any) -> Any:
        name = self._input.name
        if not isinstance(source, Mapping) or name not in source:
            raise InputError(f"this model has an encoder, so it needs source={{{name!r}: ...}}")
        if unknown := set(source) - {name, "attention_mask", "token_type_ids"}:
            raise InputError(f"the source takes {name!r}, and not {sorted(map(str, unknown))}")
        if name == "input_ids":
            ids = np.array(checked_tokens(source, self.decoding.vocabulary), np.int64)
            if len(ids) > (most := self.decoding.source_length):
                raise InputError(f"the source has {len(ids):,} tokens; the model takes {most:,}")
            return ids
        given, shape = source[name], self._encoder.inputs[0].shape
        try:
            values = np.asarray(given.detach().float() if hasattr(given, "detach") else given, "f")
        except (TypeError, ValueError):
            raise InputError(f"{name} must be an array of numbers") from None
        if values.shape not in (shape, (1, *shape)):
            raise InputError(f"{name} has the shape {values.shape}; the model takes {shape}")
        return values.reshape(tuple(map(int, shape)))

    def has_room_for(self, source: Any) -> bool:
        length = len(source) if self._input.name == "input_ids" else self.decoding.source_length
        return (
            2 * (self.used_bytes + self._blocks(length) * self._sources.block_bytes) <= self.budget
        )

    def encoded(self, source: Any) -> Encoded:
        length, *pages = self._encoder(source)  # without the lock, so other texts go on
        pages = list(map(np.ascontiguousarray, pages))
        with self.lock():
            self._make_room(len(pages[0]) * self._sources.block_bytes, "a source")
            blocks = [self._sources.take(self.budget) for _ in pages[0]]
            for at, block in enumerate(blocks):
                self._sources.fill(block, [address_of(x[at]) for x in pages])
        return Encoded(int(length), blocks)

    def _reusable(self, other: Text, count: int) -> int:
        return 0

    def fork(self, text: Text) -> Text:
        other = super().fork(text)
        other.source = text.source
        return other

    def reserve(self, text: Text) -> None:
        if text.source is None:
            self.checked_source(None)
        super().reserve(text)

    def _more_inputs(self, parts: Sequence[Part]) -> tuple[list[list[int]], list[int]]:
        sources: list[Encoded] = [x.text.source for x in parts]
        pages = max(len(x.blocks) for x in sources)
        table = [number for x in sources for number in table_row(x.blocks, pages)]
        return [table, [x.length for x in sources]], [len(parts), pages, len(parts)]
